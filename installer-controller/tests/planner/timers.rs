//! Deadlines, and what a gap in a watch does to them.

use std::time::Duration;

use installer_controller::plan::{Pod, PodPhase, WatchGap};

use crate::cluster::{Cluster, mirror};

#[test]
fn the_old_pods_grace_period_counts_and_not_the_new_ones() {
    for (old_grace_period, fails_after) in [(600, 900), (1, 301)] {
        let mut cluster = Cluster::new(&["a"], 1, 2);
        cluster.mirror("a").grace_period = Some(Duration::from_secs(old_grace_period));
        cluster.step();
        cluster.end_installers(PodPhase::Succeeded, "");
        cluster.step();
        // The old mirror pod has gone by the time of the deadline.
        *cluster.mirror("a") = Pod {
            ready_since: None,
            ..mirror("a", 2)
        };
        cluster.after(fails_after - 1);
        assert_eq!(cluster.degraded(), None);
        cluster.after(1);
        assert_eq!(cluster.degraded(), Some("OperandFailed"));
    }
}

#[test]
fn an_installer_has_its_deadline_only_while_its_node_is_reachable() {
    let mut cluster = Cluster::new(&["a"], 1, 2);
    cluster.step();
    cluster.step();
    cluster.node("a").ready = false;
    cluster.after(1000);
    cluster.node("a").ready = true;
    cluster.step();
    assert_eq!(cluster.after(299).status.node_statuses[0].failed(), None);
    cluster.after(1);
    assert_eq!(cluster.degraded(), Some("InstallerTimedOut"));
}

#[test]
fn a_gap_restarts_only_the_timers_that_depend_on_its_watch() {
    let is_done_after = |gap| {
        let mut cluster = Cluster::new(&["a"], 1, 2);
        cluster.desired.policy.min_ready = Some(Duration::from_secs(30));
        cluster.step();
        cluster.end_installers(PodPhase::Succeeded, "");
        *cluster.mirror("a") = mirror("a", 2);
        cluster.step();
        cluster.timers.restart_after(gap);
        cluster.after(30).health.settled
    };
    assert_eq!(
        [WatchGap::Nodes, WatchGap::Pods].map(is_done_after),
        [true, false]
    );
}
