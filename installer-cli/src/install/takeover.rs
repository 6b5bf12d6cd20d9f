//! Whether the file at the live manifest's path may be replaced.

use installer_api::manifest::{Manifest, differences};
use installer_api::protocol::{InstallMode, InstallRequest, Report, UnknownManifest, annotation};
use installer_api::resource::Reason;
use installer_api::text::join_first_few;

use crate::Result;
use crate::node::{Author, ManifestFile, PodPaths};

/// What replacing the live manifest amounts to. One that someone else wrote is always backed up.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Takeover {
    /// There is none, or an installer wrote it.
    Routine,
    /// Someone else wrote it, and the set is meant to take its place.
    Adopt,
    /// Someone else wrote or changed it, and that is dropped.
    Overwrite,
}

/// `new_pod` is the one to install.
pub fn decide(
    paths: &PodPaths,
    live: Option<&ManifestFile>,
    new_pod: &Manifest,
    request: Option<&InstallRequest>,
) -> Result<Takeover> {
    let Some(live) = live else {
        return check_absent(paths, request).map(|()| Takeover::Routine);
    };
    let takeover = decide_for_file(paths, live, new_pod, request)?;
    let install = live
        .pod
        .as_ref()
        .and_then(|pod| pod.annotation(annotation::INSTALL));
    if let Some(request) = request
        && request.mode == InstallMode::FirstInstall
        && install != Some(&request.id.to_string())
    {
        return Err(refusal(
            paths,
            Reason::ManifestExists,
            "exists, so this node waits for a free slot",
        ));
    }
    Ok(takeover)
}

fn refusal(paths: &PodPaths, reason: Reason, problem: &str) -> Report {
    Report::new(
        reason,
        format!("{} {problem}", paths.live_manifest().display()),
    )
}

fn check_absent(paths: &PodPaths, request: Option<&InstallRequest>) -> Result<()> {
    if paths.live_manifest().is_symlink() && !paths.layout.rules.overwrites_unmanaged_manifests {
        let problem = "is a link that leads out of its directory, so it could not be kept; replace it by a copy of the file";
        return Err(refusal(paths, Reason::ManifestConflict, problem));
    }
    // The first install stopped after it had removed another pod's manifest.
    let was_interrupted = paths.last_good()?.is_some() && !paths.installed_marker().exists();
    if request.is_some_and(|request| request.replace_only) && !was_interrupted {
        let problem = "does not exist, and installPolicy is ReplaceOnly; put the node's manifest there, or take the node out of the selector";
        return Err(refusal(paths, Reason::ManifestMissing, problem));
    }
    Ok(())
}

fn decide_for_file(
    paths: &PodPaths,
    live: &ManifestFile,
    new_pod: &Manifest,
    request: Option<&InstallRequest>,
) -> Result<Takeover> {
    if live.author == Author::Installer {
        return Ok(Takeover::Routine);
    }
    if paths.layout.rules.overwrites_unmanaged_manifests
        || request.is_some_and(|request| request.overwrite)
    {
        return Ok(Takeover::Overwrite);
    }
    if live.author == Author::FormerSet || was_adopted(paths, live, request)? {
        return Ok(Takeover::Adopt);
    }

    let overwrite = format!("`{}`", paths.layout.plugin_command("retry --overwrite"));
    if paths.installed_marker().exists() || live.author != Author::Unmanaged {
        let problem = format!(
            "was changed on the node; `installer-cli inspect` there shows how. Keep the change \
             with `{}`, or drop it with {overwrite}",
            paths.layout.plugin_command("adopt")
        );
        return Err(refusal(paths, Reason::ManifestChanged, &problem));
    }
    if live.full_name.as_ref() != Some(&new_pod.full_name()) {
        let content = live
            .full_name
            .as_ref()
            .map_or("cannot be read as a Pod".into(), |other| {
                format!("runs the pod {other}, not {}", new_pod.full_name())
            });
        let problem =
            format!("{content}; move it out of the directory, or replace it with {overwrite}");
        return Err(refusal(paths, Reason::ManifestConflict, &problem));
    }

    let difference = match (
        request
            .map(|request| request.unknown_manifest)
            .unwrap_or_default(),
        &live.pod,
    ) {
        (UnknownManifest::Replace, None) => return Ok(Takeover::Overwrite),
        (UnknownManifest::Replace, Some(_)) => return Ok(Takeover::Adopt),
        (UnknownManifest::ReplaceIfSameImages, Some(pod)) if pod.images() == new_pod.images() => {
            return Ok(Takeover::Adopt);
        }
        (_, None) => "is no whole Pod".into(),
        (_, Some(pod)) => describe_difference(paths, pod, new_pod),
    };
    let problem = format!(
        "was not adopted, and {difference}. It is left alone; adopt the pod again, or replace it with {overwrite}"
    );
    Err(refusal(paths, Reason::ManifestChanged, &problem))
}

