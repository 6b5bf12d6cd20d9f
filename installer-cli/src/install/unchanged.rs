//! Whether the node already runs a revision's pod and files, from an earlier revision or from before its set.

use std::net::IpAddr;

use installer_api::manifest::Manifest;
use installer_api::protocol::annotation;
use installer_api::protocol::names::REVISION_LABEL;

use super::bundle::Bundle;
use super::commit::is_beside_inputs;
use crate::Result;
use crate::node::{PodPaths, RevisionDir};

/// `live` is the manifest that the kubelet has now. `literal_address` is the request's.
pub fn is_unchanged(
    paths: &PodPaths,
    bundle: &Bundle,
    live: &Manifest,
    literal_address: Option<IpAddr>,
) -> Result<bool> {
    if live.annotation(annotation::REDEPLOYED) != bundle.redeployed.as_deref() {
        return Ok(false);
    }
    let wanted = without_revision(&bundle.main, &bundle.dir);
    let Some(live_dir) = paths.revision_dir_of(live) else {
        // No restart is worth what an install would add to the same pod.
        let Ok(mut installed) = paths.layout.example_manifest(live) else {
            return Ok(false);
        };
        if let Some(address) = literal_address {
            installed = installed.with_literal_address(address);
        }
        return Ok(without_revision(&installed, &bundle.dir) == wanted);
    };
    // Another attempt at the same revision is meant to start the pod afresh.
    if live_dir == bundle.dir || without_revision(live, &live_dir) != wanted {
        return Ok(false);
    }
    bundle
        .files
        .is_at(&paths.resource_dir.join(&live_dir.name), is_beside_inputs)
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
    use crate::node::test_node::{TestNode, pod};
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
            is_unchanged(&node.paths, &bundle, &node.live(), None).unwrap()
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
}
