#![doc = include_str!("../README.md")]

// Each module imports only from those listed before it.
pub mod plan;

pub mod election;

mod runtime;

mod injection;

pub mod set;

pub mod openshift;

pub use installer_api::client::Api;
pub use installer_api::client::logging::Logging;
pub use installer_api::manifest::{Input, Manifest};
pub use installer_api::resource::{
    Condition, Event, FromNode, NodeField, NodeStatus, OnFailure, Status, Variable,
};
pub use plan::{Desired, Source};
pub use runtime::{Controller, Error, Leading, Operator, Options, Resource, RolloutSnapshot};

const BINARY: &str = "installer-controller";
