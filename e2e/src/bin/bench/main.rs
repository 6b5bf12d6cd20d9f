//! `make bench`. `docs/performance.md` has the method and the current figures.

mod figures;
mod floor;
mod node;
mod rollout;
mod scale;

use std::path::PathBuf;

use clap::Parser;
use e2e::cluster::Cluster;

#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
enum Part {
    /// The node's program alone
    Node,
    /// Rollouts over three nodes
    Rollout,
    /// Many simulated nodes, sets, objects and revisions; it needs a run of its own
    Scale,
}

#[derive(Parser)]
struct Args {
    #[arg(value_enum, default_values = ["node", "rollout"])]
    parts: Vec<Part>,
    /// A program built on library-go, to be measured in the same run
    #[arg(long, value_name = "FILE")]
    library_go: Option<PathBuf>,
    /// Rollouts of ours to time; library-go gets at most three
    #[arg(long, default_value_t = 7)]
    rounds: i32,
    /// The most nodes in the scale part
    #[arg(long, default_value_t = 1000)]
    nodes: usize,
}

fn main() {
    let Args { parts, library_go, rounds, nodes } = Args::parse();
    let is_scale = parts.contains(&Part::Scale);
    assert!(!is_scale || !e2e::sandbox::has_real_nodes(), "the scale part needs E2E_NODES=simulated");
    let cluster = Cluster::start(if is_scale { nodes } else { 3 });
    let (cores, build) =
        (std::thread::available_parallelism().unwrap(), if cfg!(debug_assertions) { "debug" } else { "release" });
    println!("{}; {cores} cores; {build} build. Medians, with the least and the most.", cluster.describe());
    for part in parts {
        match part {
            Part::Node => node::run(cluster, library_go.as_deref()),
            Part::Rollout => rollout::run(cluster, library_go.as_deref(), rounds),
            Part::Scale => scale::run(cluster),
        }
    }
}
