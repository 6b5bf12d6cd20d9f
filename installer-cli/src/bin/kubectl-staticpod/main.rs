//! `kubectl staticpod`: the habits of `kubectl rollout`, for static pods.

mod adopt;
mod control;
mod history;
mod output;
mod per_node;
mod status;
mod subject;

use std::path::PathBuf;
use std::process::ExitCode;

use clap::{CommandFactory, Parser};
use installer_api::client::Api;
use kube::config::{KubeConfigOptions, Kubeconfig};

use self::output::Format;

const PROGRAM: &str = "kubectl-staticpod";
const EXAMPLES: &str = "\
Examples:
  kubectl staticpod adopt kube-scheduler.yaml | kubectl apply -f -
  kubectl staticpod status web --watch
  kubectl staticpod diff web
  kubectl staticpod undo web --to-revision 3
  kubectl staticpod history kubeapiserver/cluster";

type Result<T> = std::result::Result<T, Box<dyn std::error::Error>>;

/// Watch and steer the rollout of static pods
#[derive(Parser)]
#[command(name = PROGRAM, bin_name = "kubectl staticpod", version, after_help = EXAMPLES, max_term_width = 100)]
struct Cli {
    #[command(subcommand)]
    command: Command,
    #[command(flatten)]
    target: Target,
}

#[derive(clap::Args)]
#[command(next_help_heading = "Cluster")]
struct Target {
    /// The namespace [default: the context's]
    #[arg(short, long, global = true, value_parser = installer_api::names::object_name)]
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
    /// List the revisions, what changed in each, and where each runs
    #[command(after_help = "Example:\n  kubectl staticpod history web -o json")]
    History(history::ListArgs),
    /// Compare two revisions' pods and files; for Secrets, only which keys changed
    #[command(after_help = "Examples:\n  kubectl staticpod diff web\n  kubectl staticpod diff web 3 5")]
    Diff(history::DiffArgs),
    #[command(flatten)]
    Control(control::Command),
    /// Print a StaticPodSet that takes over an existing manifest
    #[command(after_help = "Example:\n  kubectl staticpod adopt node-0/etcd.yaml node-1/etcd.yaml node-2/etcd.yaml")]
    Adopt(adopt::Args),
    /// Print a completion script for kubectl-staticpod
    #[command(after_help = "Example:\n  source <(kubectl staticpod completion bash)")]
    Completion { shell: clap_complete::Shell },
}

impl Target {
    async fn connect(&self) -> Result<Api> {
        let options = KubeConfigOptions { context: self.context.clone(), ..KubeConfigOptions::default() };
        let config = match (&self.kubeconfig, &self.context) {
            (Some(path), _) => kube::Config::from_custom_kubeconfig(Kubeconfig::read_from(path)?, &options).await?,
            (None, Some(_)) => kube::Config::from_kubeconfig(&options).await?,
            (None, None) => installer_api::client::config(None).await?,
        };
        Ok(Api::new(config, PROGRAM)?)
    }

    fn namespace(&self, api: &Api) -> String {
        self.namespace.clone().unwrap_or_else(|| api.client().default_namespace().into())
    }
}

#[tokio::main(flavor = "current_thread")]
async fn main() -> ExitCode {
    let Cli { command, target } = Cli::parse();
    let outcome = match command {
        Command::Status(args) => args.run(&target).await,
        Command::History(args) => args.run(&target).await,
        Command::Diff(args) => args.run(&target).await,
        Command::Control(command) => command.run(&target).await,
        Command::Adopt(args) => args.run(&target).await,
        Command::Completion { shell } => {
            let mut script = Vec::new();
            clap_complete::generate(shell, &mut Cli::command(), PROGRAM, &mut script);
            output::print(&String::from_utf8_lossy(&script))
        }
    };
    match outcome {
        Err(error)
            if error
                .downcast_ref::<std::io::Error>()
                .is_none_or(|error| error.kind() != std::io::ErrorKind::BrokenPipe) =>
        {
            eprintln!("error: {}", output::tame(&error.to_string()));
            ExitCode::FAILURE
        }
        _ => ExitCode::SUCCESS,
    }
}
