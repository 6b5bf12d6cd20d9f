//! The ClusterOperator: the operator resource's conditions summed up, and the versions.

use std::sync::Arc;
use std::time::{Duration, Instant};

use chrono::{TimeDelta, Utc};
use installer_api::Time;
use installer_api::client::{Api, ApiError};
use installer_api::event::{self, Event};
use installer_api::manifest::items;
use installer_api::retry::Retry;
use installer_controller::{Condition, Leading, Outlook, Status};
use kube::core::ApiResource;
use kube::runtime::watcher::Config;
use serde::Deserialize;
use serde::de::IgnoredAny;
use serde_json::{Value, json};

use super::watched::{self, Known, Watched};
use super::{CLUSTER, Spec, conditions};

const COLLECTION: &str = "/apis/config.openshift.io/v1/clusteroperators";
/// How long another controller's Degraded condition is ignored.
const INERTIA: TimeDelta = TimeDelta::minutes(2);
/// The key of `status.extension` that lists the releases that a later one has taken over from.
const SUPERSEDED: &str = "supersededVersions";
/// During an update the lease can return to the old release. Once that has led for this long, it is a rollback.
const ROLLBACK: Duration = Duration::from_mins(10);
/// Each summed-up condition, with whether True is healthy.
const SUMMARIES: [(&str, bool); 5] = [
    ("Degraded", false),
    ("Progressing", false),
    ("Available", true),
    ("Upgradeable", true),
    ("EvaluationConditionsDetected", false),
];

/// What this process would claim. An empty version is never written.
pub struct Release {
    pub operand: String,
    pub operator_version: String,
    pub operand_version: String,
}

pub struct Publisher {
    release: Release,
    related: Value,
    home: String,
    stored: Watched,
}

fn version<'a>(status: &'a Value, name: &str) -> Option<&'a str> {
    items(&status["versions"]).iter().find(|entry| entry["name"] == name)?["version"].as_str()
}

impl Publisher {
    pub fn new(api: &Api, release: Release, kind: &ApiResource, namespaces: [String; 2]) -> Self {
        let only = Config::default().fields(&format!("metadata.name={}", release.operand));
        let stored = watched::objects(api, ["config.openshift.io", "v1", "ClusterOperator"], None, only);
        let resource = json!({ "group": kind.group, "resource": kind.plural, "name": CLUSTER });
        let related = namespaces.iter().map(|name| json!({ "group": "", "resource": "namespaces", "name": name }));
        Self { related: [resource].into_iter().chain(related).collect(), home: namespaces[0].clone(), release, stored }
    }

    pub async fn run(mut self, mut leading: Leading<Spec>) -> Result<(), String> {
        let (mut retry, began) = (Retry::up_to(Duration::from_secs(30)), Instant::now());
        loop {
            let stored =
                self.stored.borrow_and_update().as_ref().map(|objects| objects.get(&self.release.operand).cloned());
            let known = watched::known(&mut leading);
            let delay = match self.sync(&leading.api, stored, known, began.elapsed() >= ROLLBACK).await {
                Ok(delay) => {
                    retry.reset();
                    delay
                }
                Err(error) => {
                    if !error.is_conflict() {
                        self.record(&leading.api, Event::warning("StatusFailed", error.to_string())).await;
                    }
                    Some(retry.delay())
                }
            };
            let delay = delay.into_iter().chain(ROLLBACK.checked_sub(began.elapsed())).min();
            watched::changed(&mut leading, &mut [&mut self.stored], delay).await;
        }
    }

