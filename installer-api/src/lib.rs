#![doc = include_str!("../README.md")]

pub mod args;
pub mod client;
pub mod event;
pub mod input;
pub mod logging;
pub mod manifest;
pub mod names;
pub mod openshift;
pub mod order;
pub mod probe;
pub mod report;
pub mod retry;
pub mod set;
pub mod signal;
pub mod status;
pub mod template;
pub mod text;
mod validation;
pub mod watch;

/// A revision's number. The first is 1, and numbers only rise.
pub type Revision = i32;

/// A point in time.
pub type Time = chrono::DateTime<chrono::Utc>;
