//! The rules about releases: the canary, probation, the debounce, and restarting only what differs.

use std::time::Duration;

use installer_api::Revision;
use installer_api::protocol::InstallMode;
use installer_controller::plan::{Action, Budget, Install, NewRevision, Nodes, Plan};

use crate::controller::Cache;
use crate::guarantees::Guarantee;
use crate::history::{LONG_PROBATION, Mode, Quality};
use crate::node::Job;
use crate::world::{World, wall_time};

impl World {
    /// Checks a plan whose status is about to be stored.
    pub fn check_release(&mut self, plan: &Plan, cache: &Cache) {
        for mirror in cache.pods.values().flatten().filter(|pod| pod.is_mirror) {
            let soak = Duration::from_secs(self.setup.soak);
            if mirror
                .ready_since
                .is_some_and(|since| since + soak <= wall_time(self.now))
            {
                let serial = mirror.digest.as_ref().unwrap().split(' ').next().unwrap();
                self.knowledge.soaked.insert(serial.parse().unwrap());
            }
        }
        for action in &plan.actions {
            if let Action::Install(install) = action {
                self.check_canary(install, plan, cache);
            }
        }
        for event in &plan.events {
            if event.message.contains("keeps exiting") {
                let entry = plan.status.node(event.node.as_ref().unwrap()).unwrap();
                self.check_crash_loop_is_real(&entry.node_name, entry.failed().unwrap(), cache);
            }
        }
    }

    fn check_canary(&mut self, install: &Install, plan: &Plan, cache: &Cache) {
        let Some(release) = self.release_of(install.revision) else {
            return;
        };
        if self.setup.soak == 0
            || install.mode != InstallMode::Install
            || !cache.shows_ready(&install.node)
            || self.knowledge.soaked.contains(&release.serial)
        {
            return;
        }
        let has_it = |node: &str| {
            let is_given = |action: &Action| matches!(action, Action::Install(other) if other.node == node && other.revision == install.revision && cache.shows_ready(node));
            let runs_it = |node: &str| {
                cache.mirror(node).is_some_and(|mirror| {
                    mirror.fallback.is_none()
                        && mirror
                            .install
                            .as_ref()
                            .is_some_and(|id| id.revision_uid == install.id.revision_uid)
                })
            };
            let is_counted = !cache.nodes[node].labels.is_empty()
                && (cache.nodes[node].ready || !self.api.spec().skips_unreachable);
            is_counted
                && !runs_it(&install.node)
                && (runs_it(node) || plan.actions.iter().any(is_given))
        };
        let mut nodes = plan
            .status
            .node_statuses
            .iter()
            .map(|entry| &entry.node_name);
        let canary = nodes.find(|node| **node != install.node && has_it(node));
        self.check(canary.is_none(), Guarantee::Canary, || {
            format!(
                "{} got revision {} while {canary:?} soaked it",
                install.node, install.revision
            )
        });
    }

    fn check_crash_loop_is_real(&mut self, node: &str, revision: Revision, cache: &Cache) {
        let boot_id = |nodes: &Nodes| nodes.get(node).map(|node| node.boot_id.clone());
        let has_seen_reboot = boot_id(&cache.nodes) == boot_id(self.api.nodes.get());
        // After a restore, a number can stand for another release than the node's.
        if has_seen_reboot && self.knowledge.last_restore.is_none() {
            let quality = self.release_of(revision).map(|release| release.quality);
            self.check(
                matches!(quality, Some(Quality::CrashesAfter(_))),
                Guarantee::NoFalseCrashLoop,
                || format!("{node} rolls {quality:?} back"),
            );
        }
    }

    /// Called some time after the last fault. In a serial rollout a node that has halted holds the only
    /// slot, and a pin can go back to a stable revision, which is not on probation.
    pub fn check_rolled_back(&mut self) {
        let is_promised = self.setup.probation == LONG_PROBATION
            && self.setup.budget != Budget::Serial
            && self.api.spec().pinned.is_none()
            && self.knowledge.last_restore.is_none();
        let Some(wanted) = self
            .wanted_release()
            .filter(|release| is_promised && matches!(release.quality, Quality::CrashesAfter(_)))
        else {
            return;
        };
        let status = self.api.status();
        let is_return = status
            .latest()
            .and_then(|latest| status.revision(latest))
            .is_some_and(|entry| entry.same_as.is_some());
        let left = self.machines.iter().find(|(name, machine)| {
            let runs_it = machine
                .manifest
                .as_ref()
                .is_some_and(|pod| pod.release == wanted && Some(pod.revision) == status.latest());
            runs_it
                && machine.exits() > 2
                && !is_return
                && self.is_selected(name)
                && machine
                    .last_good
                    .as_ref()
                    .is_some_and(|good| good.release != wanted)
        });
        let left = left.map(|(name, _)| *name);
        self.check(left.is_none(), Guarantee::CrashLoopIsUndone, || {
            format!("{left:?} still runs {wanted:?}")
        });
    }

    /// `install` is about to replace a pod by the same one.
    pub fn check_restart_is_needed(&mut self, node: &str, install: &Install, job: &Job) {
        let is_excused = self.setup.mode != Mode::Set || job.is_repair || install.id.attempt > 0;
        self.check(is_excused, Guarantee::NoNeedlessRestart, || {
            format!("{node} was restarted")
        });
    }

    /// A busy input is let through from time to time, however recently it changed.
    pub fn check_debounce(&mut self, revision: &NewRevision) {
        let serial = self.release_of(revision.number).unwrap().serial as usize;
        // A restore changes what a controller sees, and so does another leader's revision.
        let may_be_busy = self.releases.len() >= 5
            || revision.number >= 5
            || self.knowledge.last_restore.is_some();
        let is_quiet = self.now >= self.published_at[serial] + self.setup.debounce;
        self.check(
            is_quiet || revision.is_return || may_be_busy,
            Guarantee::Debounce,
            || format!("revision {} was created at once", revision.number),
        );
    }
}
