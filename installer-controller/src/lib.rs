#![doc = include_str!("../README.md")]

pub mod election;
mod engine;
pub mod plan;

pub use engine::{Controller, Error, Leading, Operator, Options, Outlook, Resource};
pub use installer_api::client::Api;
pub use installer_api::input::Input;
pub use installer_api::logging::Logging;
pub use installer_api::manifest::Manifest;
pub use installer_api::set::OnFailure;
pub use installer_api::status::{Condition, NodeStatus, Status};
pub use plan::{Desired, Source};

const PROGRAM: &str = "installer-controller";
