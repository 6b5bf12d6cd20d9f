//! Single rules of the planner, each on a cluster that the test moves by hand.
#![allow(clippy::unwrap_used, clippy::panic)]

mod adoption;
mod cluster;
mod failures;
mod gates;
mod releases;
mod revisions;
mod rollout;
mod timers;
