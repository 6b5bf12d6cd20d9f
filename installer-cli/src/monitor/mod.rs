//! `startup-monitor`: watches a new pod on the node itself, and falls back if it does not start. This is
//! for pods that the API server depends on, which the controller could not roll back.

mod containers;
mod neighbours;
mod pod;
mod probing;
mod progress;
mod record;

use std::net::{IpAddr, Ipv4Addr};
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};

use installer_api::Revision;
use installer_api::manifest::{Manifest, Probe, items};
use installer_api::protocol::{Layout, Report, annotation, go_duration, names, optional_path};
use installer_api::resource::{OnFailure, Reason};
use installer_api::text::{self, positive_duration};
use serde::Serialize;
use tokio::time::{Instant, MissedTickBehavior};

pub use self::pod::manifest;
use self::probing::ProbeError;
use self::progress::{Outcome, Progress, Sample};
use self::record::Stage;
use crate::node::pod_logs::{self, PodLogs};
use crate::node::{PodPaths, disk, read_manifest};
use crate::restore::{self, FallbackCause};
use crate::{Result, output, termination_message};

const PROBE_INTERVAL: Duration = Duration::from_millis(500);
/// How long every probe must pass without a break, for the pod to have started.
const MIN_PASSING: Duration = Duration::from_secs(10);
/// The kubelet starts a pod within 15 s of the old one's end, unless it has refused it.
const TIME_TO_START: Duration = Duration::from_secs(25);

