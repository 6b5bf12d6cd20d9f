#![doc = include_str!("../README.md")]

mod failures;
mod policy;

pub use failures::{Failures, Verdict};
pub use policy::{Delays, Policy, PolicyError};
