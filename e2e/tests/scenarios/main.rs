//! Scenarios on a real cluster, each in a namespace of its own. S-numbers are in `docs/guarantees.md`.

mod adoption;
mod availability;
mod broken_api;
mod cert_syncer;
mod conformance;
mod crashes;
mod deploy;
mod drop_in;
mod files;
mod format_1;
mod lease;
mod leaving;
mod node_root;
mod openshift;
mod operands;
mod plugin;
mod releases;
mod revisions;
mod rollout;
mod status;
mod takeover;
mod variables;

use std::sync::Mutex;

use e2e::cluster::Cluster;
use e2e::process::Run;
use e2e::sandbox;
use e2e::scene::Scene;
use libtest_mimic::{Arguments, Failed, Trial};

/// How many scenarios share the cluster at once. Most of their time is spent waiting for a kubelet.
const SHARED_LANES: usize = 5;
/// How many more run beside them, each on a cluster of its own.
const LONE_LANES: usize = 2;

/// What a scenario needs.
#[derive(Clone, Copy, PartialEq)]
pub enum Needs {
    /// Any nodes.
    Any,
    Kubelets,
    Strace,
    /// Real kubelets in a cluster of its own: it stops nodes or the API server.
    Alone,
}

pub struct Scenario {
    name: String,
    needs: Needs,
    run: fn(&Scene),
}

/// Lists a module's scenarios, each with what it needs.
#[macro_export]
macro_rules! scenarios {
    ($($needs:ident $name:ident,)*) => {
        pub fn all() -> Vec<$crate::Scenario> {
            let module = module_path!().rsplit("::").next().unwrap();
            vec![$($crate::Scenario { name: format!("{module}::{}", stringify!($name)), needs: $crate::Needs::$needs, run: $name }),*]
        }
    };
}

impl Scenario {
    fn lack(&self) -> Option<&'static str> {
        match self.needs {
            Needs::Kubelets | Needs::Alone if !sandbox::has_real_nodes() => {
                Some("needs real kubelets")
            }
            Needs::Strace if e2e::tools::find("strace").is_none() => Some("needs strace"),
            _ => None,
        }
    }

    fn run_on(&self, cluster: &'static Cluster, index: usize) -> Result<(), Failed> {
        let began = std::time::Instant::now();
        let outcome = if self.needs == Needs::Alone {
            let ran = sandbox::nested().env("E2E_ALONE", &self.name).run();
            if ran.status.success() {
                Ok(())
            } else {
                Err(ran.stderr.into())
            }
        } else {
            let run = || (self.run)(&Scene::new(cluster, &format!("t{index:02}")));
            std::panic::catch_unwind(std::panic::AssertUnwindSafe(run))
                .map_err(|_| "it panicked; see above".into())
        };
        eprintln!("{:>4} s  {}", began.elapsed().as_secs(), self.name);
        outcome
    }
}

fn main() {
    // The longest come first.
    let modules = [
        releases::all,
        operands::all,
        adoption::all,
        leaving::all,
        variables::all,
        lease::all,
        availability::all,
        broken_api::all,
        format_1::all,
        rollout::all,
        revisions::all,
        openshift::all,
        takeover::all,
        plugin::all,
        status::all,
        crashes::all,
        files::all,
        deploy::all,
        drop_in::all,
        conformance::all,
        cert_syncer::all,
    ];
    let mut scenarios: Vec<Scenario> = modules.into_iter().flat_map(|all| all()).collect();
    if let Ok(name) = std::env::var("E2E_ALONE") {
        let scenario = scenarios
            .iter()
            .find(|scenario| scenario.name == name)
            .unwrap();
        return (scenario.run)(&Scene::new(Cluster::start(3), "alone"));
    }
    let arguments = Arguments::from_args();
    let trial = |scenario: &Scenario, outcome: Result<(), Failed>| {
        Trial::test(&scenario.name, || outcome)
            .with_ignored_flag(scenario.lack().is_some())
            .with_kind(scenario.lack().unwrap_or_default())
    };
    let total = scenarios.len();
    scenarios
        .retain(|scenario| !arguments.is_filtered_out(&Trial::test(&scenario.name, || Ok(()))));
    let outcomes: Vec<Mutex<Result<(), Failed>>> = scenarios
        .iter()
        .map(|_| Mutex::new(Err("it did not run".into())))
        .collect();
    if !arguments.list && !scenarios.is_empty() {
        let cluster = Cluster::start(3);
        println!(
            "Running {} of {total} scenarios on {}.",
            scenarios.len(),
            cluster.describe()
        );
        let queue = |is_alone: bool| {
            let runnable = scenarios.iter().enumerate().filter(move |(_, scenario)| {
                scenario.lack().is_none() && (scenario.needs == Needs::Alone) == is_alone
            });
            Mutex::new(runnable)
        };
        let (shared, alone) = (queue(false), queue(true));
        std::thread::scope(|scope| {
            for queue in [[&shared; SHARED_LANES].as_slice(), &[&alone; LONE_LANES]].concat() {
                let (next, outcomes) = (move || queue.lock().unwrap().next(), &outcomes);
                scope.spawn(move || {
                    std::iter::from_fn(next).for_each(|(index, scenario)| {
                        let outcome = scenario.run_on(cluster, index);
                        *outcomes[index].lock().unwrap() = outcome;
                    })
                });
            }
        });
    }
    let trials = scenarios
        .iter()
        .zip(outcomes)
        .map(|(scenario, outcome)| trial(scenario, outcome.into_inner().unwrap()));
    libtest_mimic::run(&arguments, trials.collect()).exit();
}
