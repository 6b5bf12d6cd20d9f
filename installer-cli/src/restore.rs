//! Putting an earlier manifest back. The controller's fallback, the startup monitor and `restore` all
//! end here.

use std::path::PathBuf;

use installer_api::Revision;
use installer_api::manifest::{Manifest, items};
use installer_api::protocol::names::is_pod_file;
use installer_api::protocol::{InstallId, Report, annotation};
use installer_api::resource::{OnFailure, Reason};
use serde_json::Value;

use crate::Result;
use crate::node::{
    Author, ManifestChange, ManifestDir, NodeDirs, PodPaths, RevisionDir, disk, read_manifest,
};

/// Why a revision is being rolled back.
pub struct FallbackCause<'a> {
    pub revision: Revision,
    pub reason: &'a str,
    pub message: &'a str,
}

/// A manifest on disk that could be put back.
struct SavedManifest {
    path: PathBuf,
    pod: Manifest,
}

impl SavedManifest {
    fn read(path: PathBuf) -> Result<Option<Self>> {
        Ok(read_manifest(&path)?.map(|pod| Self { path, pod }))
    }
}

/// Whether the startup monitor has already undone `install`, which was of `revision`.
pub fn has_fallen_back(
    paths: &PodPaths,
    revision: Revision,
    install: Option<InstallId>,
) -> Result<bool> {
    let (Some(live), Some(install)) = (read_manifest(&paths.live_manifest())?, install) else {
        return Ok(false);
    };
    Ok(
        live.annotation(annotation::INSTALL) == Some(&install.to_string())
            && live.annotation(annotation::FALLBACK_FOR) == Some(&revision.to_string())
            && live.annotation(annotation::FALLBACK_REASON) != Some(annotation::RESTORED_BY_HAND),
    )
}

/// Goes back to the last good manifest, or says with [`Reason::Halted`] why not. The caller holds the lock.
pub fn fall_back(
    paths: &PodPaths,
    policy: OnFailure,
    install_id: &str,
    cause: &FallbackCause,
) -> Result<()> {
    let halt = |why: &str| {
        Err(Report::new(
            Reason::Halted,
            format!("{why}. {}", cause.message),
        ))
    };
    let manifests = ManifestDir::read(paths)?;
    let failed = manifests.main_pod();
    let is_done = failed.is_some_and(|pod| {
        pod.annotation(annotation::INSTALL) == Some(install_id)
            && pod.annotation(annotation::FALLBACK_FOR).is_some()
    });
    if is_done {
        return Ok(());
    }
    let is_unmanaged = manifests
        .main_file()
        .is_some_and(|file| file.author != Author::Installer);
    if is_unmanaged && !paths.layout.rules.overwrites_unmanaged_manifests {
        return halt("the manifest was changed on the node, so it is left alone");
    }
    let Some(good) = last_good(paths, failed, cause.revision)? else {
        return halt("the node has no earlier revision to go back to");
    };
    match policy {
        OnFailure::Halt => halt("onFailure is Halt"),
        OnFailure::Auto
            if failed.is_some_and(|failed| may_have_migrated_data(failed, &good.pod)) =>
        {
            halt(
                "an image changed and the pod writes to a hostPath, so going back could harm its \
             data; onFailure: Fallback allows it",
            )
        }
        OnFailure::Auto | OnFailure::Fallback => {
            let restored = good.pod.full_name();
            put_back(paths, &manifests, good, install_id, cause)?;
            // The controller looks for the result in a mirror pod of the set's own name.
            if paths.layout.owner().is_some_and(|owner| owner != restored) {
                return Err(Report::new(
                    Reason::OperandFailedFallback,
                    format!("the pod {restored} is back. {}", cause.message),
                ));
            }
            Ok(())
        }
    }
}

/// The manifest to go back to from the revision `failed`. `live` is the one that the kubelet has now.
fn last_good(
    paths: &PodPaths,
    live: Option<&Manifest>,
    failed: Revision,
) -> Result<Option<SavedManifest>> {
    let mut candidates = Vec::from_iter(paths.last_good()?);
    // Under library-go's controller nothing sets the link, and its monitor takes the revision before.
    if candidates.is_empty() && paths.layout.rules.accepts_library_go_manifests {
        for dir in paths
            .revision_dirs()?
            .iter()
            .rev()
            .filter(|dir| dir.revision < failed)
        {
            candidates.push(paths.manifest_copy(dir));
        }
    }
    let failed_dir = live
        .filter(|pod| pod.revision() == Some(failed))
        .and_then(|pod| paths.revision_dir_of(pod));
    for path in candidates {
        if let Some(saved) = SavedManifest::read(path)?
            && (failed_dir.is_none() || paths.revision_dir_of(&saved.pod) != failed_dir)
        {
            return Ok(Some(saved));
        }
    }
    Ok(None)
}

