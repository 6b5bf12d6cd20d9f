//! `startup-monitor`: watches a new pod on the node itself, and falls back if it does not start. This is
//! for pods that the API server depends on, which the controller could not roll back.

mod logs;
mod pod;
mod probing;
mod progress;

use std::net::{IpAddr, Ipv4Addr};
use std::path::PathBuf;
use std::time::Duration;

use installer_api::Revision;
use installer_api::manifest::{Manifest, Probe, items};
use installer_api::protocol::{Layout, Report, annotation, go_duration, optional_path};
use installer_api::resource::{OnFailure, Reason};
use installer_api::text::{self, positive_duration};
use serde::Serialize;
use tokio::time::{Instant, MissedTickBehavior};

pub use self::pod::manifest;
use self::probing::{Listeners, ProbeError};
use self::progress::{Outcome, Progress, Sample};
use crate::Result;
use crate::node::{PodPaths, disk, read_manifest};
use crate::restore::{self, FallbackCause};

const PROBE_INTERVAL: Duration = Duration::from_millis(500);

#[derive(Debug, PartialEq, Serialize, clap::Args)]
#[command(args_override_self = true)]
#[serde(rename_all = "kebab-case")]
pub struct Args {
    /// The revision to watch
    #[arg(long, value_name = "N")]
    revision: Revision,
    /// The static pod
    #[arg(long, value_parser = text::object_name, value_name = "NAME")]
    target_name: String,
    /// This node
    #[arg(long, value_parser = text::object_name)]
    node_name: String,
    /// Where revisions are kept
    #[arg(long, value_name = "DIR")]
    resource_dir: PathBuf,
    /// The kubelet's manifest directory
    #[arg(long, value_name = "DIR")]
    manifests_dir: PathBuf,
    /// How long the pod has to start passing its probes
    #[arg(long, default_value = "33s", value_parser = positive_duration, value_name = "DURATION")]
    #[serde(serialize_with = "go_duration")]
    fallback_timeout_duration: Duration,
    /// One more file to flock while changing manifests
    #[arg(long, value_parser = optional_path, value_name = "FILE")]
    installer_lock_file: Option<PathBuf>,
    /// Whether to go back when the pod fails
    #[arg(long, value_enum, default_value_t = OnFailure::Auto)]
    on_failure: OnFailure,
    /// The address for a probe that names no host
    #[arg(long, env = "HOST_IP", default_value_t = Ipv4Addr::LOCALHOST.into(), value_name = "IP")]
    node_address: IpAddr,
    /// The live manifest's file name [default: the pod's name, with "-pod.yaml"]
    #[arg(long, value_parser = text::manifest_name, value_name = "FILE")]
    manifest_name: Option<String>,
    /// The API server. While it is away, a pod that listens and has a --kubeconfig flag is not failed
    #[arg(long, value_name = "HOST:PORT")]
    api_server: Option<String>,
    /// Accepted for library-go's sake; the monitor needs no API server
    #[arg(long, value_name = "FILE")]
    kubeconfig: Option<String>,
    /// Accepted for library-go's sake; the monitor logs to standard error
    #[arg(long, value_name = "FILE")]
    log_file_path: Option<String>,
    /// The ID of the install to watch. With it, the monitor is an init container that reports and exits.
    #[arg(long, hide = true)]
    install: Option<String>,
    /// `namespace/name` of the set
    #[arg(long, hide = true)]
    owner: Option<String>,
}

/// Records which sockets listen on `pod`'s ports before its manifest is written. They are the old pod's,
/// so no probe counts while one of them is open.
pub fn record_old_listeners(paths: &PodPaths, pod: &Manifest) -> Result<()> {
    let sockets: String = probing::listeners(&Probe::all_of(pod))
        .into_iter()
        .map(|socket| socket + "\n")
        .collect();
    paths
        .stage(&paths.old_listeners(), sockets.as_bytes())?
        .publish()
}

impl Args {
    /// Whether library-go started it. It is then a plain container, which the kubelet would restart if it
    /// exited, so it removes its own manifest and waits to be stopped.
    pub fn is_library_gos(&self) -> bool {
        self.install.is_none()
    }

    /// Leaving a failed pod in place is a result, and not a failure of the monitor. So that goes to
    /// `write_termination_message`, and the monitor succeeds.
    pub async fn run(self, write_termination_message: impl Fn(&Report)) -> Result<String> {
        let paths = PodPaths::new(self.layout(), &self.resource_dir, &self.manifests_dir)?;
        // An install writes the monitor's manifest first, and holds the lock until the pod's is there too.
        drop(paths.lock_with(self.installer_lock_file.as_deref()).await?);
        let outcome = self.watch(&paths).await?;

        let locks = paths.lock_with(self.installer_lock_file.as_deref()).await?;
        match self.act_on(outcome, &paths) {
            Err(report) if report.reason == Reason::Halted => {
                tracing::warn!("{report}");
                write_termination_message(&report);
            }
            acted => acted?,
        }
        if self.is_library_gos() {
            disk::remove(&paths.manifest_dir.join(paths.monitor_manifest_name()))?;
            disk::sync(&paths.manifest_dir)?;
            drop(locks);
            std::future::pending::<()>().await;
        }
        Ok(String::new())
    }

