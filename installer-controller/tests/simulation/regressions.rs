//! Histories that break a guarantee as soon as one rule of the planner is taken out.
//!
//! They are written out, because a seed gives another history whenever a new kind of fault is added.

use installer_controller::plan::Budget;

use crate::assert_guarantees_hold;
use crate::history::Fault::*;
use crate::history::InstallerFault::*;
use crate::history::Quality::*;
use crate::history::{Fault, History, Mode, Second, Setup};

#[track_caller]
fn replay(setup: Setup, faults: &[(Second, Fault)]) {
    assert_guarantees_hold(History {
        setup,
        faults: faults.to_vec(),
    });
}

#[test]
fn a_stale_installer_counts_as_down_while_it_can_write() {
    replay(
        Setup {
            budget: Budget::Percent(50),
            ..Setup::set(3)
        },
        &[
            (27, Lag(0, [0, 6, 9, 0])),
            (31, PowerCut("b", 58)),
            (64, SecondLeader),
            (78, Publish(NeverReady)),
            (84, Build("c")),
            (97, PodTimes("a", 4, 2)),
            (106, Publish(Good)),
            (112, NextInstaller("c", Fails)),
            (113, Publish(NeverReady)),
            (117, Publish(Good)),
        ],
    );
}

#[test]
fn a_node_is_unconfirmed_until_an_abandoned_write_would_have_shown() {
    replay(
        Setup {
            budget: Budget::Serial,
            mode: Mode::OpenShift,
            ..Setup::set(4)
        },
        &[
            (13, Lag(0, [0, 0, 7, 0])),
            (14, PodTimes("a", 3, 2)),
            (22, Build("b")),
            (31, SecondLeader),
            (35, Publish(Good)),
        ],
    );
}

#[test]
fn a_rebuilt_node_counts_as_down_before_it_has_an_entry() {
    replay(
        Setup {
            budget: Budget::Percent(50),
            ..Setup::set(3)
        },
        &[
            (84, PowerCut("b", 34)),
            (87, Lag(0, [9, 5, 0, 10])),
            (95, Build("c")),
            (104, Publish(Good)),
        ],
    );
}

#[test]
fn giving_up_a_slot_invalidates_an_installer_that_the_cache_does_not_show() {
    replay(
        Setup {
            mode: Mode::Library,
            ..Setup::set(3)
        },
        &[
            (12, NextInstaller("a", WritesSlowly(4))),
            (17, Publish(Good)),
            (19, SecondLeader),
            (27, Lag(1, [0, 0, 5, 0])),
            (29, Publish(NeverReady)),
        ],
    );
}

#[test]
fn a_node_that_is_unselected_counts_while_its_installer_can_write() {
    replay(
        Setup {
            mode: Mode::Library,
            ..Setup::set(3)
        },
        &[
            (12, NextInstaller("a", WritesSlowly(4))),
            (14, Publish(Good)),
            (16, PodTimes("b", 1, 1)),
            (17, Select("a", false)),
        ],
    );
}

#[test]
fn the_revision_of_a_leaving_node_is_not_pruned() {
    replay(
        Setup {
            removes: true,
            ..Setup::set(3)
        },
        &[
            (10, PowerCut("c", 100)),
            (20, Select("c", false)),
            (21, Publish(Good)),
            (40, Publish(Good)),
            (60, Publish(Good)),
        ],
    );
}

#[test]
fn an_install_that_a_restore_has_forgotten_is_replaced() {
    replay(
        Setup {
            budget: Budget::Nodes(2),
            min_ready: 4,
            ..Setup::set(3)
        },
        &[
            (71, Build("d")),
            (75, Sick("d", 54)),
            (106, SnapshotEtcd),
            (118, Publish(Good)),
            (124, RestoreEtcd),
        ],
    );
}

#[test]
fn a_failed_revision_does_not_spread_when_its_node_is_skipped() {
    replay(
        Setup::set(3),
        &[
            (10, Publish(NeverReady)),
            (20, SkipUnreachable(true)),
            (57, PowerCut("a", 70)),
        ],
    );
}

#[test]
fn a_failed_revision_does_not_spread_when_its_node_is_deleted() {
    replay(
        Setup::set(3),
        &[(10, Publish(NeverReady)), (80, Delete("a"))],
    );
}

#[test]
fn a_node_whose_withdrawn_installer_had_written_is_rolled_back_too() {
    replay(
        Setup {
            budget: Budget::Percent(50),
            ..Setup::set(4)
        },
        &[
            (16, PodTimes("c", 4, 1)),
            (27, SecondLeader),
            (79, Lag(1, [0, 5, 8, 0])),
            (101, Publish(CrashesAfter(8))),
        ],
    );
}

#[test]
fn an_old_retry_request_skips_no_backoff_after_the_clock_is_set_back() {
    replay(
        Setup::set(3),
        &[
            (21, Publish(NeverReady)),
            (70, Retry),
            (79, ClockJump(-2267)),
            (114, Publish(CrashesAfter(0))),
        ],
    );
}

#[test]
fn a_pod_that_is_installed_just_after_a_reboot_may_exit_too() {
    replay(
        Setup {
            debounce: 2,
            ..Setup::set(1)
        },
        &[
            (50, Publish(Good)),
            (52, PowerCut("a", 10)),
            (72, Lag(0, [0, 9, 8, 0])),
        ],
    );
}

#[test]
fn a_node_whose_older_pod_is_broken_too_does_not_follow_the_same_fallback_twice() {
    replay(
        Setup {
            min_ready: 4,
            debounce: 2,
            ..Setup::set(3)
        },
        &[
            (15, Publish(CrashesAfter(30))),
            (31, Publish(Good)),
            (126, Sick("b", 49)),
        ],
    );
}

#[test]
fn a_pinned_revision_is_not_taken_for_stable_once_its_original_is_pruned() {
    replay(
        Setup {
            soak: 15,
            mode: Mode::Library,
            ..Setup::set(4)
        },
        &[
            (28, Publish(CrashesAfter(8))),
            (38, NextInstaller("a", StartsLate(44))),
            (40, Sick("c", 26)),
            (54, Publish(Good)),
            (66, Pin(1)),
            (93, Pin(0)),
        ],
    );
}

#[test]
fn a_rollback_that_waits_for_a_broken_node_does_not_hold_up_its_repair() {
    replay(
        Setup {
            debounce: 2,
            ..Setup::set(3)
        },
        &[
            (13, Publish(CrashesAfter(30))),
            (40, NextInstaller("a", WritesSlowly(12))),
            (41, Lag(0, [8, 0, 0, 0])),
            (47, NextInstaller("b", StartsLate(16))),
            (49, Publish(Good)),
            (70, Lag(0, [0, 0, 0, 0])),
            (90, Sick("a", 47)),
            (106, NextInstaller("b", Fails)),
        ],
    );
}

#[test]
fn a_crash_loop_is_rolled_back_although_its_installer_timed_out() {
    replay(
        Setup {
            soak: 15,
            debounce: 2,
            ..Setup::set(3)
        },
        &[
            (48, Sick("c", 10)),
            (52, Publish(NeverReady)),
            (78, Build("b")),
            (91, Publish(NeverReady)),
            (93, NextInstaller("c", WritesSlowly(11))),
            (105, Publish(CrashesAfter(8))),
            (115, NextInstaller("c", StartsLate(40))),
            (119, ForceDeleteInstallers("c")),
        ],
    );
}
