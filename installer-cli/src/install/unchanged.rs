//! Whether the node already runs a revision's pod and files, from an earlier revision or from before its set.

use installer_api::manifest::Manifest;
use installer_api::protocol::names::REVISION_LABEL;
use installer_api::protocol::{InstallMode, InstallRequest, annotation};

use super::bundle::Bundle;
use super::commit::is_beside_inputs;
use crate::Result;
use crate::node::{PodPaths, RevisionDir, disk};

/// `live` is the manifest that the kubelet has now.
pub fn is_unchanged(
    paths: &PodPaths,
    bundle: &Bundle,
    live: &Manifest,
    request: &InstallRequest,
) -> Result<bool> {
    let is_inherited = is_inherited(paths, request)?;
    let redeployed = bundle.redeployed.as_deref();
    if live.annotation(annotation::REDEPLOYED) != redeployed
        && !(is_inherited && redeployed.is_none())
    {
        return Ok(false);
    }
    let wanted = without_revision(&bundle.main, &bundle.dir);
    let Some(live_dir) = paths.revision_dir_of(live) else {
        // No restart is worth what an install would add to the same pod.
        let Ok(mut installed) = paths.layout.example_manifest(live) else {
            return Ok(false);
        };
        if let Some(address) = request.literal_address {
            installed = installed.with_literal_address(address);
        }
        return Ok(without_revision(&installed, &bundle.dir) == wanted);
    };
    // Another attempt at the same revision is meant to start the pod afresh.
    if (live_dir == bundle.dir && !is_inherited) || without_revision(live, &live_dir) != wanted {
        return Ok(false);
    }
    // `release` removes a directory from which the pod mounts nothing.
    if bundle.files.is_empty() {
        return Ok(true);
    }
    bundle
        .files
        .is_at(&paths.resource_dir.join(&live_dir.name), is_beside_inputs)
}

/// Whether the live manifest was there before the set. It may be from an earlier set of this name, whose
/// revisions and restarts mean nothing now.
fn is_inherited(paths: &PodPaths, request: &InstallRequest) -> Result<bool> {
    if request.mode == InstallMode::FirstInstall || !paths.installed_marker().exists() {
        return Ok(true);
    }
    match paths.last_good()? {
        Some(path) if path.starts_with(paths.backup_dir()) => {
            Ok(disk::read(&path)? == disk::read(&paths.live_manifest())?)
        }
        _ => Ok(false),
    }
}

/// The manifest's text, with nothing that tells which revision or install it is from.
fn without_revision(pod: &Manifest, dir: &RevisionDir) -> String {
    let mut pod = pod.clone();
    pod.drop_annotations(annotation::is_added_by_installer);
    pod.set_label(REVISION_LABEL, "");
    let mut pod = pod.normalized();
    pod.sort_all_objects();
    pod.to_string().replace(&dir.name, "")
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::install::commit::adopt_in_place;
    use crate::node::test_node::{TestNode, pod, request};
    use crate::node::tree::Tree;

    #[test]
    fn only_the_same_pod_with_the_same_files_and_no_forced_restart_is_unchanged() {
        let node = TestNode::set();
        let main = node.paths.layout.example_manifest(&pod("web")).unwrap();
        node.install(1, main.clone());
        let is_unchanged_after = |change: &dyn Fn(&mut Bundle)| {
            let mut bundle = Bundle {
                dir: node.paths.new_revision_dir(2, "ffffffffffffffff"),
                files: Tree::new(&node.paths.resource_dir),
                main: main.clone(),
                extra_pods: Vec::new(),
                redeployed: None,
            };
            change(&mut bundle);
            is_unchanged(&node.paths, &bundle, &node.live(), &request()).unwrap()
        };
        assert!(is_unchanged_after(&|_| {}));
        assert!(!is_unchanged_after(&|bundle| bundle
            .main
            .set_label("tier", "a")));
        assert!(!is_unchanged_after(
            &|bundle| bundle.redeployed = Some("a".into())
        ));
        assert!(!is_unchanged_after(&|bundle| bundle
            .files
            .add_file("volumes/v/a".into(), b"", 0o644)
            .unwrap()));

        let by_hand = pod("web").edit(|pod| {
            pod["status"] = serde_json::json!({});
            pod["metadata"]["creationTimestamp"] = serde_json::Value::Null;
        });
        node.write("web-pod.yaml", &by_hand.unwrap());
        assert!(is_unchanged_after(&|_| {}));
        assert!(!is_unchanged_after(&|bundle| bundle
            .main
            .set_label("tier", "a")));
    }

    #[test]
    fn a_released_pod_is_unchanged_although_a_second_attempt_is_not() {
        let node = TestNode::set();
        let main = node.paths.layout.example_manifest(&pod("web")).unwrap();
        let copy = node.install(1, main.clone());
        let bundle = Bundle {
            dir: node.paths.revision_dir_of(&node.live()).unwrap(),
            files: Tree::new(&node.paths.resource_dir),
            main,
            extra_pods: Vec::new(),
            redeployed: None,
        };
        let mut live = node.live();
        std::fs::write(node.paths.installed_marker(), "").unwrap();
        assert_eq!(
            is_unchanged(&node.paths, &bundle, &live, &request()),
            Ok(false)
        );

        live.set_annotation(annotation::REDEPLOYED, "by the earlier set");
        std::fs::remove_file(node.paths.installed_marker()).unwrap();
        std::fs::remove_dir_all(copy.parent().unwrap()).unwrap();
        assert_eq!(
            is_unchanged(&node.paths, &bundle, &live, &request()),
            Ok(true)
        );

        adopt_in_place(
            &node.paths,
            node.manifests().main_file().unwrap(),
            &request(),
        )
        .unwrap();
        assert_eq!(
            is_unchanged(&node.paths, &bundle, &live, &request()),
            Ok(true)
        );
        assert!(!node.paths.adopted_link().exists());
    }
}
