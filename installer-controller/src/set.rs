//! The operator for StaticPodSets.

use std::time::Duration;

use clap::ValueEnum;
use installer_api::Time;
use installer_api::protocol::{UninstallMode, annotation};
use installer_api::resource::{
    BackoffError, DeletionPolicy, InstallPolicy, StaticPodSet, StaticPodSetSpec,
};
use installer_api::text::canonical_number;
use k8s_openapi::apimachinery::pkg::util::intstr::IntOrString;
use kube::core::{ApiResource, ParseExpressionError, Selector};

use crate::injection::inject_faults;
use crate::plan::{Budget, History};
use crate::{Controller, Desired, Operator, Options, Resource, Source};

/// The [`Operator`] that `installer-controller run` uses.
pub struct StaticPodSets;

/// A controller for the StaticPodSets in the namespaces that `options` names.
pub fn controller(options: Options) -> Controller<StaticPodSets> {
    Controller::new(StaticPodSets, options).edit_installer(|set, pod| {
        inject_faults(
            set.spec
                .unsupported_config_overrides
                .get("installerErrorInjection"),
            pod,
        );
    })
}

#[derive(Debug, thiserror::Error)]
enum SpecError {
    #[error("spec.nodeSelector: {0}")]
    NodeSelector(#[from] ParseExpressionError),
    #[error("spec.backoff: {0}")]
    Backoff(#[from] BackoffError),
    #[error("spec.maxUnavailable: use a number or a percentage")]
    MaxUnavailable,
}

impl Operator for StaticPodSets {
    type Spec = StaticPodSetSpec;

    fn resource(&self) -> ApiResource {
        ApiResource::erase::<StaticPodSet>(&())
    }

    fn desired(&self, Resource { metadata, spec, .. }: &Resource<Self::Spec>) -> Desired {
        let source = Source::Template {
            template: spec.template.clone(),
            manifest_name: spec.manifest_name.clone(),
        };
        let namespace = metadata.namespace.clone().unwrap_or_default();
        let name = metadata.name.clone().unwrap_or_default();
        let mut desired = Desired::new(namespace, name, source, Selector::default());
        desired.redeploy_reason = spec.force_redeployment_reason.clone().unwrap_or_default();
        desired.version.clone_from(&spec.version);
        desired.variables.clone_from(&spec.variables);
        desired.rendered_volumes.clone_from(&spec.rendered_volumes);
        if let Err(error) = parse_fields(spec, &mut desired) {
            desired.invalid = Some(error.to_string());
        }

        let seconds = |count: i32| Duration::from_secs(count.try_into().unwrap_or(0));
        let annotation = |key: &str| metadata.annotations.as_ref()?.get(key);
        let policy = &mut desired.policy;
        policy.debounce = seconds(spec.debounce_seconds);
        policy.soak = spec
            .canary
            .as_ref()
            .and_then(|canary| canary.soak_seconds)
            .map(seconds);
        policy.probation = seconds(spec.probation_seconds);
        policy.min_ready = spec.min_ready_seconds.map(seconds);
        policy.deadline = seconds(spec.progress_deadline_seconds);
        policy.on_failure = spec.on_failure;
        policy.startup_monitor = spec.startup_monitor;
        policy.peer_port = spec.peer_port.and_then(|port| port.try_into().ok());
        policy
            .skip_unreachable
            .clone_from(&spec.skip_unreachable_nodes);
        policy.paused = spec.paused;
        policy.pinned = spec.pinned_revision;
        policy.history = History {
            succeeded: Some(spec.revision_history_limit),
            failed: Some(1),
        };
        policy.uninstall = spec.deletion_policy == DeletionPolicy::Remove;
        policy.replace_only = spec.install_policy == InstallPolicy::ReplaceOnly;
        policy.release = annotation(annotation::RELEASE)
            .and_then(|mode| UninstallMode::from_str(mode, true).ok())
            .filter(|mode| *mode != UninstallMode::Remove);
        if annotation(annotation::ADOPT).is_some() {
            let created = metadata.creation_timestamp.as_ref();
            policy.adopted_at =
                created.and_then(|time| Time::from_timestamp(time.0.as_second(), 0));
        }
        policy.retry_through = annotation(annotation::RETRY).and_then(|time| time.parse().ok());
        policy.overwrite =
            annotation(annotation::OVERWRITE).and_then(|revision| canonical_number(revision));
        // The adopted changes are in the template. A pinned revision lacks them, so it may not replace them.
        if let Some(digests) = annotation(annotation::ADOPT)
            && spec.pinned_revision.is_none()
        {
            policy.adopted = digests.split(',').map(str::to_owned).collect();
        }
        desired
    }
}

/// Fills in the fields that can be invalid. After an error in the selector, no node is selected.
fn parse_fields(spec: &StaticPodSetSpec, desired: &mut Desired) -> Result<(), SpecError> {
    desired.selectors.clear();
    desired
        .selectors
        .push(Selector::try_from(spec.node_selector.clone())?);
    desired.policy.budget = budget(&spec.max_unavailable).ok_or(SpecError::MaxUnavailable)?;
    desired.policy.backoff = spec.backoff.policy()?;
    Ok(())
}

fn budget(max_unavailable: &IntOrString) -> Option<Budget> {
    match max_unavailable {
        IntOrString::Int(count) => usize::try_from(*count).ok().map(Budget::Nodes),
        IntOrString::String(share) => {
            let percent: u8 = share.strip_suffix('%')?.parse().ok()?;
            Some(Budget::Percent(percent.into()))
        }
    }
}
