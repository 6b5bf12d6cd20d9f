//! `kubectl staticpod`: the habits of `kubectl rollout`, for static pods.

mod adopt;
mod control;
mod diff;
mod history;
mod lease;
mod node_files;
mod output;
mod release;
mod resource;
mod revisions;
mod status;
#[cfg(test)]
mod test_resource;
mod undo;

use std::path::PathBuf;
use std::process::ExitCode;

use clap::{CommandFactory, Parser};
use installer_api::client::Api;
use kube::config::{KubeConfigOptions, Kubeconfig};

use self::output::Format;

const BINARY: &str = "kubectl-staticpod";
const EXAMPLES: &str = "\
Examples:
  kubectl staticpod adopt --control-plane | kubectl apply -f -
  kubectl staticpod status web --watch
  kubectl staticpod diff web
  kubectl staticpod undo web --to-revision 3
  kubectl staticpod history kubeapiserver/cluster";

type Result<T> = std::result::Result<T, Box<dyn std::error::Error>>;

/// Watch and steer the rollout of static pods
#[derive(Parser)]
#[command(name = BINARY, bin_name = "kubectl staticpod", version, after_help = EXAMPLES, max_term_width = 100)]
pub struct Cli {
    #[command(subcommand)]
    command: Command,
    #[command(flatten)]
    connection: Connection,
}

#[derive(clap::Args)]
#[command(next_help_heading = "Cluster")]
struct Connection {
    /// The namespace [default: the context's]
    #[arg(short, long, global = true, value_parser = installer_api::text::object_name)]
    namespace: Option<String>,
    /// The kubeconfig's context to use
    #[arg(long, global = true)]
    context: Option<String>,
    /// The kubeconfig [default: $KUBECONFIG, or ~/.kube/config]
    #[arg(long, global = true, value_name = "FILE")]
    kubeconfig: Option<PathBuf>,
}

#[derive(clap::Subcommand)]
enum Command {
    /// Show each node's revision, and what it waits for
    #[command(
        after_help = "Examples:\n  kubectl staticpod status -A\n  kubectl staticpod status web --watch --timeout 5m"
    )]
    Status(status::Args),
    /// List the revisions, with what changed in each, what became of it and where it runs
    #[command(after_help = "Example:\n  kubectl staticpod history web -o json")]
    History(history::Args),
    /// Compare two revisions' pods and files; for Secrets, only which keys changed
    #[command(
        after_help = "Examples:\n  kubectl staticpod diff web\n  kubectl staticpod diff web 3 5"
    )]
    Diff(diff::Args),
    #[command(flatten)]
    Control(control::Command),
    /// Print the StaticPodSets that take over running static pods, with no restart
    #[command(
        after_help = "Examples:\n  kubectl staticpod adopt kube-vip\n  kubectl staticpod adopt --control-plane\n  kubectl staticpod adopt --offline node-0=a.yaml node-1=b.yaml"
    )]
    Adopt(adopt::Args),
    /// Hand a set's pods back to their nodes, running, and delete the set
    #[command(
        after_help = "Examples:\n  kubectl staticpod release kube-vip\n  kubectl staticpod release kube-vip --restore"
    )]
    Release(release::Args),
    /// Print a completion script for kubectl-staticpod
    #[command(after_help = "Example:\n  source <(kubectl staticpod completion bash)")]
    Completion { shell: clap_complete::Shell },
}

impl Connection {
    async fn connect(&self) -> Result<Api> {
        let options = KubeConfigOptions {
            context: self.context.clone(),
            ..KubeConfigOptions::default()
        };
        let config = match (&self.kubeconfig, &self.context) {
            (Some(path), _) => {
                kube::Config::from_custom_kubeconfig(Kubeconfig::read_from(path)?, &options).await?
            }
            (None, Some(_)) => kube::Config::from_kubeconfig(&options).await?,
            (None, None) => installer_api::client::config(None).await?,
        };
        Ok(Api::new(config, BINARY)?)
    }

    fn namespace(&self, api: &Api) -> String {
        self.namespace
            .clone()
            .unwrap_or_else(|| api.client().default_namespace().into())
    }
}

impl Cli {
    /// Runs the command, and prints any error.
    pub async fn run(self) -> ExitCode {
        let Err(error) = self.command.run(&self.connection).await else {
            return ExitCode::SUCCESS;
        };
        // A reader such as `head` may close the pipe early, which is no failure.
        if error
            .downcast_ref::<std::io::Error>()
            .is_some_and(|error| error.kind() == std::io::ErrorKind::BrokenPipe)
        {
            return ExitCode::SUCCESS;
        }
        eprintln!("error: {}", output::escape_controls(&error.to_string()));
        if error.is::<status::Pinned>() {
            return ExitCode::from(status::Pinned::EXIT_CODE);
        }
        ExitCode::FAILURE
    }
}

impl Command {
    async fn run(self, connection: &Connection) -> Result<()> {
        match self {
            Self::Status(args) => args.run(connection).await,
            Self::History(args) => args.run(connection).await,
            Self::Diff(args) => args.run(connection).await,
            Self::Control(command) => command.run(connection).await,
            Self::Adopt(args) => args.run(connection).await,
            Self::Release(args) => args.run(connection).await,
            Self::Completion { shell } => {
                let mut script = Vec::new();
                clap_complete::generate(shell, &mut Cli::command(), BINARY, &mut script);
                output::print(&String::from_utf8_lossy(&script))
            }
        }
    }
}
