//! Leader election on a standard Lease, compatible with client-go in both directions.
//!
//! Run [`Election::campaign`] beside the work, start the work when [`Fence::opened`] returns, and send
//! its writes through a client that asks [`Fence::is_open`]. To stop: end the work, drop the campaign,
//! then call [`Election::release`].

mod machine;

use std::fs::File;
use std::path::Path;
use std::time::Duration;

use futures::StreamExt;
use installer_api::client::watch::follow;
use installer_api::client::{Api, ApiError, Collection};
use k8s_openapi::api::coordination::v1::{Lease, LeaseSpec};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::MicroTime;
use k8s_openapi::jiff::Timestamp;
use kube::runtime::watcher::{Config, Event};
use tokio::sync::watch;

pub use self::machine::{Machine, Record, Step, Timings, TimingsError};

/// Time on a clock that never jumps, and that runs on while the machine is suspended.
pub(crate) fn monotonic() -> Duration {
    Duration::try_from(rustix::time::clock_gettime(rustix::time::ClockId::Boottime))
        .unwrap_or_default()
}

/// Who a candidate is.
#[derive(Debug)]
pub struct Identity {
    name: String,
    /// The prefix that this pod's processes share, and the flock that shows the others to be dead.
    pod: Option<(String, File)>,
}

impl Identity {
    /// A name that no other process has. Given its pod's UID and a directory that the pod's containers
    /// share, a restarted container takes its lease back at once.
    pub fn new(pod: Option<(&str, &Path)>) -> std::io::Result<Self> {
        let mut locked = None;
        if let Some((uid, directory)) = pod {
            let file = File::options()
                .append(true)
                .create(true)
                .open(directory.join("leader.lock"))?;
            // A process that holds the lock takes every other name with the pod's prefix for a dead one. So a
            // process that did not get the lock must not use that prefix.
            if file.try_lock().is_ok() {
                locked = Some((format!("{uid}_"), file));
            }
        }
        let host = || format!("{}_", rustix::system::uname().nodename().to_string_lossy());
        let prefix = locked
            .as_ref()
            .map_or_else(host, |(prefix, _)| prefix.clone());
        Ok(Self {
            name: format!("{prefix}{:016x}", fastrand::u64(..)),
            pod: locked,
        })
    }
}

/// Says whether this process may write now.
#[derive(Clone, Debug, Default)]
pub struct Fence(watch::Sender<Option<Duration>>);

