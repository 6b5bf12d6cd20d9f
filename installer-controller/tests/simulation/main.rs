//! The planner that ships, on a virtual clock, through histories of faults.
#![allow(clippy::unwrap_used, clippy::panic)]

mod api;
mod controller;
mod guarantees;
mod history;
mod node;
mod operator;
mod regressions;
mod release_guarantees;
mod world;

use installer_api::resource::NodeStatus;

use crate::controller::Controller;
use crate::guarantees::Guarantee;
use crate::history::{Fault, History, LAST_FAULT, Mode, Quality, Second};
use crate::world::{Safeguard, World};

/// Room for the delays of several fallbacks.
const TIME_TO_CONVERGE: Second = 24 * 3600;
/// Room to notice a crash loop on every node and roll it back, but not to retry it.
const TIME_TO_ROLL_BACK: Second = 400;
const MAX_REPORTED: usize = 3;
const MAX_WRITES: u64 = 2000;

/// Runs until nothing more would happen, or until a guarantee is broken.
fn run(history: &History, disabled: Option<Safeguard>, is_traced: bool) -> World {
    let mut world = World::new(history.setup, disabled, is_traced);
    let mut controllers = vec![Controller::default()];
    let mut faults = history.faults.iter().peekable();
    let calm_from = history
        .faults
        .last()
        .map_or(0, |(time, _)| *time)
        .max(LAST_FAULT)
        + 1;
    let mut fix_at = calm_from;
    while world.violation.is_none() {
        while let Some((_, fault)) = faults.next_if(|(time, _)| *time <= world.now) {
            world.apply(*fault, &mut controllers);
        }
        if world.now == calm_from {
            world.end_faults(&mut controllers);
            if world
                .wanted_release()
                .is_some_and(|release| matches!(release.quality, Quality::CrashesAfter(_)))
            {
                fix_at += TIME_TO_ROLL_BACK;
            }
        }
        if world.now == fix_at {
            world.check_rolled_back();
            world.publish_fix(&mut controllers);
        }
        let is_fenced = history.setup.mode == Mode::OpenShift && controllers.len() > 1;
        for controller in &mut controllers {
            if is_fenced {
                controller.fence();
            }
            controller.run(&mut world);
        }
        for name in Vec::from_iter(world.machines.keys().copied()) {
            world.run_node(name);
        }

        let is_quiet = world
            .machines
            .values()
            .all(|machine| machine.is_quiet(world.now))
            && controllers[0].is_current(&world);
        if !is_quiet || world.now <= calm_from.max(world.outage_until) || world.now == fix_at {
            world.now += 1;
        } else if world.now < fix_at {
            world.now = controllers[0]
                .wake_at
                .map_or(fix_at, |at| at.clamp(world.now + 1, fix_at));
        } else if let Some(wake_at) = controllers[0].wake_at {
            world.now = wake_at.max(world.now + 1);
        } else if needs_redeployment(&world) {
            world.apply(Fault::Publish(Quality::Good), &mut controllers);
        } else if needs_retry(&world) {
            world.apply(Fault::Retry, &mut controllers);
        } else {
            world.check_at_rest(controllers[0].clock_skew);
            break;
        }
        let is_within_limits = world.now < TIME_TO_CONVERGE && world.writes < MAX_WRITES;
        world.check(is_within_limits, Guarantee::Convergence, || {
            "it never came to rest".into()
        });
    }
    world
}

/// A revision that failed on several nodes, or on one that has gone, stays stopped until the admin retries it.
fn needs_retry(world: &World) -> bool {
    let status = world.api.status();
    let Some(latest) = status.latest() else {
        return false;
    };
    let failed_nodes = status
        .node_statuses
        .iter()
        .filter(|node| node.unresolved_failure(latest).is_some());
    let last_failure = failed_nodes.filter_map(|node| node.last_failed_time).max();
    status.is_condition_true("Degraded")
        && last_failure.max(status.revision_failure(latest).map(|failure| failure.since))
            != world.api.spec().retry_through
}

