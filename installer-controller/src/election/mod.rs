//! Leader election on a standard Lease, compatible with client-go in both directions.
//!
//! Run [`Election::campaign`] beside the work, start the work when [`Fence::opened`] returns, and send
//! its writes through a client that asks [`Fence::is_open`]. To stop: end the work, drop the campaign,
//! then call [`Election::release`].

mod machine;

use std::fs::File;
use std::path::Path;
use std::time::Duration;

use chrono::{SecondsFormat, Utc};
use futures::StreamExt;
use installer_api::client::{Api, ApiError};
use installer_api::watch::follow;
use k8s_openapi::api::coordination::v1::Lease;
use kube::runtime::watcher::{Config, Event};
use serde_json::{Value, json};
use tokio::sync::watch;

pub use self::machine::{Machine, Record, Step, Timings};

/// Time on a clock that never jumps, and that runs on while the machine is suspended.
pub(crate) fn monotonic() -> Duration {
    Duration::try_from(rustix::time::clock_gettime(rustix::time::ClockId::Boottime)).unwrap_or_default()
}

/// Who a candidate is.
#[derive(Debug)]
pub struct Identity {
    name: String,
    /// The prefix that this pod's processes share, and the flock that shows the others to be dead.
    pod: Option<(String, File)>,
}

impl Identity {
    /// A name that no other process has. Given its pod's UID and a folder that the pod's containers
    /// share, a restarted container takes its lease back at once.
    pub fn new(pod: Option<(&str, &Path)>) -> std::io::Result<Self> {
        let mut locked = None;
        if let Some((uid, folder)) = pod {
            let file = File::options().append(true).create(true).open(folder.join("leader.lock"))?;
            // Without the lock it must not bear the prefix either, or a third process would take it for dead.
            locked = file.try_lock().is_ok().then(|| (format!("{uid}_"), file));
        }
        let host = || format!("{}_", rustix::system::uname().nodename().to_string_lossy());
        let prefix = locked.as_ref().map_or_else(host, |(prefix, _)| prefix.clone());
        Ok(Self { name: format!("{prefix}{:016x}", fastrand::u64(..)), pod: locked })
    }
}

/// Says whether this process may write now.
#[derive(Clone, Debug, Default)]
pub struct Fence(watch::Sender<Option<Duration>>);

impl Fence {
    /// It reads the clock itself, so it is right even in a process that has just thawed.
    pub fn is_open(&self) -> bool {
        self.0.borrow().is_some_and(|deadline| monotonic() < deadline)
    }

    /// Waits until this process leads.
    pub async fn opened(&self) {
        self.0.subscribe().wait_for(Option::is_some).await.ok();
    }
}

/// One candidate for one Lease.
pub struct Election {
    api: Api,
    namespace: String,
    name: String,
    identity: Identity,
    timings: Timings,
    machine: Machine,
    fence: Fence,
    lease: Option<Value>,
    may_hold: bool,
}

impl Election {
    /// A standby for the Lease `name`. `api` must not be behind `fence`.
    pub fn new(api: &Api, namespace: &str, name: &str, identity: Identity, timings: Timings, fence: Fence) -> Self {
        let machine =
            Machine::new(identity.name.clone(), identity.pod.as_ref().map(|(prefix, _)| prefix.clone()), timings);
        let api = api.with_timeout(Duration::from_secs(5));
        Self {
            api,
            namespace: namespace.into(),
            name: name.into(),
            identity,
            timings,
            machine,
            fence,
            lease: None,
            may_hold: false,
        }
    }

    /// Waits for the Lease, takes it and renews it. Returns only when it is lost.
    pub async fn campaign(&mut self) {
        let leases = kube::Api::<Lease>::namespaced(self.api.client(), &self.namespace);
        let mut changes = follow(leases, Config::default().fields(&format!("metadata.name={}", self.name)));
        let mut listed = None;
        loop {
            let until = match self.machine.step(monotonic()) {
                Step::Lost => break,
                Step::WaitUntil(until) => until,
                Step::Claim => {
                    self.claim().await;
                    continue;
                }
            };
            let Ok(Some(change)) = tokio::time::timeout(until.saturating_sub(monotonic()), changes.next()).await else {
                continue;
            };
            match change {
                Ok(Event::Init) => listed = None,
                Ok(Event::InitApply(lease)) => listed = Some(json!(lease)),
                Ok(Event::InitDone) => self.watched(listed.take()).await,
                Ok(Event::Apply(lease)) => self.watched(Some(json!(lease))).await,
                Ok(Event::Delete(_)) => self.watched(None).await,
                Err(error) => tracing::warn!("cannot watch the lease: {error}"),
            }
        }
        self.fence.0.send_replace(None);
    }

