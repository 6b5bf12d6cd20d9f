//! The kubectl plugin.

use clap::Parser;

#[tokio::main(flavor = "current_thread")]
async fn main() -> std::process::ExitCode {
    installer_cli::plugin::Cli::parse().run().await
}
