//! Whether the file at the live manifest's path may be replaced.

use installer_api::protocol::{InstallMode, InstallRequest, Report, annotation};
use installer_api::resource::Reason;

use crate::Result;
use crate::node::{Author, ManifestFile, PodPaths};

/// What replacing the live manifest amounts to.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Takeover {
    /// There is none, or an installer wrote it.
    Routine,
    /// Someone else wrote it. It is backed up, and becomes the manifest to fall back to.
    Adopt,
    /// Someone else wrote or changed it. It is only backed up.
    Overwrite,
}

/// `new_pod` is `namespace/name` of the pod to install.
pub fn decide(
    paths: &PodPaths,
    live: Option<&ManifestFile>,
    new_pod: &str,
    was_installed: bool,
    request: Option<&InstallRequest>,
) -> Result<Takeover> {
    let Some(live) = live else {
        return Ok(Takeover::Routine);
    };
    let refuse = |reason, problem: &str| {
        Err(Report::new(
            reason,
            format!("{} {problem}", paths.live_manifest().display()),
        ))
    };
    if let Some(request) = request
        && request.mode == InstallMode::FirstInstall
        && live
            .pod
            .as_ref()
            .and_then(|pod| pod.annotation(annotation::INSTALL))
            != Some(&request.id.to_string())
    {
        return refuse(
            Reason::ManifestExists,
            "exists, so this node waits for a free slot",
        );
    }
    if live.author == Author::Installer {
        return Ok(Takeover::Routine);
    }
    if paths.layout.rules.overwrites_unmanaged_manifests
        || request.is_some_and(|request| request.overwrite)
    {
        return Ok(Takeover::Overwrite);
    }
    if let (Some(request), Some(pod)) = (request, &live.pod)
        && request.adopted.contains(&pod.digest())
    {
        return Ok(Takeover::Adopt);
    }
    if was_installed || live.author != Author::Unmanaged {
        let problem = format!(
            "was changed on the node; `installer-cli inspect` there shows how. Keep the change \
             with `kubectl staticpod adopt`, or drop it with `kubectl staticpod retry {} \
             --overwrite`",
            paths.pod_name()
        );
        return refuse(Reason::ManifestChanged, &problem);
    }
    match &live.full_name {
        None => refuse(
            Reason::ManifestConflict,
            "cannot be read as a Pod; move it out of the directory, or use another manifestName",
        ),
        Some(other) if other != new_pod => refuse(
            Reason::ManifestConflict,
            &format!("runs the pod {other}, not {new_pod}; use another manifestName"),
        ),
        Some(_) if live.pod.is_some() => Ok(Takeover::Adopt),
        Some(_) => Ok(Takeover::Overwrite),
    }
}

#[cfg(test)]
mod tests {
    use installer_api::protocol::InstallId;

    use super::*;
    use crate::node::test_node::{TestNode, pod};

    fn request() -> InstallRequest {
        InstallRequest {
            id: InstallId {
                revision_uid: "r2".into(),
                attempt: 0,
            },
            mode: InstallMode::Install,
            owner: None,
            current: None,
            is_current_unproven: false,
            may_keep_pod: false,
            may_quote_output: false,
            keep: None,
            on_failure: Default::default(),
            peers: None,
            monitor: None,
            overwrite: false,
            adopted: Vec::new(),
        }
    }

    fn takeover(
        node: &TestNode,
        was_installed: bool,
        request: InstallRequest,
    ) -> Result<Takeover, Reason> {
        decide(
            &node.paths,
            node.manifests().main_file(),
            "demo/web",
            was_installed,
            Some(&request),
        )
        .map_err(|report| report.reason)
    }

    #[test]
    fn an_unmanaged_manifest_is_adopted_only_before_the_first_install_and_only_for_the_same_pod() {
        let node = TestNode::set();
        assert_eq!(takeover(&node, false, request()), Ok(Takeover::Routine));
        node.write("web-pod.yaml", &pod("web"));
        assert_eq!(takeover(&node, false, request()), Ok(Takeover::Adopt));
        assert_eq!(
            takeover(&node, true, request()),
            Err(Reason::ManifestChanged)
        );
        node.write("web-pod.yaml", &pod("db"));
        assert_eq!(
            takeover(&node, false, request()),
            Err(Reason::ManifestConflict)
        );
    }

    #[test]
    fn an_edit_stops_a_sets_install_until_it_is_adopted_or_overwritten() {
        let (set, library_go) = (TestNode::set(), TestNode::library_go());
        for node in [&set, &library_go] {
            node.install(1, pod("web"));
            node.edit_live_manifest();
        }
        assert_eq!(
            takeover(&set, true, request()),
            Err(Reason::ManifestChanged)
        );
        assert_eq!(
            takeover(
                &set,
                true,
                InstallRequest {
                    overwrite: true,
                    ..request()
                }
            ),
            Ok(Takeover::Overwrite)
        );
        assert_eq!(
            takeover(
                &set,
                true,
                InstallRequest {
                    adopted: vec![set.live().digest()],
                    ..request()
                }
            ),
            Ok(Takeover::Adopt)
        );
        assert_eq!(
            takeover(&library_go, false, request()),
            Ok(Takeover::Overwrite)
        );
    }

    #[test]
    fn a_first_install_replaces_no_manifest_but_its_own() {
        let node = TestNode::set();
        let first = || InstallRequest {
            mode: InstallMode::FirstInstall,
            ..request()
        };
        node.install(1, pod("web"));
        assert_eq!(takeover(&node, true, first()), Err(Reason::ManifestExists));
        node.install(2, pod("web"));
        assert_eq!(takeover(&node, true, first()), Ok(Takeover::Routine));
    }
}
