//! The static pod that the monitor runs in.

use installer_api::args::InstallArgs;
use installer_api::manifest::Manifest;
use installer_api::names;
use installer_api::order::Order;
use installer_api::report::{Reason, Report};
use serde_json::json;

use super::probing;
use crate::disk::Result;
use crate::site::Site;

/// The monitor's own manifest, if the order asks for one.
///
/// The monitor is an init container, so that its verdict shows in a mirror pod. The idle container
/// keeps the pod running: the kubelet makes no mirror for a pod that ended during an API outage.
pub fn manifest(site: &Site, args: &InstallArgs, api_server: &str) -> Result<Option<(String, Manifest)>> {
    let Some(order @ Order { monitor: Some(monitor), .. }) = &args.order else { return Ok(None) };
    let [resources, manifests] = [&site.resource_dir, &site.manifest_dir].map(|dir| dir.display().to_string());
    let mut flags = vec![
        format!("--revision={}", args.revision),
        format!("--target-name={}", site.pod_name()),
        format!("--node-name={}", args.node_name),
        format!("--resource-dir={resources}"),
        format!("--manifests-dir={manifests}"),
        format!("--manifest-name={}", site.manifest_name),
        format!("--fallback-timeout-duration={}s", monitor.timeout_seconds),
        format!("--on-failure={:?}", order.on_failure),
        format!("--install={}", order.id),
        format!("--api-server={api_server}"),
    ];
    flags.extend(site.owner.iter().map(|owner| format!("--owner={owner}")));
    flags.extend(monitor.address.iter().map(|address| format!("--node-address={address}")));
    let folders =
        [("resources", resources.as_str(), false), ("manifests", &manifests, false), ("logs", probing::POD_LOGS, true)];
    let container = |verb: &str| {
        json!({
            "name": verb, "image": monitor.image, "imagePullPolicy": "IfNotPresent", "command": [crate::PROGRAM, verb],
            "resources": { "requests": { "cpu": "1m", "memory": "8Mi" } },
            "securityContext": installer_api::order::node_security_context(),
        })
    };
    let mut judge = container("startup-monitor");
    judge["args"] = json!(flags);
    judge["volumeMounts"] =
        json!(folders.map(|(name, path, read_only)| json!({ "name": name, "mountPath": path, "readOnly": read_only })));
    let monitor = Manifest::new(json!({
        "apiVersion": "v1",
        "kind": "Pod",
        "metadata": { "name": names::monitor(site.pod_name()), "namespace": args.namespace },
        "spec": {
            "hostNetwork": true,
            "priorityClassName": "system-node-critical",
            "priority": 2_000_001_000,
            "terminationGracePeriodSeconds": 2,
            "initContainers": [judge],
            "containers": [container("idle")],
            "volumes": folders.map(|(name, path, _)| json!({ "name": name, "hostPath": { "path": path } })),
        },
    }));
    Ok(Some((site.monitor_name(), monitor.map_err(|error| Report::new(Reason::InvalidManifest, error))?)))
}
