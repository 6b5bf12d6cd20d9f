//! Removing revisions from a node.

use std::num::ParseIntError;
use std::path::{Path, PathBuf};

use installer_api::Revision;
use installer_api::manifest::Manifest;
use installer_api::protocol::Layout;
use installer_api::text;

use crate::Result;
use crate::node::disk::{self, Context};
use crate::node::{ManifestDir, PodPaths, RevisionDir};

/// Removes the revision directories whose numbers are `unwanted`, except `spared` and those that a
/// manifest uses: any that the kubelet reads, or the last good one. The caller holds the lock.
pub fn remove_revisions(
    paths: &PodPaths,
    spared: Option<RevisionDir>,
    unwanted: impl Fn(Revision) -> bool,
) -> Result<()> {
    let mut to_remove = paths.revision_dirs()?;
    let in_use = dirs_in_use(paths, &to_remove)?;
    // After an etcd restore a number can have two directories, and the one that is not in use is stale.
    let is_stale = |dir: &RevisionDir| in_use.iter().any(|used| used.revision == dir.revision);
    to_remove.retain(|dir| {
        Some(dir) != spared.as_ref()
            && !in_use.contains(dir)
            && (unwanted(dir.revision) || is_stale(dir))
    });
    if to_remove.is_empty() {
        return Ok(());
    }
    // They are moved away first, so that a crash leaves no half-emptied directory that could be restored.
    let trash = paths.staging_dir()?;
    for dir in to_remove {
        let path = paths.resource_dir.join(&dir.name);
        std::fs::rename(&path, trash.path().join(&dir.name)).context("remove", &path)?;
        tracing::info!(revision = dir.revision, "pruned {}", path.display());
    }
    disk::sync(&paths.resource_dir)?;
    disk::remove(trash.path())
}

fn dirs_in_use(paths: &PodPaths, dirs: &[RevisionDir]) -> Result<Vec<RevisionDir>> {
    let last_good = paths.last_good()?;
    let mut in_use = Vec::new();
    if let Some(parent) = last_good.as_deref().and_then(Path::parent) {
        in_use.extend(
            dirs.iter()
                .filter(|dir| parent.ends_with(&dir.name))
                .cloned(),
        );
    }
    let mut manifests: Vec<Vec<u8>> = ManifestDir::read(paths)?.into_bytes().collect();
    for path in last_good.iter().chain([&paths.live_manifest()]) {
        let Some(bytes) = disk::read(path)? else {
            continue;
        };
        if let Ok(pod) = Manifest::parse(&bytes) {
            in_use.extend(paths.revision_dir_of(&pod));
        }
        manifests.push(bytes);
    }
    for bytes in manifests {
        // A manifest that was edited by hand may mount any revision, and need not even parse.
        let text = String::from_utf8_lossy(&bytes);
        for word in text.split(|c: char| !c.is_ascii_alphanumeric() && c != '-' && c != '.') {
            in_use.extend(dirs.iter().find(|dir| dir.name == word).cloned());
        }
    }
    in_use.retain(|dir| dirs.contains(dir));
    Ok(in_use)
}

/// Go's flags accept an empty item, which names nothing.
fn list_item(text: &str) -> Result<Option<Revision>, ParseIntError> {
    if text.is_empty() {
        return Ok(None);
    }
    text.trim().parse().map(Some)
}

#[derive(clap::Args)]
#[command(args_override_self = true)]
pub struct Args {
    /// Revisions above this one stay
    #[arg(long, value_parser = clap::value_parser!(i32).range(1..), value_name = "N")]
    max_eligible_revision: Revision,
    /// These revisions stay
    #[arg(long, value_delimiter = ',', value_parser = list_item, value_name = "NUMBERS")]
    protected_revisions: Vec<Option<Revision>>,
    /// Where revisions are kept
    #[arg(long, value_name = "DIR")]
    resource_dir: PathBuf,
    /// The pod's ConfigMap, which the directories are named after
    #[arg(long, value_parser = text::object_name, value_name = "NAME")]
    static_pod_name: String,
    /// The kubelet's manifest directory; the live manifest's revision stays [default: "manifests", beside --resource-dir]
    #[arg(long, value_name = "DIR")]
    pod_manifest_dir: Option<PathBuf>,
}

impl Args {
    pub async fn run(self) -> Result<String> {
        // Taking the lock would create a directory that is missing, and so hide a mistyped flag.
        std::fs::read_dir(&self.resource_dir).context("list", &self.resource_dir)?;
        let manifest_dir = self
            .pod_manifest_dir
            .unwrap_or_else(|| self.resource_dir.with_file_name("manifests"));
        let paths = PodPaths::new(
            Layout::library_go(&self.static_pod_name, Vec::new()),
            &self.resource_dir,
            &manifest_dir,
        )?;
        let _lock = paths.lock().await?;
        remove_revisions(&paths, None, |number| {
            number <= self.max_eligible_revision
                && !self.protected_revisions.contains(&Some(number))
        })?;
        Ok(String::new())
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::node::test_node::{TestNode, pod};

    fn with_four_revisions() -> TestNode {
        let node = TestNode::set();
        for revision in 1..=4 {
            let copy = node.install(revision, pod("web"));
            if revision == 2 {
                node.paths.set_last_good(&copy).unwrap();
            }
        }
        node
    }

    #[test]
    fn the_live_and_the_last_good_revision_stay() {
        let node = with_four_revisions();
        remove_revisions(&node.paths, None, |_| true).unwrap();
        assert_eq!(node.revisions(), [2, 4]);
    }

    #[test]
    fn a_revision_that_a_broken_manifest_mentions_stays() {
        let node = with_four_revisions();
        std::fs::write(
            node.paths.live_manifest(),
            "{{ path: /r/web-pod-3-0123456789abcdef/volumes",
        )
        .unwrap();
        remove_revisions(&node.paths, None, |_| true).unwrap();
        assert_eq!(node.revisions(), [2, 3]);
    }

    #[test]
    fn a_second_directory_of_a_revision_in_use_goes_even_if_its_number_is_wanted() {
        let node = with_four_revisions();
        std::fs::create_dir(node.paths.resource_dir.join("web-pod-4-ffffffffffffffff")).unwrap();
        remove_revisions(&node.paths, None, |_| false).unwrap();
        assert_eq!(node.revisions(), [1, 2, 3, 4]);
    }

    #[test]
    fn a_revision_that_a_manifest_of_another_name_uses_stays() {
        let node = with_four_revisions();
        std::fs::rename(
            node.paths.live_manifest(),
            node.paths.manifest_dir.join("earlier.yaml"),
        )
        .unwrap();
        remove_revisions(&node.paths, None, |_| true).unwrap();
        assert_eq!(node.revisions(), [2, 4]);
    }
}
