//! `startup-monitor`: judges a new pod on the node itself, for pods that the API server depends on.

mod pod;
mod probing;

use std::net::{IpAddr, Ipv4Addr};
use std::path::PathBuf;
use std::time::Duration;

use installer_api::Revision;
use installer_api::args::any_path;
use installer_api::manifest::{Manifest, items};
use installer_api::names::{self, annotation};
use installer_api::probe::Probe;
use installer_api::report::{Reason, Report};
use installer_api::set::OnFailure;
use installer_api::text::positive_duration;
use tokio::time::{Instant, MissedTickBehavior};

pub use self::pod::manifest;
use crate::disk::{self, Result};
use crate::restore::{self, Cause};
use crate::site::{Site, read_manifest};

/// How long every probe must pass without a break.
const STEADY: Duration = Duration::from_secs(10);

#[derive(clap::Args)]
#[command(args_override_self = true)]
pub struct Args {
    /// The revision to judge
    #[arg(long, value_name = "N")]
    revision: Revision,
    /// The static pod
    #[arg(long, value_parser = names::object_name, value_name = "NAME")]
    target_name: String,
    /// This node
    #[arg(long, value_parser = names::object_name)]
    node_name: String,
    /// Where revisions are kept
    #[arg(long, value_name = "DIR")]
    resource_dir: PathBuf,
    /// The kubelet's manifest folder
    #[arg(long, value_name = "DIR")]
    manifests_dir: PathBuf,
    /// How long the pod has to start passing its probes
    #[arg(long, default_value = "33s", value_parser = positive_duration, value_name = "DURATION")]
    fallback_timeout_duration: Duration,
    /// One more file to flock while changing manifests
    #[arg(long, value_parser = any_path, value_name = "FILE")]
    installer_lock_file: Option<PathBuf>,
    /// Whether to go back when the pod fails
    #[arg(long, value_enum, default_value_t = OnFailure::Auto)]
    on_failure: OnFailure,
    /// The address for a probe that names no host
    #[arg(long, env = "HOST_IP", default_value_t = Ipv4Addr::LOCALHOST.into(), value_name = "IP")]
    node_address: IpAddr,
    /// The live manifest's file name [default: the pod's name, with "-pod.yaml"]
    #[arg(long, value_parser = names::manifest_name, value_name = "FILE")]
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
    /// The stamp of the install to judge. With it, the monitor is an init container that reports and exits.
    #[arg(long, hide = true)]
    install: Option<String>,
    #[arg(long, hide = true)]
    owner: Option<String>,
}

/// Notes which sockets listen on `pod`'s ports before its manifest is written: no probe counts while one of them does.
pub fn note_old_listeners(site: &Site, pod: &Manifest) -> Result<()> {
    let sockets: String = probing::listeners(&Probe::all_of(pod)).into_iter().map(|socket| socket + "\n").collect();
    site.stage(&site.old_listeners(), sockets.as_bytes())?.publish()
}

enum Outcome {
    Passed,
    Failed(String),
    /// The live manifest is not the one to judge.
    NotLive,
}

impl Args {
    /// library-go's monitor is a plain container, which the kubelet would restart if it exited.
    pub fn waits_to_be_stopped(&self) -> bool {
        self.install.is_none()
    }

    /// A pod that is left as it is fails no monitor: that verdict goes in the termination message.
    pub async fn run(self, verdict: impl Fn(&Report)) -> Result<String> {
        let site =
            Site::of_pod(&self.resource_dir, &self.manifests_dir, &self.target_name, self.manifest_name.as_deref())?;
        let site = Site { owner: self.owner.clone(), ..site };
        match self.judge(&site).await {
            Err(report) if report.reason == Reason::Halted => {
                tracing::warn!("{report}");
                verdict(&report);
            }
            outcome => outcome?,
        }
        if self.waits_to_be_stopped() {
            std::future::pending::<()>().await;
        }
        Ok(String::new())
    }

