//! The static pod that is rolled out, in each of the two layouts.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use installer_api::manifest::Content;
use installer_controller::plan::History;
use installer_controller::{Desired, Input, Source};
use kube::core::{Expression, ObjectMeta};
use serde_json::{Value, json};

use crate::api::Spec;
use crate::history::{Mode, Second, Setup};

pub const NODE_LABEL: &str = "web";
/// The ConfigMap that holds the release's serial.
pub const INPUT: &str = "config";
pub const POD_CONFIGMAP: &str = "web-pod";
pub const GRACE_PERIOD: Second = 5;
pub const DEADLINE: Second = 40;

fn pod_spec() -> Value {
    json!({
        "terminationGracePeriodSeconds": GRACE_PERIOD,
        "containers": [{"name": "web", "image": "web:1"}],
    })
}

pub fn desired(setup: Setup, spec: &Spec) -> Desired {
    let source = match setup.mode {
        Mode::Set => {
            let mut pod = pod_spec();
            pod["volumes"] = json!([{"name": "config", "configMap": {"name": INPUT}}]);
            Source::Template {
                template: [("spec".to_owned(), pod)].into_iter().collect(),
                manifest_name: None,
            }
        }
        Mode::Library | Mode::OpenShift => Source::ConfigMap {
            name: POD_CONFIGMAP.into(),
            inputs: vec![Input::config_map(INPUT)],
        },
    };
    let mut desired = Desired::new(
        "demo",
        "web",
        source,
        Expression::Exists(NODE_LABEL.into()).into(),
    );
    desired.version = Some(spec.release.to_string());
    let policy = &mut desired.policy;
    policy.budget = setup.budget;
    policy.min_ready = Some(Duration::from_secs(setup.min_ready));
    policy.soak = Some(Duration::from_secs(setup.soak));
    policy.probation = Duration::from_secs(setup.probation);
    policy.debounce = Duration::from_secs(setup.debounce);
    policy.deadline = Duration::from_secs(DEADLINE);
    policy.history = History {
        succeeded: Some(2),
        failed: Some(1),
    };
    policy.uninstall = setup.removes;
    policy.paused = spec.paused;
    policy.pinned = spec.pinned;
    policy.retry_through = spec.retry_through;
    desired
}

fn with_text(name: &str, key: &str, text: String) -> Arc<Content> {
    Arc::new(Content {
        metadata: ObjectMeta {
            name: Some(name.into()),
            ..ObjectMeta::default()
        },
        text: BTreeMap::from([(key.into(), text)]),
        ..Content::default()
    })
}

/// The ConfigMaps that the admin or the operator writes.
pub fn source_configmap(name: &str, spec: &Spec) -> Option<Arc<Content>> {
    match name {
        INPUT => Some(with_text(name, "serial", spec.release.to_string())),
        POD_CONFIGMAP => {
            let metadata = json!({"name": "web", "namespace": "demo"});
            let pod = json!({"apiVersion": "v1", "kind": "Pod", "metadata": metadata, "spec": pod_spec()});
            Some(with_text(name, "pod.yaml", pod.to_string()))
        }
        _ => None,
    }
}

pub fn serial_in(input: &Content) -> usize {
    input.text["serial"].parse().unwrap()
}
