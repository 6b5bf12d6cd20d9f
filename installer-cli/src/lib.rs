#![doc = include_str!("../README.md")]

// Each module imports only from those listed before it.
mod node;

mod termination_message;

mod fetch;

mod inspect;

mod output;

mod prune;

mod uninstall;

mod read_manifests;

mod restore;

mod monitor;

mod install;

mod cert_syncer;

mod commands;

#[doc(hidden)]
pub mod plugin;

#[doc(hidden)]
pub use commands::Cli;
pub use install::Installer;
pub use installer_api::protocol::{InstallArgs, Report};
pub use installer_api::resource::Reason;

const BINARY: &str = installer_api::protocol::names::INSTALLER_BINARY;

type Result<T, E = Report> = std::result::Result<T, E>;
