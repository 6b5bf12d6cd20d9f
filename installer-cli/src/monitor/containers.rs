//! Seeing which of a pod's containers run, for a pod that the monitor cannot probe.
//!
//! The kubelet mounts `<pod's UID>/containers/<name>/<random>` into each container, as its termination log.
//! With the node's process namespace, the monitor can find that mount with no access to the runtime.

use std::collections::BTreeSet;
use std::fs;

use installer_api::manifest::{Manifest, items};

use super::probing::{Listeners, ProbeError};

/// One `<name>/<random>` for each of the pod's containers, if all of them run. A restart changes it.
pub fn all_running(pod: &Manifest, uid: &str) -> Result<Listeners, ProbeError> {
    let running = running(uid);
    for container in items(&pod.spec()["containers"]) {
        let name = container["name"].as_str().unwrap_or_default();
        if !running
            .iter()
            .any(|instance| instance.split('/').next() == Some(name))
        {
            return Err(ProbeError::NotRunning(name.into()));
        }
    }
    Ok(running)
}

fn running(uid: &str) -> Listeners {
    let prefix = format!("/{uid}/containers/");
    let mut cgroups = BTreeSet::new();
    let mut instances = Listeners::new();
    for process in fs::read_dir("/proc").into_iter().flatten().flatten() {
        let read = |name| fs::read_to_string(process.path().join(name)).unwrap_or_default();
        // A list of mounts can be long, and the processes of one container have the same.
        if process.file_name().to_string_lossy().parse::<u32>().is_ok()
            && cgroups.insert(read("cgroup"))
        {
            instances.extend(
                read("mountinfo")
                    .lines()
                    .filter_map(|mount| instance(mount, &prefix)),
            );
        }
    }
    instances
}

/// The fourth field of a line of `mountinfo` is the path that was mounted.
fn instance(mount: &str, prefix: &str) -> Option<String> {
    let (_, instance) = mount.split(' ').nth(3)?.split_once(prefix)?;
    Some(instance.into())
}