/// OpenShift's resources have no way to ask for that retry, so there it takes a new revision.
fn needs_redeployment(world: &World) -> bool {
    let status = world.api.status();
    let has_fallen_back =
        |node: &&NodeStatus| node.failed() == status.latest() && node.last_fallback_count > Some(0);
    world.setup.mode == Mode::OpenShift
        && status.is_condition_true("Degraded")
        && status.node_statuses.iter().filter(has_fallen_back).count() > 1
}

fn broken_guarantee(history: &History, disabled: Option<Safeguard>) -> Option<Guarantee> {
    run(history, disabled, false)
        .violation
        .map(|(guarantee, _)| guarantee)
}

/// Panics with the shortest history that still fails, and its trace.
#[track_caller]
fn assert_guarantees_hold(history: History) {
    let Some(guarantee) = broken_guarantee(&history, None) else {
        return;
    };
    let history = history.shrink(|shorter| broken_guarantee(shorter, None) == Some(guarantee));
    let world = run(&history, None, true);
    let trace = world.trace.unwrap();
    let trace = &trace[..trace.len().min(300)];
    panic!(
        "{}\n\n{:?}\n{history}",
        trace.join("\n"),
        world.violation.unwrap()
    );
}

/// `SEEDS=0..1000000` runs another range.
#[test]
fn the_guarantees_hold_through_random_histories() {
    let range = std::env::var("SEEDS").unwrap_or("0..1500".into());
    let (first, end) = range.split_once("..").unwrap();
    let mut failures = Vec::new();
    for seed in first.parse::<u64>().unwrap()..end.parse().unwrap() {
        if let Some(guarantee) = broken_guarantee(&History::random(seed), None) {
            let shortest = History::random(seed)
                .shrink(|shorter| broken_guarantee(shorter, None) == Some(guarantee));
            eprintln!("seed {seed} breaks {guarantee:?}: {shortest}");
            failures.push(seed);
        }
        if failures.len() == MAX_REPORTED {
            break;
        }
    }
    if let Some(seed) = failures.first() {
        assert_guarantees_hold(History::random(*seed));
    }
}

#[test]
fn each_check_fails_when_its_safeguard_is_switched_off() {
    for (safeguard, guarantee) in [
        (Safeguard::ResourceVersion, Guarantee::Budget),
        (Safeguard::StillWanted, Guarantee::NoGoingBack),
        (Safeguard::Lock, Guarantee::NoGoingBack),
        (Safeguard::InstallId, Guarantee::Budget),
        (Safeguard::Reachability, Guarantee::Budget),
        (Safeguard::Withdrawal, Guarantee::Budget),
        (Safeguard::FailureTime, Guarantee::NoEarlyRetry),
        (Safeguard::RevisionsInUse, Guarantee::NothingInUseIsPruned),
        (Safeguard::VersionLast, Guarantee::Version),
        (Safeguard::RevisionStatus, Guarantee::FailureDoesNotSpread),
        (Safeguard::MinReady, Guarantee::MinReady),
        (Safeguard::Pause, Guarantee::Pause),
        (Safeguard::ApprovalExpiry, Guarantee::Approval),
        (Safeguard::RemovalBudget, Guarantee::Budget),
        (Safeguard::Serial, Guarantee::OneTarget),
        (Safeguard::Soak, Guarantee::Canary),
        (Safeguard::Probation, Guarantee::CrashLoopIsUndone),
        (Safeguard::Excuses, Guarantee::NoFalseCrashLoop),
        (Safeguard::Comparison, Guarantee::NoNeedlessRestart),
        (Safeguard::Debounce, Guarantee::Debounce),
    ] {
        let breaks = |history: &History| {
            broken_guarantee(history, Some(safeguard)) == Some(guarantee)
                && broken_guarantee(history, None).is_none()
        };
        let mut histories = (0..20_000).map(History::random);
        assert!(
            histories.any(|history| breaks(&history)),
            "without {safeguard:?}, no seed breaks {guarantee:?}"
        );
    }
}
