//! The I/O around [`plan`](crate::plan): watches fill a cache, and one reconciler for each resource
//! plans from that cache and carries the plan out.

mod cache;
mod contents;
mod controller;
mod error;
mod hooks;
mod leading;
mod metrics;
mod node_pods;
mod operator;
mod options;
mod probes;
mod process;
mod rbac;
mod reconciler;
mod refusal;
mod revision_remover;
mod revision_writer;
mod slim;
mod watches;

pub use self::controller::Controller;
pub use self::error::Error;
pub use self::leading::{Leading, RolloutSnapshot};
pub use self::operator::{Operator, Resource};
pub use self::options::Options;
