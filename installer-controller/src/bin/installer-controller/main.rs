//! The controller binary. It uses the library through its public API alone.

mod deploy;

use std::io::Write;
use std::process::ExitCode;

use clap::Parser;
use installer_api::manifest::to_yaml;
use installer_controller::{Logging, Options, openshift, set};
use serde_json::Value;

/// Rolls numbered revisions of static pods over nodes
#[derive(Parser)]
#[command(version)]
struct Cli {
    #[command(subcommand)]
    command: Command,
    #[command(flatten)]
    logging: Logging,
}

#[derive(clap::Subcommand)]
enum Command {
    /// Serve the StaticPodSets of each --namespace
    Run(Box<Options>),
    /// Drive one of OpenShift's operator resources, in place of library-go
    Openshift(Box<openshift::Args>),
    /// Print the StaticPodSet CustomResourceDefinition
    Crd,
    /// Print all that a cluster needs, for `kubectl apply -f -`
    Manifests(deploy::Args),
}

#[tokio::main(flavor = "current_thread")]
async fn main() -> ExitCode {
    let Cli { command, logging } = Cli::parse();
    logging.start();
    let outcome = match command {
        Command::Run(options) => set::controller(*options).run().await.map_err(Into::into),
        Command::Openshift(args) => args.run().await.map_err(Into::into),
        Command::Crd => print(&[installer_api::resource::crd()]),
        Command::Manifests(args) => print(&args.objects()),
    };
    if let Err(error) = outcome {
        tracing::error!("{error}");
        return ExitCode::FAILURE;
    }
    ExitCode::SUCCESS
}

fn print(objects: &[Value]) -> Result<(), Box<dyn std::error::Error>> {
    match std::io::stdout().write_all(
        objects
            .iter()
            .map(to_yaml)
            .collect::<Vec<_>>()
            .join("---\n")
            .as_bytes(),
    ) {
        Err(error) if error.kind() != std::io::ErrorKind::BrokenPipe => Err(error.into()),
        _ => Ok(()),
    }
}
