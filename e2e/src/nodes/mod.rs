//! The two kinds of node.

pub mod cgroup;
pub mod real;
pub mod simulated;