/// Whether `adopt` has read this very manifest, or an earlier install has kept it.
fn was_adopted(
    paths: &PodPaths,
    live: &ManifestFile,
    request: Option<&InstallRequest>,
) -> Result<bool> {
    Ok(
        request.is_some_and(|request| was_read_by_adopt(live, request))
            || paths.is_last_good(&live.bytes)?,
    )
}

pub fn was_read_by_adopt(live: &ManifestFile, request: &InstallRequest) -> bool {
    live.pod
        .as_ref()
        .is_some_and(|pod| request.adopted.contains(&pod.digest()))
}

fn describe_difference(paths: &PodPaths, live: &Manifest, new_pod: &Manifest) -> String {
    if live.images() != new_pod.images() {
        let [theirs, ours] =
            [live, new_pod].map(|pod| join_first_few(&Vec::from_iter(pod.images()), ", "));
        return format!("runs {theirs} where the set has {ours}");
    }
    let installed = paths
        .layout
        .example_manifest(live)
        .unwrap_or_else(|_| live.clone());
    let fields = differences(
        &installed.normalized()["spec"],
        &new_pod.normalized()["spec"],
    );
    if fields.is_empty() {
        return "has other labels or annotations than the set's pod".into();
    }
    format!(
        "differs from the set's pod at {}",
        join_first_few(&fields, ", ")
    )
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::node::test_node::{TestNode, pod, request};

    fn takeover(
        node: &TestNode,
        was_installed: bool,
        request: InstallRequest,
    ) -> Result<Takeover, Reason> {
        let marker = node.paths.installed_marker();
        std::fs::write(&marker, "").unwrap();
        if !was_installed {
            std::fs::remove_file(marker).unwrap();
        }
        decide(
            &node.paths,
            node.manifests().main_file(),
            &pod("web"),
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
    fn an_adopted_set_replaces_an_unknown_manifest_only_on_a_joining_node_with_its_images() {
        let node = TestNode::set();
        let adopted = |unknown_manifest| InstallRequest {
            unknown_manifest,
            replace_only: true,
            ..request()
        };
        let outcomes = || {
            [UnknownManifest::ReplaceIfSameImages, UnknownManifest::Leave]
                .map(|unknown| takeover(&node, false, adopted(unknown)))
        };
        assert_eq!(outcomes(), [Err(Reason::ManifestMissing); 2]);
        node.write("web-pod.yaml", &pod("web"));
        assert_eq!(
            outcomes(),
            [Ok(Takeover::Adopt), Err(Reason::ManifestChanged)]
        );
        let newer = pod("web").edit(|pod| pod["spec"]["containers"][0]["image"] = "newer".into());
        node.write("web-pod.yaml", &newer.unwrap());
        assert_eq!(outcomes(), [Err(Reason::ManifestChanged); 2]);
    }

    #[test]
    fn a_hand_over_that_was_interrupted_is_finished() {
        let node = TestNode::set();
        let replacing = || InstallRequest {
            replace_only: true,
            ..request()
        };
        node.paths
            .set_last_good(&node.paths.back_up("web-pod.yaml", b"").unwrap())
            .unwrap();
        assert_eq!(takeover(&node, false, replacing()), Ok(Takeover::Routine));
        assert_eq!(
            takeover(&node, true, replacing()),
            Err(Reason::ManifestMissing)
        );
    }

    #[test]
    fn a_link_that_cannot_be_followed_is_not_replaced() {
        let node = TestNode::set();
        std::os::unix::fs::symlink("/not/mounted/web.yaml", node.paths.live_manifest()).unwrap();
        assert_eq!(
            takeover(&node, false, request()),
            Err(Reason::ManifestConflict)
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