#[derive(Clone, Debug, PartialEq, Serialize, clap::Args)]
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
    /// How long the pod that is being replaced may take to stop
    #[arg(long, hide = true)]
    old_grace_period_seconds: Option<u64>,
    /// Watch a pod that has started until it has run this long with no break, and then wait to be stopped
    #[arg(long, hide = true, requires = "install")]
    soak_seconds: Option<u64>,
    /// The pod reads no Secret, so a report may quote its output
    #[arg(long, hide = true)]
    quote_output: bool,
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
    fn is_library_gos(&self) -> bool {
        self.install.is_none()
    }

    pub fn runs_until_stopped(&self) -> bool {
        self.is_library_gos() || self.soak_seconds.is_some()
    }

    /// The stage that this run watches, and the one that a pod which passes is in.
    fn stages(&self) -> (Stage, Stage) {
        match self.soak_seconds {
            None => (Stage::Starting, Stage::Started),
            Some(_) => (Stage::Soaking, Stage::Soaked),
        }
    }

    /// Leaving a failed pod in place is a result, and not a failure of the monitor. So that goes to
    /// `termination_log`, and the monitor succeeds.
    pub async fn run(self, termination_log: &Path) -> Result<String> {
        let paths = PodPaths::new(self.layout(), &self.resource_dir, &self.manifests_dir)?;
        // An install writes the monitor's manifest first, and holds the lock until the pod's is there too.
        let locks = paths.lock_with(self.installer_lock_file.as_deref()).await?;
        let progress = self.begin(&paths)?;
        drop(locks);
        let outcome = match progress {
            Some(progress) => self.watch(&paths, progress).await?,
            None => None,
        };

        let locks = paths.lock_with(self.installer_lock_file.as_deref()).await?;
        match self.act_on(outcome, &paths) {
            Err(report)
                if matches!(
                    report.reason,
                    Reason::Halted | Reason::OperandFailedFallback
                ) =>
            {
                tracing::warn!("{report}");
                termination_message::write(termination_log, &report).ok();
            }
            acted => acted?,
        }
        if self.is_library_gos() {
            disk::remove(&paths.manifest_dir.join(paths.monitor_manifest_name()))?;
            disk::sync(&paths.manifest_dir)?;
        }
        drop(locks);
        if self.runs_until_stopped() {
            std::future::pending::<()>().await;
        }
        Ok(String::new())
    }

    /// `None` means that there is nothing to watch: the pod has passed before, or it never started.
    fn begin(&self, paths: &PodPaths) -> Result<Option<Progress>> {
        let min_passing = self.soak_seconds.map_or(MIN_PASSING, Duration::from_secs);
        let mut progress = Progress::new(min_passing, self.fallback_timeout_duration);
        let Some(install) = &self.install else {
            return Ok(Some(progress));
        };
        if self.watched_pod(paths)?.is_none() {
            return Ok(None);
        }
        let (stage, _) = self.stages();
        match (Stage::read(paths, install)?, stage) {
            (None, Stage::Starting) | (Some(Stage::Started), Stage::Soaking) => {
                stage.write(paths, install)?
            }
            (Some(earlier), _) if earlier == stage => progress.excuse_first_exits(),
            _ => return Ok(None),
        }
        Ok(Some(progress))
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
    async fn watch(&self, paths: &PodPaths, mut progress: Progress) -> Result<Option<Outcome>> {
        let mut started = Instant::now();
        if let Some(age) = self.age_if_exited(paths)? {
            started = started.checked_sub(age).unwrap_or(started);
            progress.record_first_exit();
        }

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
            let written =
                pod_logs::modified(&paths.live_manifest()).unwrap_or(SystemTime::UNIX_EPOCH);
            let logs = PodLogs::find(&pod.full_name(), &self.node_name, written);
            let sample = self.sample(paths, &pod, logs.as_ref(), written).await;
            if logs.is_none()
                && sample.probes.is_err()
                && self.is_overdue(&pod, written, started.elapsed())
            {
                return Ok(Some(Outcome::Failed(ProbeError::NotStarted)));
            }
            if let Some(outcome) = progress.record(sample, started.elapsed()) {
                return Ok(Some(outcome));
            }
        }
    }

    /// The kubelet may start the monitor well after the pod. If that has exited meanwhile, this is its age.
    fn age_if_exited(&self, paths: &PodPaths) -> Result<Option<Duration>> {
        let written = pod_logs::modified(&paths.live_manifest());
        let (Some(pod), Some(written), None) =
            (self.watched_pod(paths)?, written, self.soak_seconds)
        else {
            return Ok(None);
        };
        let logs = PodLogs::find(&pod.full_name(), &self.node_name, written)
            .filter(|logs| logs.restarts() > 0);
        Ok(logs
            .and_then(|logs| logs.age())
            .filter(|age| *age < TIME_TO_START))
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
            Outcome::Passed => {
                tracing::info!(
                    revision = self.revision,
                    "{} passed its probes",
                    paths.display_name()
                );
                // Our controller says later which pod is good, since a revision on probation can still fail.
                match (&self.install, paths.revision_dir_of(&pod)) {
                    (Some(install), _) => self.stages().1.write(paths, install),
                    (None, Some(dir)) => paths.set_last_good(&paths.manifest_copy(&dir)),
                    (None, None) => Ok(()),
                }
            }
            Outcome::Failed(error) => {
                let cause = format!(
                    "the startup monitor gave up on revision {}: {error}",
                    self.revision
                );
                let message = output::explain(paths, &self.node_name, &cause, self.quote_output);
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

    /// Whether the kubelet should have started `pod` by now. It makes a pod's log directory first of all.
    fn is_overdue(&self, pod: &Manifest, written: SystemTime, elapsed: Duration) -> bool {
        let (Some(grace), None) = (self.old_grace_period_seconds, self.soak_seconds) else {
            return false;
        };
        elapsed >= Duration::from_secs(grace).saturating_add(TIME_TO_START)
            && self.sees_logs(pod, written)
    }

    /// The monitor's own logs show whether the kubelet keeps them where they are looked for.
    fn sees_logs(&self, pod: &Manifest, written: SystemTime) -> bool {
        PodLogs::find(&names::monitor(&pod.full_name()), &self.node_name, written).is_some()
    }

    async fn lacks_api_server(&self, pod: &Manifest) -> bool {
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
        is_client && !probing::is_api_server_up(address).await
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

    async fn sample(
        &self,
        paths: &PodPaths,
        pod: &Manifest,
        logs: Option<&PodLogs>,
        written: SystemTime,
    ) -> Sample {
        let probes = Probe::all_of(pod);
        let mut sockets = probing::listeners(&probes);
        let old_sockets = std::fs::read_to_string(paths.old_listeners()).unwrap_or_default();
        let result = if old_sockets.lines().any(|socket| sockets.contains(socket)) {
            sockets.clear();
            Err(ProbeError::OldPodListens)
        } else if probes.is_empty() {
            match logs.and_then(PodLogs::uid) {
                Some(uid) => containers::all_running(pod, uid).map(|running| sockets = running),
                // Nothing can be seen of the pod, so the controller has to judge it.
                None if !self.is_library_gos() && !self.sees_logs(pod, written) => Ok(()),
                None => Err(ProbeError::NotStarted),
            }
        } else {
            self.probe(&probes).await
        };
        Sample {
            lacks_api_server: result.is_err() && self.lacks_api_server(pod).await,
            has_new_neighbour: neighbours::has_new_neighbour(paths, pod),
            probes: result,
            sockets,
            restarts: logs.map_or(0, PodLogs::restarts),
        }
    }

    async fn probe(&self, probes: &[Probe]) -> Result<(), ProbeError> {
        for probe in probes {
            probing::run(probe, self.node_address).await?;
        }
        Ok(())
    }
}
