//! A calm start, a storm of faults, and then calm until the rollout has ended. `docs/guarantees.md` has the rules.

use crate::controller::Controller;
use crate::world::{Safeguard, Second, World};

const CALM_START: Second = 8;
const STORM: Second = 100;
/// Room for several fallbacks' delays.
const TO_CONVERGE: Second = 24 * 3600;

fn run(seed: u64, off: Option<Safeguard>, traced: bool) -> World {
    let (mut world, mut controllers) = (World::new(seed, off, traced), vec![Controller::default()]);
    while world.violation.is_none() {
        world.is_stormy = (CALM_START..CALM_START + STORM).contains(&world.now);
        if world.is_stormy {
            world.strike(&mut controllers);
        } else if world.now == CALM_START + STORM {
            controllers.truncate(1);
            if !world.set.now().content.works {
                world.publish(true);
            }
        }
        controllers.iter_mut().for_each(|controller| controller.run(&mut world));
        world.machines.keys().cloned().collect::<Vec<_>>().iter().for_each(|name| world.run_node(name));

        let is_quiet =
            world.machines.values().all(|machine| machine.is_quiet(world.now)) && controllers[0].is_current(&world);
        match controllers[0].wake_at {
            _ if !is_quiet || world.now <= CALM_START + STORM => world.now += 1,
            Some(wake_at) => world.now = wake_at.max(world.now + 1),
            None => {
                check_rest(&mut world);
                break;
            }
        }
        world.check(world.now < TO_CONVERGE && world.writes < 2000, || "convergence: it never came to rest".into());
    }
    world
}

/// Every node runs the spec, the status says so, and a new controller finds nothing to write.
fn check_rest(world: &mut World) {
    let set = world.set.now().clone();
    let is_done = world.machines.values().all(|machine| {
        machine.is_healthy(world.now) && machine.manifest.as_ref().is_some_and(|pod| pod.content == set.content)
    });
    let says_so = set.status.version == Some(set.content.serial.to_string())
        && !set.status.holds("Progressing")
        && !set.status.holds("Degraded");
    world.check(is_done && says_so, || format!("convergence: it came to rest at {:?}", set.status.node_statuses));
    let writes = world.writes;
    Controller::default().run(world);
    world.check(world.writes == writes, || "convergence: it wrote at rest".into());
}

#[test]
fn seeds_that_once_found_a_fault_pass() {
    for seed in [35, 5390, 20_987, 146_951, 563_784] {
        assert_eq!(run(seed, None, false).violation, None, "seed {seed}");
    }
}

/// `SEEDS=0..1000000` runs another range.
#[test]
fn the_guarantees_hold_through_any_storm() {
    let range = std::env::var("SEEDS").unwrap_or("0..1500".into());
    let (first, end) = range.split_once("..").unwrap();
    let failure = |seed: u64| run(seed, None, false).violation.map(|violation| (seed, violation));
    let failures = (first.parse::<u64>().unwrap()..end.parse().unwrap()).filter_map(failure).take(20);
    let failures: Vec<_> = failures.inspect(|(seed, violation)| eprintln!("seed {seed}: {violation}")).collect();
    if let Some((seed, _)) = failures.first() {
        panic!("the trace of seed {seed}:\n{}", run(*seed, None, true).trace.unwrap().join("\n"));
    }
}

#[test]
fn the_checks_bite_when_a_safeguard_is_switched_off() {
    for (safeguard, rule) in [
        (Safeguard::ResourceVersion, "budget"),
        (Safeguard::StillWanted, "went back"),
        (Safeguard::Lock, "went back"),
        (Safeguard::Stamp, "budget"),
        (Safeguard::Reachability, "budget"),
        (Safeguard::Withdrawal, "budget"),
        (Safeguard::FailureTime, "early retry"),
        (Safeguard::RevisionsInUse, "pruning"),
        (Safeguard::VersionLast, "version"),
    ] {
        let breaks = |seed: &u64| {
            run(*seed, Some(safeguard), false).violation.is_some_and(|violation| violation.starts_with(rule))
        };
        let seed =
            (0..5000).find(breaks).unwrap_or_else(|| panic!("without {safeguard:?}, no seed breaks the rule {rule:?}"));
        assert_eq!(run(seed, None, false).violation, None, "seed {seed} fails with {safeguard:?} on too");
    }
}
