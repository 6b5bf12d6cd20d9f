//! The binary that runs on a node.

use clap::Parser;

#[tokio::main(flavor = "current_thread")]
async fn main() -> std::process::ExitCode {
    installer_cli::Cli::parse().run().await
}
