//! `make bench`. `docs/performance.md` has the method and the current figures.

mod figures;
mod floor;
mod inputs;
mod node;
mod phases;
mod releases;
mod rollout;
mod scale;
mod subject;
mod unwoken;
mod upkeep;

use std::path::PathBuf;

use clap::{CommandFactory, Parser};
use e2e::cluster::Cluster;

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, clap::ValueEnum)]
enum Part {
    /// The node's binary alone
    Node,
    /// Rollouts over three nodes
    Rollout,
    /// The canary, the debounce and rollbacks; it needs real kubelets
    Releases,
    /// Large inputs and a busy one; it needs real kubelets
    Inputs,
    /// 500 revisions on a simulated node
    History,
    /// Many simulated nodes, sets and objects
    Scale,
    /// The kubelet's wait with no API server; it needs real kubelets
    Unwoken,
}

#[derive(Parser)]
#[command(name = "bench")]
struct Args {
    #[arg(value_enum, default_values = ["node", "rollout", "releases", "inputs"])]
    parts: Vec<Part>,
    /// A binary built on library-go, to be measured in the same run
    #[arg(long, value_name = "FILE")]
    library_go: Option<PathBuf>,
    /// Rollouts of ours to time; library-go gets at most three
    #[arg(long, default_value_t = 11, value_parser = clap::value_parser!(i32).range(2..))]
    rounds: i32,
    /// The most nodes in the scale part
    #[arg(long, default_value_t = 1000, value_parser = clap::value_parser!(u16).range(100..))]
    nodes: u16,
}

impl Args {
    /// Why these arguments cannot be measured on this kind of node.
    fn conflict(&self, is_real: bool) -> Option<&'static str> {
        let has = |part| self.parts.contains(&part);
        let is_usable = |binary: &PathBuf| {
            binary.is_absolute() && binary.is_file() && binary.ends_with("library-go")
        };
        let needs_kubelets = [Part::Releases, Part::Inputs, Part::Unwoken]
            .into_iter()
            .any(has)
            || (has(Part::Rollout) && self.library_go.is_some());
        if !self.library_go.as_ref().is_none_or(is_usable) {
            Some("--library-go must be the full path of a file that exists and is named library-go")
        } else if has(Part::Scale) && has(Part::Rollout) {
            Some("rollout needs three nodes, so run scale apart")
        } else if is_real && (has(Part::Scale) || has(Part::History)) {
            Some("scale and history need E2E_NODES=simulated")
        } else if !is_real && needs_kubelets {
            Some(
                "releases, inputs, unwoken and library-go's rollouts need real kubelets; run as root without E2E_NODES=simulated, or name other parts",
            )
        } else {
            None
        }
    }
}

fn main() {
    let args = Args::parse();
    if let Some(problem) = args.conflict(e2e::sandbox::has_real_nodes()) {
        Args::command()
            .error(clap::error::ErrorKind::ArgumentConflict, problem)
            .exit();
    }
    let Args {
        mut parts,
        library_go,
        rounds,
        nodes,
    } = args;
    let (is_scale, library_go) = (
        parts.contains(&Part::Scale),
        library_go.map(|path| &*path.leak()),
    );
    let cluster = Cluster::start(if is_scale { nodes.into() } else { 3 });
    let cores = std::thread::available_parallelism().unwrap();
    let build = if cfg!(debug_assertions) {
        "debug"
    } else {
        "release"
    };
    println!(
        "{}; {cores} cores; {build} build. Medians, with the least and the most.",
        cluster.describe()
    );
    parts.sort();
    for part in parts {
        match part {
            Part::Node => node::run(cluster, library_go),
            Part::Rollout => rollout::run(cluster, library_go, rounds),
            Part::Releases => releases::run(cluster, rounds),
            Part::Inputs => inputs::run(cluster),
            Part::History => upkeep::history(cluster),
            Part::Scale => scale::run(cluster, library_go, rounds),
            Part::Unwoken => unwoken::run(cluster),
        }
    }
}