    async fn sync(
        &self,
        api: &Api,
        stored: Option<Option<Arc<Value>>>,
        known: Known,
        is_established: bool,
    ) -> Result<Option<Duration>, ApiError> {
        let path = format!("{COLLECTION}/{}", self.release.operand);
        match (stored, known) {
            (Some(Some(stored)), Known::Gone) => {
                _ = api.delete::<IgnoredAny>(&path, stored["metadata"]["uid"].as_str()).await?
            }
            (Some(None), Known::Planned(_)) => {
                let object = json!({ "apiVersion": "config.openshift.io/v1", "kind": "ClusterOperator", "metadata": { "name": self.release.operand }, "spec": {} });
                api.create::<IgnoredAny>(COLLECTION, &object).await?;
            }
            (Some(Some(stored)), Known::Planned(outlook)) => {
                let (earlier, now) = (&stored["status"], Utc::now());
                let status = self.status(earlier, &outlook, is_established, now);
                if ["conditions", "versions", "relatedObjects"]
                    .iter()
                    .any(|field| items(&status[field]) != items(&earlier[field]))
                {
                    let patch = json!({ "metadata": { "resourceVersion": stored["metadata"]["resourceVersion"] }, "status": status });
                    api.merge::<IgnoredAny>(&format!("{path}/status"), &patch).await?;
                    self.announce(api, earlier, &status).await;
                }
                let ends = outlook
                    .status
                    .conditions
                    .iter()
                    .filter_map(|condition| (inertia_ends(condition)? - now).to_std().ok());
                return Ok(ends.min());
            }
            _ => {}
        }
        Ok(None)
    }

    /// `is_established` says that this process has led for longer than a hand-over between releases takes.
    fn status(&self, earlier: &Value, outlook: &Outlook<Spec>, is_established: bool, now: Time) -> Value {
        let Release { operand, operator_version: own, operand_version } = &self.release;
        let is_managed = outlook.resource.spec.is_managed();
        let mut superseded: Vec<&str> =
            items(&earlier["extension"][SUPERSEDED]).iter().filter_map(Value::as_str).collect();
        let mut versions = items(&earlier["versions"]).to_vec();
        if is_managed && (is_established || !superseded.contains(&own.as_str())) {
            let claims = [
                ("raw-internal", own, true),
                ("operator", own, outlook.health.settled),
                (operand, operand_version, outlook.health.settled),
            ];
            for (name, version, _) in claims.into_iter().filter(|(_, version, is_true)| *is_true && !version.is_empty())
            {
                let entry = json!({ "name": name, "version": version });
                match versions.iter_mut().find(|stored| stored["name"] == name) {
                    Some(stored) => *stored = entry,
                    None => versions.push(entry),
                }
            }
            superseded.splice(0..0, version(earlier, "raw-internal").filter(|_| !own.is_empty()));
            superseded.retain(|version| version != own);
            superseded.truncate(5);
        }
        let mut related = items(&earlier["relatedObjects"]).to_vec();
        for object in items(&self.related) {
            related.extend((!related.contains(object)).then(|| object.clone()));
        }
        let mut status =
            json!({ "versions": versions, "relatedObjects": related, "extension": { SUPERSEDED: superseded } });

        // Whichever release leads, an update lasts until the newest one's version has been claimed.
        let mut inputs = outlook.status.conditions.clone();
        if let Some(coming) =
            version(&status, "raw-internal").filter(|coming| version(&status, "operator") != Some(coming))
        {
            let message = format!("not every node runs {coming} yet");
            inputs.push(Condition::new("VersionUpgradeable", false, "UpdateInProgress", &message));
            inputs.push(Condition::new("VersionProgressing", true, "UpdateInProgress", message));
        }
        let mut summed =
            Status { conditions: Vec::deserialize(&earlier["conditions"]).unwrap_or_default(), ..Status::default() };
        for (kind, healthy) in SUMMARIES {
            let is_reported = summed.holds(kind);
            summed.set_condition(
                if is_managed { sum_up(kind, healthy, &inputs, is_reported, now) } else { unknown(kind, "Unmanaged") },
                now,
            );
        }
        status["conditions"] = json!(summed.conditions);
        status
    }

    async fn announce(&self, api: &Api, earlier: &Value, status: &Value) {
        let states = |status: &Value| {
            let state = |condition: &Value| {
                format!(
                    "{}={}",
                    condition["type"].as_str().unwrap_or_default(),
                    condition["status"].as_str().unwrap_or_default()
                )
            };
            items(&status["conditions"]).iter().map(state).collect::<Vec<_>>().join(", ")
        };
        if states(earlier) != states(status) {
            self.record(api, Event::normal("OperatorStatusChanged", states(status))).await;
        }
        if let Some(new) = version(status, "operator").filter(|new| version(earlier, "operator") != Some(new)) {
            self.record(api, Event::normal("OperatorVersionChanged", format!("every node runs {new}"))).await;
        }
    }