    /// Gives the Lease up if this process holds it, within three seconds. The work must have stopped.
    pub async fn release(self) {
        self.fence.0.send_replace(None);
        if !self.may_hold || self.machine.step(monotonic()) == Step::Lost {
            return;
        }
        let release = async {
            // A renewal that was cut off may still land, and so change the version.
            loop {
                let Some(mut lease) = self.api.get::<Value>(&self.path()).await?.filter(|lease| self.is_ours(lease))
                else {
                    return Ok(());
                };
                let (now, spec) = (timestamp(), &mut lease["spec"]);
                (spec["holderIdentity"], spec["leaseDurationSeconds"]) = ("".into(), 1.into());
                (spec["acquireTime"], spec["renewTime"]) = (now.clone(), now);
                match self.api.replace::<Value>(&self.path(), &lease).await {
                    Err(error) if error.is_conflict() => {}
                    outcome => return outcome.map(|_| tracing::info!("released the lease")),
                }
            }
        };
        match tokio::time::timeout(Duration::from_secs(3), release).await {
            Ok(Ok(())) => {}
            Ok(Err::<(), ApiError>(error)) => tracing::warn!("the lease is left to expire: {error}"),
            Err(_) => tracing::warn!("the lease is left to expire: the API server is not answering"),
        }
    }

    fn collection(&self) -> String {
        format!("/apis/coordination.k8s.io/v1/namespaces/{}/leases", self.namespace)
    }

    fn path(&self) -> String {
        format!("{}/{}", self.collection(), self.name)
    }

    fn is_ours(&self, lease: &Value) -> bool {
        lease["spec"]["holderIdentity"] == self.identity.name
    }

    fn observe(&mut self, lease: Option<Value>) {
        let text = |value: &Value| value.as_str().unwrap_or_default().to_owned();
        let record = lease.as_ref().map(|lease| Record {
            holder: text(&lease["spec"]["holderIdentity"]),
            duration: lease["spec"]["leaseDurationSeconds"].as_u64().map_or(self.timings.lease(), Duration::from_secs),
            version: text(&lease["metadata"]["resourceVersion"]),
        });
        self.machine.observe(record.as_ref(), monotonic());
        self.lease = lease;
    }

    /// A watch may be older than a leader's own write, so a leader checks by writing.
    async fn watched(&mut self, lease: Option<Value>) {
        if self.machine.deadline().is_none() {
            self.observe(lease);
        } else if self.fence.is_open() && !lease.is_some_and(|lease| self.is_ours(&lease)) {
            self.claim().await;
        }
    }

    async fn claim(&mut self) {
        let sent = monotonic();
        let mut lease = self.lease.clone().unwrap_or_else(|| json!({ "metadata": { "name": self.name } }));
        let (is_renewal, spec) = (self.is_ours(&lease), &mut lease["spec"]);
        spec["renewTime"] = timestamp();
        if !is_renewal {
            let transitions = self.lease.as_ref().map_or(0, |_| spec["leaseTransitions"].as_i64().unwrap_or(0) + 1);
            (spec["holderIdentity"], spec["leaseTransitions"]) =
                (self.identity.name.clone().into(), transitions.into());
            (spec["acquireTime"], spec["leaseDurationSeconds"]) =
                (spec["renewTime"].clone(), self.timings.lease().as_secs().into());
        }
        self.may_hold = true;
        let written = match self.lease {
            Some(_) => self.api.replace(&self.path(), &lease).await,
            None => self.api.create(&self.collection(), &lease).await,
        };
        match written {
            Ok(lease) => {
                if self.machine.deadline().is_none() {
                    tracing::info!(identity = self.identity.name, "took the lease {}/{}", self.namespace, self.name);
                }
                self.observe(Some(lease));
                self.machine.claimed(sent);
                self.fence.0.send_replace(self.machine.deadline());
            }
            Err(error) => {
                tracing::warn!("cannot write the lease: {error}");
                self.machine.claim_failed(monotonic());
                if (error.is_conflict() || error.is_not_found())
                    && let Ok(lease) = self.api.get(&self.path()).await
                {
                    self.observe(lease);
                }
            }
        }
    }
}

fn timestamp() -> Value {
    Utc::now().to_rfc3339_opts(SecondsFormat::Micros, true).into()
}
