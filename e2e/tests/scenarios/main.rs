//! Scenarios on one shared cluster, each in a namespace of its own. S-numbers are in `docs/guarantees.md`.

mod availability;
mod crashes;
mod deploy;
mod drop_in;
mod files;
mod lease;
mod openshift;
mod rollout;
mod site;
mod status;

use std::sync::{PoisonError, RwLock};

use e2e::cluster::Cluster;
use e2e::scene::Scene;
use libtest_mimic::{Arguments, Trial};

/// What a scenario needs.
#[derive(Clone, Copy, PartialEq)]
pub enum Needs {
    /// Any nodes.
    Any,
    Kubelets,
    Strace,
    /// Real kubelets, and no other scenario running: it stops nodes or the API server.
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

fn main() {
    static TURN: RwLock<()> = RwLock::new(());
    let mut arguments = Arguments::from_args();
    // Most of a scenario's time is spent waiting for a kubelet.
    arguments.test_threads.get_or_insert(6);
    let mut scenarios: Vec<Scenario> = [
        lease::all(),
        availability::all(),
        openshift::all(),
        status::all(),
        rollout::all(),
        crashes::all(),
        drop_in::all(),
        files::all(),
        deploy::all(),
    ]
    .into_iter()
    .flatten()
    .collect();
    scenarios.sort_by_key(|scenario| scenario.needs == Needs::Alone);

    let is_chosen = |scenario: &Scenario| !arguments.is_filtered_out(&Trial::test(&scenario.name, || Ok(())));
    let cluster = (!arguments.list && scenarios.iter().any(is_chosen)).then(|| Cluster::start(3));
    cluster.inspect(|cluster| println!("Scenarios run on {}.", cluster.describe()));
    let trial = |(index, Scenario { name, needs, run }): (usize, Scenario)| {
        let lack = match needs {
            Needs::Kubelets | Needs::Alone if !e2e::sandbox::has_real_nodes() => Some("needs real kubelets"),
            Needs::Strace if e2e::tools::find("strace").is_none() => Some("needs strace"),
            _ => None,
        };
        let title = name.clone();
        let run = move || {
            let _shared = (needs != Needs::Alone).then(|| TURN.read().unwrap_or_else(PoisonError::into_inner));
            let _alone = (needs == Needs::Alone).then(|| TURN.write().unwrap_or_else(PoisonError::into_inner));
            let began = std::time::Instant::now();
            run(&Scene::new(cluster.unwrap(), &format!("t{index:02}")));
            if std::env::var_os("E2E_TIMES").is_some() {
                eprintln!("{:>4} s {title}", began.elapsed().as_secs());
            }
            Ok(())
        };
        Trial::test(name, run).with_ignored_flag(lack.is_some()).with_kind(lack.unwrap_or_default())
    };
    libtest_mimic::run(&arguments, scenarios.into_iter().enumerate().map(trial).collect()).exit();
}