    async fn judge(&self, site: &Site) -> Result<()> {
        let outcome = self.watch(site).await?;
        let _locks = site.lock_with(self.installer_lock_file.as_deref()).await?;
        let judged = match (outcome, self.subject(site)?) {
            (Outcome::Passed, Some(pod)) => {
                tracing::info!(revision = self.revision, "{} passed its probes", site.title());
                site.folder_of(&pod).map_or(Ok(()), |folder| site.mark_last_good(&site.copy_in(&folder.name)))
            }
            (Outcome::Failed(cause), Some(pod)) => {
                let words =
                    probing::last_words(&pod, &self.node_name).map(|words| format!("; its last words: {words}"));
                let message = format!("revision {} did not start: {cause}{}", self.revision, words.unwrap_or_default());
                let cause = Cause { revision: self.revision, reason: "ProbeFailed", message: &message };
                restore::fall_back(
                    site,
                    self.on_failure,
                    pod.annotation(annotation::INSTALL).unwrap_or("monitor"),
                    &cause,
                )
            }
            _ if self.install.is_some() => return Ok(()),
            _ => {
                let message =
                    format!("{} is not at revision {}, so it was not judged", site.live().display(), self.revision);
                return Err(Report::new(Reason::InstallerFailed, message));
            }
        };
        // library-go's monitor ends by removing its own manifest.
        if self.install.is_none() && judged.as_ref().err().is_none_or(|report| report.reason == Reason::Halted) {
            disk::remove(&site.manifest_dir.join(site.monitor_name()))?;
            disk::sync(&site.manifest_dir)?;
        }
        judged
    }

    /// After a reboot the time starts again, since the pod does too.
    async fn watch(&self, site: &Site) -> Result<Outcome> {
        let mut deadline = Instant::now() + self.fallback_timeout_duration;
        let mut ticks = tokio::time::interval(Duration::from_millis(500));
        ticks.set_missed_tick_behavior(MissedTickBehavior::Delay);
        let mut steady = None;
        // An install writes this monitor's manifest first, and holds the lock until its own is there.
        drop(site.lock_with(self.installer_lock_file.as_deref()).await?);
        loop {
            ticks.tick().await;
            let Some(pod) = self.subject(site)? else {
                if self.install.is_some() || Instant::now() >= deadline {
                    return Ok(Outcome::NotLive);
                }
                continue;
            };
            if self.install.is_some()
                && site.last_good()?.as_deref().map_or(Ok(None), read_manifest)?.as_ref() == Some(&pod)
            {
                return Ok(Outcome::Passed);
            }
            match self.probe(site, &pod).await {
                // A process that was restarted between two probes has broken the run.
                Ok(sockets) => match &steady {
                    Some((since, earlier)) if *earlier == sockets => {
                        if Instant::now() >= *since + STEADY {
                            return Ok(Outcome::Passed);
                        }
                    }
                    Some(_) if Instant::now() >= deadline => {
                        return Ok(Outcome::Failed("the pod keeps restarting".into()));
                    }
                    _ => steady = Some((Instant::now(), sockets)),
                },
                Err(_) if self.is_waiting_for_api(&pod).await => {
                    (steady, deadline) = (None, Instant::now() + self.fallback_timeout_duration)
                }
                Err(cause) if Instant::now() >= deadline => return Ok(Outcome::Failed(cause)),
                Err(_) => steady = None,
            }
        }
    }

    /// kube-scheduler, for one, runs but is not ready until it has heard from the API server.
    async fn is_waiting_for_api(&self, pod: &Manifest) -> bool {
        let mut words = pod
            .containers()
            .flat_map(|(_, container)| items(&container["command"]).iter().chain(items(&container["args"])));
        let is_client = words.any(|word| word.as_str().is_some_and(|word| word.starts_with("--kubeconfig")));
        match &self.api_server {
            Some(address) if is_client && !probing::listeners(&Probe::all_of(pod)).is_empty() => {
                !probing::is_api_up(address).await
            }
            _ => false,
        }
    }

    /// The live pod, if it is the one to judge.
    fn subject(&self, site: &Site) -> Result<Option<Manifest>> {
        Ok(read_manifest(&site.live())?.filter(|pod| {
            let is_this_install =
                self.install.as_deref().is_none_or(|stamp| pod.annotation(annotation::INSTALL) == Some(stamp));
            is_this_install
                && pod.revision() == Some(self.revision)
                && pod.annotation(annotation::FALLBACK_FOR).is_none()
        }))
    }

    /// Makes every probe, and gives the sockets that answered.
    async fn probe(
        &self,
        site: &Site,
        pod: &Manifest,
    ) -> std::result::Result<std::collections::BTreeSet<String>, String> {
        let probes = Probe::all_of(pod);
        if probes.is_empty() {
            return Err("it has no httpGet or tcpSocket probe on the host network".into());
        }
        let sockets = probing::listeners(&probes);
        let old = std::fs::read_to_string(site.old_listeners()).unwrap_or_default();
        if old.lines().any(|socket| sockets.contains(socket)) {
            return Err("the old pod still holds its port".into());
        }
        for probe in &probes {
            probing::run(probe, self.node_address).await?;
        }
        Ok(sockets)
    }
}
