#![doc = include_str!("../README.md")]

// Each module imports only from those listed before it.
pub mod text;

pub mod resource;

pub mod manifest;

pub mod protocol;

pub mod client;

/// A revision's number. The first is 1, and numbers only rise.
pub type Revision = i32;

/// A point in time.
pub type Time = chrono::DateTime<chrono::Utc>;

/// Any error, for a cause whose type the caller does not need.
pub type BoxError = Box<dyn std::error::Error + Send + Sync>;