/// A new version may have rewritten its data in a form that the old one would corrupt or refuse.
fn may_have_migrated_data(failed: &Manifest, good: &Manifest) -> bool {
    let is_host_path = |name: &Value| {
        items(&failed.spec()["volumes"])
            .iter()
            .any(|volume| volume["name"] == *name && !volume["hostPath"].is_null())
    };
    let mut mounts = failed
        .containers()
        .flat_map(|(_, container)| items(&container["volumeMounts"]));
    failed.images() != good.images()
        && mounts.any(|mount| mount["readOnly"] != true && is_host_path(&mount["name"]))
}

fn put_back(
    paths: &PodPaths,
    manifests: &ManifestDir,
    saved: SavedManifest,
    install_id: &str,
    cause: &FallbackCause,
) -> Result<()> {
    let SavedManifest { path, mut pod } = saved;
    pod.set_annotation(annotation::FALLBACK_FOR, cause.revision);
    pod.set_annotation(annotation::FALLBACK_REASON, cause.reason);
    pod.set_annotation(annotation::FALLBACK_MESSAGE, cause.message);
    if let Some(owner) = paths.layout.owner() {
        pod.set_annotation(annotation::OWNER, owner);
    }
    let mut write = match paths.revision_dir_of(&pod) {
        Some(dir) if path == paths.manifest_copy(&dir) => extra_pods(paths, &dir)?,
        _ => Vec::new(),
    };
    write.push((paths.manifest_name().into(), pod));
    let mut change = ManifestChange::new(write, manifests);
    // The monitor may be the caller, and the controller reads the result from the monitor's pod.
    change
        .remove
        .retain(|name| *name != paths.monitor_manifest_name());
    change.check(paths, manifests)?;
    let staged = change.stage(paths, manifests, install_id)?;
    staged.back_up_unmanaged()?;
    staged.publish()?;
    tracing::warn!(
        revision = cause.revision,
        "put {} back: {}",
        path.display(),
        cause.message
    );
    Ok(())
}

/// A revision's manifests other than the main one and the monitor's, by file name.
fn extra_pods(paths: &PodPaths, dir: &RevisionDir) -> Result<Vec<(String, Manifest)>> {
    let dir_path = paths.resource_dir.join(&dir.name);
    let mut pods = Vec::new();
    for (name, _) in disk::list(&dir_path)? {
        let is_extra = is_pod_file(&name)
            && name != paths.manifest_copy_name()
            && name != paths.monitor_manifest_name();
        if is_extra && let Some(mut pod) = read_manifest(&dir_path.join(&name))? {
            pod.set_annotation(annotation::DIRECTORY, &dir.name);
            pods.push((name, pod));
        }
    }
    Ok(pods)
}

#[derive(clap::Args)]
pub struct Args {
    /// The static pod, as `inspect` names it
    name: String,
    /// The revision to put back, by number or by directory [default: the last good one]
    #[arg(long, value_name = "N")]
    revision: Option<String>,
    #[command(flatten)]
    dirs: NodeDirs,
}

impl Args {
    pub async fn run(self) -> Result<String> {
        let pods = self.dirs.find_pods(Some(&self.name))?;
        let [paths] = &pods[..] else {
            return Err(Report::installer_failed(format!(
                "several static pods are called {}; write NAMESPACE/NAME",
                self.name
            )));
        };
        let _lock = paths.lock().await?;
        let manifests = ManifestDir::read(paths)?;
        let live = manifests.main_pod();
        let newest = paths.revision_dirs()?.last().map(|dir| dir.revision);
        let running = live
            .and_then(Manifest::revision)
            .or(newest)
            .unwrap_or_default();
        let (saved, wanted) = match &self.revision {
            Some(revision) => (
                named_revision(paths, revision)?,
                format!("revision {revision}"),
            ),
            None => (
                last_good(paths, live, running)?,
                "earlier good revision".into(),
            ),
        };
        let name = paths.display_name();
        let Some(saved) = saved else {
            return Err(Report::installer_failed(format!(
                "{name} has no {wanted} on this node; pass --revision with one that \
                 `installer-cli inspect` lists"
            )));
        };
        let source = saved.path.display().to_string();
        // With the live install ID, the controller takes this for a fallback and does not undo it at once.
        let install_id = live
            .and_then(|pod| pod.annotation(annotation::INSTALL))
            .unwrap_or("by-hand");
        let cause = FallbackCause {
            revision: running,
            reason: annotation::RESTORED_BY_HAND,
            message: "restored by hand with installer-cli restore",
        };
        put_back(paths, &manifests, saved, install_id, &cause)?;
        Ok(format!(
            "Restored {name} from {source}.\n\
             Its controller will try the latest revision again later; pin or fix that revision first.\n"
        ))
    }
}