impl Fence {
    /// It reads the clock itself, so it is right even in a process that has just thawed.
    pub fn is_open(&self) -> bool {
        self.0
            .borrow()
            .is_some_and(|deadline| monotonic() < deadline)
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
    lease: Option<Lease>,
    /// Whether a claim has been sent. Even one that seemed to fail may have been stored.
    may_hold: bool,
}

impl Election {
    /// A standby for the Lease `name`. `api` must not be behind `fence`.
    pub fn new(
        api: &Api,
        namespace: &str,
        name: &str,
        identity: Identity,
        timings: Timings,
        fence: Fence,
    ) -> Self {
        let machine = Machine::new(
            identity.name.clone(),
            identity.pod.as_ref().map(|(prefix, _)| prefix.clone()),
            timings,
        );
        let api = api.with_strict_timeout(Duration::from_secs(5));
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
        let mut changes = follow(
            leases,
            Config::default().fields(&format!("metadata.name={}", self.name)),
        );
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
            let Ok(Some(change)) =
                tokio::time::timeout(until.saturating_sub(monotonic()), changes.next()).await
            else {
                continue;
            };
            match change {
                Ok(Event::Init) => listed = None,
                Ok(Event::InitApply(lease)) => listed = Some(lease),
                Ok(Event::InitDone) => self.watched(listed.take()).await,
                Ok(Event::Apply(lease)) => self.watched(Some(lease)).await,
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
        match tokio::time::timeout(Duration::from_secs(3), self.clear_holder()).await {
            Ok(Ok(())) => {}
            Ok(Err(error)) => tracing::warn!("the lease is left to expire: {error}"),
            Err(_) => {
                tracing::warn!("the lease is left to expire: the API server is not answering")
            }
        }
    }

    async fn clear_holder(&self) -> Result<(), ApiError> {
        // A renewal that was cancelled may still arrive, and cause a conflict.
        while let Some(mut lease) = self.leases().get(&self.name).await?
            && self.is_ours(&lease)
        {
            let spec = lease.spec.get_or_insert_default();
            spec.holder_identity = Some(String::new());
            spec.lease_duration_seconds = Some(1);
            spec.renew_time = Some(MicroTime(Timestamp::now()));
            spec.acquire_time = spec.renew_time.clone();
            match self.leases().replace(&self.name, &lease).await {
                Ok(_) => {
                    tracing::info!("released the lease");
                    break;
                }
                Err(error) if error.is_conflict() => {}
                Err(error) => return Err(error),
            }
        }
        Ok(())
    }

    fn leases(&self) -> Collection<Lease> {
        self.api.namespaced(&self.namespace)
    }

    fn is_ours(&self, lease: &Lease) -> bool {
        lease
            .spec
            .as_ref()
            .and_then(|spec| spec.holder_identity.as_ref())
            == Some(&self.identity.name)
    }

    fn observe(&mut self, lease: Option<Lease>) {
        let record = lease.as_ref().map(|lease| {
            let LeaseSpec {
                holder_identity,
                lease_duration_seconds,
                ..
            } = lease.spec.clone().unwrap_or_default();
            let seconds = lease_duration_seconds.and_then(|seconds| u64::try_from(seconds).ok());
            Record {
                holder: holder_identity.unwrap_or_default(),
                duration: seconds.map_or(self.timings.lease(), Duration::from_secs),
                version: lease.metadata.resource_version.clone().unwrap_or_default(),
            }
        });
        self.machine.observe(record.as_ref(), monotonic());
        self.lease = lease;
    }

    /// A watch event may be older than the leader's own last write. So a leader does not believe one that
    /// names another holder, and finds out by writing.
    async fn watched(&mut self, lease: Option<Lease>) {
        if self.machine.deadline().is_none() {
            self.observe(lease);
        } else if self.fence.is_open() && !lease.is_some_and(|lease| self.is_ours(&lease)) {
            self.claim().await;
        }
    }

    /// The Lease that was last seen, renewed or taken over.
    fn claimed_lease(&self) -> Lease {
        let mut lease = self.lease.clone().unwrap_or_default();
        let is_renewal = self.is_ours(&lease);
        lease.metadata.name = Some(self.name.clone());
        let spec = lease.spec.get_or_insert_default();
        spec.renew_time = Some(MicroTime(Timestamp::now()));
        if !is_renewal {
            spec.holder_identity = Some(self.identity.name.clone());
            spec.acquire_time = spec.renew_time.clone();
            spec.lease_duration_seconds = Some(
                self.timings
                    .lease()
                    .as_secs()
                    .try_into()
                    .unwrap_or(i32::MAX),
            );
            spec.lease_transitions = match self.lease {
                Some(_) => Some(spec.lease_transitions.unwrap_or(0).saturating_add(1)),
                None => Some(0),
            };
        }
        lease
    }

    async fn claim(&mut self) {
        let sent = monotonic();
        let lease = self.claimed_lease();
        self.may_hold = true;
        let written = match self.lease {
            Some(_) => self.leases().replace(&self.name, &lease).await,
            None => self.leases().create(&lease).await,
        };
        match written {
            Ok(metadata) => {
                if self.machine.deadline().is_none() {
                    tracing::info!(
                        identity = self.identity.name,
                        "took the lease {}/{}",
                        self.namespace,
                        self.name
                    );
                }
                self.observe(Some(Lease { metadata, ..lease }));
                self.machine.claimed(sent);
                self.fence.0.send_replace(self.machine.deadline());
            }
            Err(error) => {
                tracing::warn!("cannot write the lease: {error}");
                self.machine.claim_failed(monotonic());
                if (error.is_conflict() || error.is_not_found())
                    && let Ok(lease) = self.leases().get(&self.name).await
                {
                    self.observe(lease);
                }
            }
        }
    }
}
