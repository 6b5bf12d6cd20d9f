//! `make bench`. `docs/performance.md` has the method and the current figures.

mod figures;
mod floor;
mod node;
mod phases;
mod rollout;
mod scale;
mod subject;
mod unwoken;
mod upkeep;

use std::path::PathBuf;

use clap::Parser;
use e2e::cluster::Cluster;

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, clap::ValueEnum)]
enum Part {
    /// The node's program alone
    Node,
    /// Rollouts over three nodes
    Rollout,
    /// 500 revisions on a simulated node
    History,
    /// Many simulated nodes, sets and objects
    Scale,
    /// The kubelet's wait with no API server; it needs real kubelets
    Unwoken,
}

#[derive(Parser)]
struct Args {
    #[arg(value_enum, default_values = ["node", "rollout"])]
    parts: Vec<Part>,
    /// A program built on library-go, to be measured in the same run
    #[arg(long, value_name = "FILE")]
    library_go: Option<PathBuf>,
    /// Rollouts of ours to time; library-go gets at most three
    #[arg(long, default_value_t = 11, value_parser = clap::value_parser!(i32).range(1..))]
    rounds: i32,
    /// The most nodes in the scale part
    #[arg(long, default_value_t = 1000, value_parser = clap::value_parser!(u16).range(3..))]
    nodes: u16,
}

fn main() {
    let Args { mut parts, library_go, rounds, nodes } = Args::parse();
    let (is_real, library_go) = (e2e::sandbox::has_real_nodes(), library_go.map(|path| &*path.leak()));
    let is_scale = parts.contains(&Part::Scale);
    assert!(!is_real || !is_scale && !parts.contains(&Part::History), "scale and history need E2E_NODES=simulated");
    assert!(is_real || !parts.contains(&Part::Unwoken), "unwoken needs real kubelets, and so root");
    assert!(is_real || library_go.is_none() || !parts.contains(&Part::Rollout), "rollouts of library-go need root");
    assert!(!is_scale || !parts.contains(&Part::Rollout), "rollout needs three nodes, so run scale apart");
    assert!(
        library_go.is_none_or(|program| program.is_absolute() && program.is_file()),
        "give the full path of --library-go"
    );
    let cluster = Cluster::start(if is_scale { nodes.into() } else { 3 });
    let cores = std::thread::available_parallelism().unwrap();
    let build = if cfg!(debug_assertions) { "debug" } else { "release" };
    println!("{}; {cores} cores; {build} build. Medians, with the least and the most.", cluster.describe());
    parts.sort();
    for part in parts {
        match part {
            Part::Node => node::run(cluster, library_go),
            Part::Rollout => rollout::run(cluster, library_go, rounds),
            Part::History => upkeep::history(cluster),
            Part::Scale => scale::run(cluster, library_go, rounds),
            Part::Unwoken => unwoken::run(cluster),
        }
    }
}