/// The manifest of the revision that has this number, or whose directory has this name.
fn named_revision(paths: &PodPaths, wanted: &str) -> Result<Option<SavedManifest>> {
    let mut dirs = paths.revision_dirs()?;
    dirs.retain(|dir| dir.name == wanted || dir.revision.to_string() == wanted);
    match &dirs[..] {
        [] => Ok(None),
        [dir] => SavedManifest::read(paths.manifest_copy(dir)),
        [first, second, ..] => Err(Report::installer_failed(format!(
            "both {} and {} are revision {wanted}; pass the directory's name",
            first.name, second.name
        ))),
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::node::test_node::{TestNode, pod};

    /// Revision 1 is the last good one, and `failing` is live as revision 2.
    fn failing(node: TestNode, failing: Manifest) -> TestNode {
        node.paths
            .set_last_good(&node.install(1, pod("web")))
            .unwrap();
        node.install(2, failing);
        node
    }

    /// The live revision after a fallback, or why the node halts.
    fn outcome(node: &TestNode, policy: OnFailure) -> Result<Option<Revision>, String> {
        let cause = FallbackCause {
            revision: 2,
            reason: "OperandFailed",
            message: "it crashed",
        };
        match fall_back(&node.paths, policy, "r2.1", &cause) {
            Ok(()) => Ok(node.live().revision()),
            Err(report) => {
                assert_eq!(
                    (report.reason, node.live().revision()),
                    (Reason::Halted, Some(2))
                );
                Err(report.message)
            }
        }
    }

    #[test]
    fn a_fallback_restores_the_last_good_manifest_once_and_says_why() {
        let node = failing(TestNode::set(), pod("web"));
        assert_eq!(outcome(&node, OnFailure::Auto), Ok(Some(1)));
        let restored = node.live();
        assert!(
            restored.is_sealed()
                && restored.annotation(annotation::FALLBACK_MESSAGE) == Some("it crashed")
        );
        assert_eq!(
            (outcome(&node, OnFailure::Halt), node.live()),
            (Ok(Some(1)), restored)
        );
    }

    #[test]
    fn auto_halts_only_for_a_new_image_with_a_writable_host_path() {
        let with_data = |image: &str, read_only: bool| {
            let pod = pod("web").edit(|pod| {
                let mounts = json!([{"name": "data", "mountPath": "/data", "readOnly": read_only}]);
                pod["spec"]["containers"] =
                    json!([{"name": "main", "image": image, "volumeMounts": mounts}]);
                pod["spec"]["volumes"] = json!([{"name": "data", "hostPath": {"path": "/data"}}]);
            });
            failing(TestNode::set(), pod.unwrap())
        };
        assert!(
            outcome(&with_data("web:2", false), OnFailure::Auto)
                .unwrap_err()
                .contains("could harm its data")
        );
        assert_eq!(
            outcome(&with_data("web:2", false), OnFailure::Fallback),
            Ok(Some(1))
        );
        assert_eq!(
            outcome(&with_data("web:2", true), OnFailure::Auto),
            Ok(Some(1))
        );
        assert_eq!(
            outcome(&with_data("web:1", false), OnFailure::Auto),
            Ok(Some(1))
        );
    }

    #[test]
    fn a_set_halts_on_request_after_an_edit_or_with_nothing_to_go_back_to() {
        let node = failing(TestNode::set(), pod("web"));
        assert!(
            outcome(&node, OnFailure::Halt)
                .unwrap_err()
                .starts_with("onFailure is Halt")
        );
        std::fs::remove_file(node.paths.last_good_link()).unwrap();
        assert!(
            outcome(&node, OnFailure::Auto)
                .unwrap_err()
                .contains("no earlier revision")
        );
        node.edit_live_manifest();
        assert!(
            outcome(&node, OnFailure::Auto)
                .unwrap_err()
                .contains("changed on the node")
        );
    }

    #[test]
    fn under_library_go_the_revision_before_serves_when_none_is_marked() {
        let node = failing(TestNode::library_go(), pod("web"));
        std::fs::remove_file(node.paths.last_good_link()).unwrap();
        assert_eq!(outcome(&node, OnFailure::Auto), Ok(Some(1)));
    }
}