    async fn record(&self, api: &Api, event: Event) {
        event.log();
        event.post(api, &event::about("Namespace", &self.home, &self.home, None), "installer-controller").await;
    }
}

fn unknown(kind: &str, reason: &str) -> Condition {
    Condition { status: "Unknown".into(), ..Condition::new(kind, false, reason, "") }
}

/// When a bad Degraded condition of another controller starts to count.
fn inertia_ends(condition: &Condition) -> Option<Time> {
    let is_slow =
        condition.kind.ends_with("Degraded") && condition.status != "False" && !conditions::is_ours(&condition.kind);
    condition.last_transition_time.filter(|_| is_slow)?.checked_add_signed(INERTIA)
}

/// Merges the conditions whose type ends in `kind`, by library-go's rules.
fn sum_up(kind: &str, healthy: bool, all: &[Condition], is_reported: bool, now: Time) -> Condition {
    let mut inputs: Vec<&Condition> = all.iter().filter(|condition| condition.kind.ends_with(kind)).collect();
    inputs.sort_by_key(|condition| &condition.kind);
    let bad: Vec<&Condition> =
        inputs.iter().copied().filter(|condition| condition.status != if healthy { "True" } else { "False" }).collect();
    let message = |conditions: &[&Condition]| {
        let mut lines = Vec::new();
        for line in conditions
            .iter()
            .flat_map(|condition| condition.message.lines().map(|line| format!("{}: {line}", condition.kind)))
        {
            lines.extend((!lines.contains(&line)).then_some(line));
        }
        lines.join("\n")
    };
    if inputs.is_empty() {
        return unknown(kind, "NoData");
    }
    if bad.iter().all(|condition| !is_reported && inertia_ends(condition).is_some_and(|end| now < end)) {
        let message = Some(message(&inputs)).filter(|message| !message.is_empty());
        return Condition::new(kind, healthy, "AsExpected", message.unwrap_or_else(|| "All is well".into()));
    }
    let reason = |condition: &&Condition| {
        let source = condition.kind.strip_suffix(kind).unwrap_or_default();
        if condition.reason.is_empty() { source.to_owned() } else { format!("{source}_{}", condition.reason) }
    };
    let mut reasons: Vec<String> = bad.iter().map(reason).collect();
    reasons.sort();
    let summary = Condition::new(kind, !healthy, reasons.join("::"), message(&bad));
    if bad.iter().all(|condition| condition.status == "Unknown") {
        Condition { status: "Unknown".into(), ..summary }
    } else {
        summary
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const START: Time = Time::UNIX_EPOCH;

    fn since_start(kind: &str, holds: bool, reason: &str, message: &str) -> Condition {
        Condition { last_transition_time: Some(START), ..Condition::new(kind, holds, reason, message) }
    }

    #[test]
    fn bad_inputs_are_merged_in_order_with_their_reasons() {
        let all = [
            since_start("BAvailable", false, "", "x\nx\ny"),
            since_start("AAvailable", false, "Down", "z"),
            since_start("CAvailable", true, "", "fine"),
        ];
        assert_eq!(
            sum_up("Available", true, &all, true, START),
            Condition::new("Available", false, "A_Down::B", "AAvailable: z\nBAvailable: x\nBAvailable: y")
        );
        assert_eq!(sum_up("Upgradeable", true, &all, false, START), unknown("Upgradeable", "NoData"));
        assert_eq!(sum_up("Available", true, &[unknown("AAvailable", "")], false, START).status, "Unknown");
    }

    #[test]
    fn another_controllers_trouble_counts_after_two_minutes_and_ours_at_once() {
        let degraded = |kind, seconds| {
            sum_up("Degraded", false, &[since_start(kind, true, "E", "")], false, START + TimeDelta::seconds(seconds))
                .is_true()
        };
        assert_eq!(
            [degraded("OtherDegraded", 119), degraded("OtherDegraded", 120), degraded("StaticPodsDegraded", 0)],
            [false, true, true]
        );
    }
}