    fn layout(&self) -> Layout {
        let layout = match self
            .owner
            .as_deref()
            .and_then(|owner| owner.split_once('/'))
        {
            Some((namespace, name)) => Layout::set(namespace, name),
            None => Layout::library_go(&format!("{}-pod", self.target_name), Vec::new()),
        };
        layout.with_manifest_name(self.manifest_name.as_deref())
    }

    /// `None` means that the live manifest is not the one to watch. After a reboot the time starts again,
    /// since the pod does too.
    async fn watch(&self, paths: &PodPaths) -> Result<Option<Outcome>> {
        let started = Instant::now();
        let mut progress = Progress::new(self.fallback_timeout_duration);
        let mut ticks = tokio::time::interval(PROBE_INTERVAL);
        ticks.set_missed_tick_behavior(MissedTickBehavior::Delay);
        loop {
            ticks.tick().await;
            let Some(pod) = self.watched_pod(paths)? else {
                // library-go's installer takes no lock, so the manifest may be still to come.
                if self.is_library_gos() && !progress.is_past_deadline(started.elapsed()) {
                    continue;
                }
                return Ok(None);
            };
            if !self.is_library_gos() && has_passed_before(paths, &pod)? {
                return Ok(Some(Outcome::Started));
            }
            let sample = match self.probe(paths, &pod).await {
                Ok(sockets) => Sample::Passing(sockets),
                Err(_) if self.is_waiting_for_api_server(&pod).await => Sample::WaitingForApiServer,
                Err(error) => Sample::Failing(error),
            };
            if let Some(outcome) = progress.record(sample, started.elapsed()) {
                return Ok(Some(outcome));
            }
        }
    }

    /// The caller holds the lock. The manifest is read again, since an install may have come first.
    fn act_on(&self, outcome: Option<Outcome>, paths: &PodPaths) -> Result<()> {
        let (Some(outcome), Some(pod)) = (outcome, self.watched_pod(paths)?) else {
            if !self.is_library_gos() {
                return Ok(());
            }
            let manifest = paths.live_manifest();
            let message = format!(
                "{} is not at revision {}, so it was not watched",
                manifest.display(),
                self.revision
            );
            return Err(Report::installer_failed(message));
        };
        match outcome {
            Outcome::Started => {
                tracing::info!(
                    revision = self.revision,
                    "{} passed its probes",
                    paths.display_name()
                );
                match paths.revision_dir_of(&pod) {
                    Some(dir) => paths.set_last_good(&paths.manifest_copy(&dir)),
                    None => Ok(()),
                }
            }
            Outcome::Failed(error) => {
                let mut message = format!("revision {} did not start: {error}", self.revision);
                if let Some(tail) = logs::tail(&pod, &self.node_name) {
                    message += &format!("; its log ends with: {tail}");
                }
                let cause = FallbackCause {
                    revision: self.revision,
                    reason: "ProbeFailed",
                    message: &message,
                };
                let install_id = pod.annotation(annotation::INSTALL).unwrap_or("monitor");
                restore::fall_back(paths, self.on_failure, install_id, &cause)
            }
        }
    }

    /// kube-scheduler, for one, runs but is not ready until it has heard from the API server.
    async fn is_waiting_for_api_server(&self, pod: &Manifest) -> bool {
        let Some(address) = &self.api_server else {
            return false;
        };
        let mut arguments = pod.containers().flat_map(|(_, container)| {
            items(&container["command"])
                .iter()
                .chain(items(&container["args"]))
        });
        let is_client = arguments.any(|argument| {
            argument
                .as_str()
                .is_some_and(|argument| argument.starts_with("--kubeconfig"))
        });
        is_client
            && !probing::listeners(&Probe::all_of(pod)).is_empty()
            && !probing::is_api_server_up(address).await
    }

    /// The live pod, if it is the one to watch.
    fn watched_pod(&self, paths: &PodPaths) -> Result<Option<Manifest>> {
        let Some(pod) = read_manifest(&paths.live_manifest())? else {
            return Ok(None);
        };
        let is_this_install = self
            .install
            .as_deref()
            .is_none_or(|id| pod.annotation(annotation::INSTALL) == Some(id));
        let is_restored = pod.annotation(annotation::FALLBACK_FOR).is_some();
        Ok(
            (is_this_install && pod.revision() == Some(self.revision) && !is_restored)
                .then_some(pod),
        )
    }

    /// Makes every probe, and returns the sockets that answered.
    async fn probe(&self, paths: &PodPaths, pod: &Manifest) -> Result<Listeners, ProbeError> {
        let probes = Probe::all_of(pod);
        if probes.is_empty() {
            return Err(ProbeError::NoProbe);
        }
        let sockets = probing::listeners(&probes);
        let old_sockets = std::fs::read_to_string(paths.old_listeners()).unwrap_or_default();
        if old_sockets.lines().any(|socket| sockets.contains(socket)) {
            return Err(ProbeError::OldPodListens);
        }
        for probe in &probes {
            probing::run(probe, self.node_address).await?;
        }
        Ok(sockets)
    }
}

/// The monitor runs again after each reboot, and must not fail a pod that it has passed.
fn has_passed_before(paths: &PodPaths, pod: &Manifest) -> Result<bool> {
    match paths.last_good()? {
        Some(path) => Ok(read_manifest(&path)?.as_ref() == Some(pod)),
        None => Ok(false),
    }
}
