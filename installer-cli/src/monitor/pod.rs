//! The static pod that the monitor runs in.

use std::net::Ipv4Addr;
use std::time::Duration;

use installer_api::manifest::{Manifest, Probe};
use installer_api::protocol::{
    HostMount, InstallArgs, InstallRequest, Report, names, node_container, to_flags,
};
use installer_api::resource::Reason;
use k8s_openapi::api::core::v1::{Container, Pod, PodSpec};
use kube::core::ObjectMeta;

use super::Args;
use crate::Result;
use crate::node::PodPaths;

/// The value of `system-node-critical`. Nothing looks a priority class up for a static pod.
const NODE_CRITICAL_PRIORITY: i32 = 2_000_001_000;

/// A pod that the API server depends on has no other guard, so it is watched this long even with no canary.
const MIN_SOAK: Duration = Duration::from_secs(30);

/// The monitor's manifest with its file name, if the request asks for one. `old_pod` is being replaced.
///
/// The monitor is an init container, so that its result shows in its mirror pod. The main container
/// watches the soak. It then keeps the pod running, because the kubelet creates no mirror for a pod that
/// ended during an API outage.
pub fn manifest(
    paths: &PodPaths,
    install: &InstallArgs,
    api_server: &str,
    old_pod: Option<&Manifest>,
    new_pod: &Manifest,
) -> Result<Option<(String, Manifest)>> {
    let Some(
        request @ InstallRequest {
            monitor: Some(monitor),
            ..
        },
    ) = &install.request
    else {
        return Ok(None);
    };
    let old_grace_period = old_pod.map_or(Duration::ZERO, Manifest::grace_period);
    let args = Args {
        revision: install.revision,
        target_name: paths.pod_name().into(),
        node_name: install.node_name.clone(),
        resource_dir: paths.resource_dir.clone(),
        manifests_dir: paths.manifest_dir.clone(),
        fallback_timeout_duration: old_grace_period
            .saturating_add(Duration::from_secs(monitor.deadline_seconds)),
        installer_lock_file: None,
        on_failure: request.on_failure,
        node_address: monitor.address.unwrap_or(Ipv4Addr::LOCALHOST.into()),
        manifest_name: Some(paths.manifest_name().into()),
        api_server: Some(api_server.into()),
        kubeconfig: None,
        log_file_path: None,
        install: Some(request.id.to_string()),
        owner: paths.layout.owner(),
        old_grace_period_seconds: Some(old_grace_period.as_secs()),
        soak_seconds: None,
        quote_output: request.may_quote_output,
    };
    let unwritable = |error| Report::from_error(Reason::InstallerFailed, error);
    let mounts = [
        HostMount::create("resources", &paths.resource_dir),
        HostMount::create("manifests", &paths.manifest_dir),
        HostMount::read_only("logs", names::POD_LOG_DIR),
    ];
    let soak_args = Args {
        soak_seconds: Some(monitor.soak_seconds.max(MIN_SOAK.as_secs())),
        ..args.clone()
    };
    let container = |name: &str, args: &Args| -> Result<Container> {
        Ok(Container {
            name: name.into(),
            args: Some(to_flags(args).map_err(unwritable)?),
            volume_mounts: Some(mounts.iter().map(HostMount::volume_mount).collect()),
            ..node_container(&monitor.image, "startup-monitor", "1m", "8Mi")
        })
    };
    let pod = Pod {
        metadata: ObjectMeta {
            name: Some(names::monitor(paths.pod_name())),
            namespace: Some(install.namespace.clone()),
            ..ObjectMeta::default()
        },
        spec: Some(PodSpec {
            host_network: Some(true),
            host_pid: Probe::all_of(new_pod).is_empty().then_some(true),
            priority_class_name: Some("system-node-critical".into()),
            priority: Some(NODE_CRITICAL_PRIORITY),
            termination_grace_period_seconds: Some(2),
            init_containers: Some(vec![container("startup-monitor", &args)?]),
            containers: vec![container("soak", &soak_args)?],
            volumes: Some(mounts.iter().map(HostMount::volume).collect()),
            ..PodSpec::default()
        }),
        status: None,
    };
    let manifest = Manifest::new(serde_json::to_value(pod).map_err(unwritable)?);
    let manifest = manifest.map_err(|error| Report::from_error(Reason::InvalidManifest, error))?;
    Ok(Some((paths.monitor_manifest_name(), manifest)))
}

#[cfg(test)]
mod tests {
    use clap::Parser;
    use installer_api::manifest::items;
    use serde_json::json;

    use super::*;
    use crate::node::test_node::{TestNode, pod};

    #[derive(Parser)]
    struct Cli {
        #[command(flatten)]
        args: Args,
    }

    #[test]
    fn the_monitor_parses_its_flags_and_waits_out_the_old_pods_grace_period() {
        let request = json!({
            "id": {"revisionUid": "r", "attempt": 1}, "mode": "install", "onFailure": "Halt", "overwrite": false, "adopted": [],
            "monitor": {"image": "installer:1", "deadlineSeconds": 300, "soakSeconds": 30},
        });
        let order = format!("--order={}", json!({"version": 2, "request": request}));
        let install = InstallArgs::parse_from([
            "x",
            "--revision=3",
            "--namespace=demo",
            "--pod=web-pod",
            "--node-name=a",
            &order,
        ]);
        let old_pod = pod("web")
            .edit(|pod| pod["spec"]["terminationGracePeriodSeconds"] = 600.into())
            .unwrap();
        let node = TestNode::set();
        let (name, monitor) = manifest(&node.paths, &install, "api:443", Some(&old_pod), &old_pod)
            .unwrap()
            .unwrap();
        assert_eq!(
            (name.as_str(), monitor.validate()),
            ("web-startup-monitor-pod.yaml", Ok(()))
        );

        let flags = items(&monitor.spec()["initContainers"][0]["args"])
            .iter()
            .map(|flag| flag.as_str().unwrap());
        let args = Cli::parse_from(["x"].into_iter().chain(flags)).args;
        assert_eq!(
            (
                args.fallback_timeout_duration.as_secs(),
                args.install.as_deref()
            ),
            (900, Some("r.1"))
        );
        assert_eq!(args.layout().owner().unwrap(), "demo/web");
    }
}
