#![doc = include_str!("../README.md")]

mod cert_syncer;
mod certs;
mod commands;
mod disk;
mod fetch;
mod inspect;
mod install;
mod live;
mod monitor;
mod place;
mod prune;
mod restore;
mod site;
mod tree;

#[doc(hidden)]
pub use commands::Cli;
pub use install::Installer;
pub use installer_api::args::InstallArgs;
pub use installer_api::report::{Reason, Report};

const PROGRAM: &str = installer_api::names::NODE_PROGRAM;
