//! Whether a controller is running for a set. A status that no controller keeps up looks like any other.

use chrono::{SecondsFormat, TimeDelta, Utc};
use installer_api::Time;
use installer_api::client::Api;
use installer_api::text::object_name;
use k8s_openapi::api::coordination::v1::{Lease, LeaseSpec};

use super::resource::{Kind, Resource};

/// For a set whose status names no Lease.
const DEFAULT_LEASE: &str = "staticpodset-controller-lock";

/// Says that no controller is running, if the Lease shows that. Whoever may not read it is told nothing.
pub async fn controller_absence(api: &Api, resource: &Resource) -> Option<String> {
    if resource.kind != Kind::Set {
        return None;
    }
    let named = resource
        .status
        .controller_lease
        .as_deref()
        .and_then(|lease| lease.split_once('/'));
    let (namespace, name) = named.unwrap_or((&resource.namespace, DEFAULT_LEASE));
    let leases = api.namespaced::<Lease>(&object_name(namespace).ok()?);
    let lease = leases.get(&object_name(name).ok()?).await.ok()??;
    let since = unheld_since(&lease.spec?, Utc::now())?.to_rfc3339_opts(SecondsFormat::Secs, true);
    Some(format!(
        "no controller has been running since {since}, so the status is stale and nothing will roll out; \
         read the log of the controller's pods in {namespace}"
    ))
}

fn unheld_since(lease: &LeaseSpec, now: Time) -> Option<Time> {
    let renewed = Time::from_timestamp_millis(lease.renew_time.as_ref()?.0.as_millisecond())?;
    let duration = TimeDelta::seconds(lease.lease_duration_seconds?.into());
    (now - renewed > duration).then_some(renewed)
}
