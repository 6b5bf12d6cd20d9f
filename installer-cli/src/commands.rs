//! The command line of `installer-cli`.

use std::io::Write;
use std::path::{Path, PathBuf};
use std::process::ExitCode;

use installer_api::client::logging::Logging;
use installer_api::client::signal::termination;
use installer_api::protocol::{InstallArgs, ReadArgs, Report, UninstallArgs};
use installer_api::resource::Reason;

use crate::node::disk::Context;
use crate::{
    Installer, cert_syncer, inspect, monitor, prune, read_manifests, restore, termination_message,
    uninstall,
};

/// Installs, inspects and restores revisions of a static pod on this node
#[derive(clap::Parser)]
#[command(name = crate::BINARY, version, args_override_self = true)]
pub struct Cli {
    #[command(subcommand)]
    command: Command,
    #[command(flatten)]
    logging: Logging,
    /// Where the kubelet reads the cause of a failure
    #[arg(
        long,
        global = true,
        hide = true,
        env = "TERMINATION_LOG",
        default_value = termination_message::DEFAULT_PATH
    )]
    termination_log: PathBuf,
}

#[derive(clap::Subcommand)]
enum Command {
    /// Install one revision, so that no crash leaves a pod half installed
    Installer(Box<InstallArgs>),
    /// Remove the directories of old revisions
    Prune(prune::Args),
    /// Keep a certificate directory equal to its ConfigMaps and Secrets
    CertSyncer(cert_syncer::Args),
    /// Probe a new pod, and go back to the last good one if it does not start
    StartupMonitor(monitor::Args),
    /// Show the live revision, those on disk, hand edits and conflicting files; needs no API server
    Inspect(inspect::Args),
    /// Put an earlier revision back; needs no API server
    Restore(restore::Args),
    /// Take a StaticPodSet off this node; a pod that it adopted goes on running
    Uninstall(UninstallArgs),
    /// Print some static pods' manifests; `kubectl staticpod adopt` runs this
    #[command(hide = true)]
    ReadManifests(ReadArgs),
    /// Do nothing until stopped; guard pods run this
    Idle,
    /// Copy this binary, so that it can run in another image to have that image pulled
    #[command(hide = true)]
    CopySelf { to: PathBuf },
}

impl Cli {
    /// Runs the command until it ends or is told to stop.
    pub async fn run(self) -> ExitCode {
        self.logging.start();
        let Err(report) = self.command.run_until_stopped(&self.termination_log).await else {
            return ExitCode::SUCCESS;
        };
        termination_message::write(&self.termination_log, &report).ok();
        match report.reason {
            Reason::InstallerFailed => eprintln!("error: {}", report.message),
            _ => eprintln!("error: {report}"),
        }
        ExitCode::FAILURE
    }
}

impl Command {
    /// No step that changes files awaits in the middle, so a signal cannot interrupt one.
    async fn run_until_stopped(self, termination_log: &Path) -> Result<(), Report> {
        let stopped =
            termination().map_err(|error| Report::from_error(Reason::InstallerFailed, error))?;
        let runs_for_ever = match &self {
            Self::CertSyncer(_) | Self::Idle => true,
            Self::StartupMonitor(args) => args.runs_until_stopped(),
            _ => false,
        };
        let output = tokio::select! {
            biased;
            () = stopped => {
                return if runs_for_ever { Ok(()) } else { Err(Report::installer_failed("stopped by a signal")) };
            }
            output = self.run(termination_log) => output?,
        };
        // A closed pipe is no failure.
        std::io::stdout().write_all(output.as_bytes()).ok();
        Ok(())
    }

    async fn run(self, termination_log: &Path) -> Result<String, Report> {
        match self {
            Self::Installer(args) => Installer::new(*args).report_to(termination_log).run().await,
            Self::Prune(args) => args.run().await,
            Self::CertSyncer(args) => args.run().await,
            Self::StartupMonitor(args) => args.run(termination_log).await,
            Self::Inspect(args) => args.run(),
            Self::Restore(args) => args.run().await,
            Self::Uninstall(args) => uninstall::run(&args, termination_log).await,
            Self::ReadManifests(args) => read_manifests::run(&args),
            Self::Idle => std::future::pending().await,
            Self::CopySelf { to } => {
                std::fs::copy("/proc/self/exe", &to).context("write", &to)?;
                Ok(String::new())
            }
        }
    }
}
