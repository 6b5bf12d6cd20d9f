//! `run`: the operator for StaticPodSets.

use std::time::Duration;

use installer_api::names::{self, annotation};
use installer_api::set::{DeletionPolicy, StaticPodSet, StaticPodSetSpec};
use installer_controller::plan::{Budget, History};
use installer_controller::{Controller, Desired, Operator, Options, Resource, Source};
use k8s_openapi::apimachinery::pkg::util::intstr::IntOrString;
use kube::core::{ApiResource, Selector};

pub struct Sets;

pub fn controller(options: Options) -> Controller<Sets> {
    Controller::new(Sets, options).edit_installer(|set, pod| {
        crate::injection::inject(set.spec.unsupported_config_overrides.get("installerErrorInjection"), pod)
    })
}

impl Operator for Sets {
    type Spec = StaticPodSetSpec;

    fn resource(&self) -> ApiResource {
        ApiResource::erase::<StaticPodSet>(&())
    }

    fn desired(&self, Resource { metadata, spec, .. }: &Resource<Self::Spec>) -> Desired {
        let source = Source::Template { template: spec.template.clone(), manifest_name: spec.manifest_name.clone() };
        let (namespace, name) =
            (metadata.namespace.clone().unwrap_or_default(), metadata.name.clone().unwrap_or_default());
        let mut desired = Desired::new(namespace, name, source, Selector::default());
        let selector =
            Selector::try_from(spec.node_selector.clone()).map_err(|error| format!("spec.nodeSelector: {error}"));
        let backoff = spec.backoff.policy().map_err(|error| format!("spec.backoff: {error}"));
        let budget =
            budget(&spec.max_unavailable).ok_or_else(|| "spec.maxUnavailable: use a number or a percentage".to_owned());
        desired.invalid = selector.as_ref().err().or(backoff.as_ref().err()).or(budget.as_ref().err()).cloned();
        desired.selectors = selector.into_iter().collect();
        desired.redeploy_reason = spec.force_redeployment_reason.clone().unwrap_or_default();
        desired.version.clone_from(&spec.version);

        let seconds = |count: i32| Duration::from_secs(count.try_into().unwrap_or(0));
        let annotation = |key: &str| metadata.annotations.as_ref()?.get(key);
        // What was adopted is in the template, so pinned content may not replace it.
        let adopted = annotation(annotation::ADOPT).filter(|_| spec.pinned_revision.is_none());
        let policy = &mut desired.policy;
        policy.budget = budget.unwrap_or(policy.budget);
        policy.backoff = backoff.unwrap_or(policy.backoff);
        policy.min_ready = spec.min_ready_seconds.map(seconds);
        policy.deadline = seconds(spec.progress_deadline_seconds);
        policy.on_failure = spec.on_failure;
        policy.startup_monitor = spec.startup_monitor;
        policy.peer_port = spec.peer_port.and_then(|port| port.try_into().ok());
        policy.skip_unreachable.clone_from(&spec.skip_unreachable_nodes);
        policy.paused = spec.paused;
        policy.pinned = spec.pinned_revision;
        policy.history = History { succeeded: Some(spec.revision_history_limit), failed: Some(1) };
        policy.uninstall = spec.deletion_policy == DeletionPolicy::Remove;
        policy.retry_through = annotation(annotation::RETRY).and_then(|time| time.parse().ok());
        policy.overwrite = annotation(annotation::OVERWRITE).and_then(|revision| names::number(revision));
        policy.adopted = adopted.iter().flat_map(|list| list.split(',')).map(str::to_owned).collect();
        desired
    }
}

fn budget(max_unavailable: &IntOrString) -> Option<Budget> {
    match max_unavailable {
        IntOrString::Int(count) => usize::try_from(*count).ok().map(Budget::Nodes),
        IntOrString::String(share) => {
            share.strip_suffix('%')?.parse::<u8>().ok().map(|percent| Budget::Percent(percent.into()))
        }
    }
}
