//! A real Kubernetes cluster on one Linux machine, with no registry and no route out.
//!
//! As root its nodes are real kubelets on containerd. Otherwise they are simulated, and run the real
//! installer. Failures here panic, as in any test.

pub mod cluster;
pub mod control_plane;
mod etcd;
pub mod generated;
pub mod image;
pub mod json_api;
pub mod kube;
pub mod nodes;
pub mod openshift;
pub mod process;
pub mod proxy;
pub mod sandbox;
pub mod scene;
pub mod tools;
pub mod web;

use std::time::{Duration, Instant};

/// Far longer than anything should take, so that a busy machine fails no test.
pub const PATIENCE: Duration = Duration::from_secs(240);

/// Polls until `look` gives a value.
#[track_caller]
pub fn wait_for<T>(what: &str, mut look: impl FnMut() -> Option<T>) -> T {
    let began = Instant::now();
    loop {
        if let Some(found) = look() {
            return found;
        }
        assert!(began.elapsed() < PATIENCE, "timed out waiting for {what}");
        std::thread::sleep(
            (began.elapsed() / 20).clamp(Duration::from_millis(20), Duration::from_millis(300)),
        );
    }
}

/// Polls until `holds` is true.
#[track_caller]
pub fn wait_until(what: &str, mut holds: impl FnMut() -> bool) {
    wait_for(what, || holds().then_some(()));
}

/// Checks again and again, for a while, that something does not change.
#[track_caller]
pub fn stays(what: &str, seconds: u64, mut holds: impl FnMut() -> bool) {
    let began = Instant::now();
    while began.elapsed() < Duration::from_secs(seconds) {
        assert!(
            holds(),
            "after {:?}, no longer true: {what}",
            began.elapsed()
        );
        std::thread::sleep(Duration::from_millis(200));
    }
}
