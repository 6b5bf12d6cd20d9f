//! What a dry run prints.

use super::bundle::Bundle;
use super::commit::is_beside_inputs;
use crate::Result;
use crate::node::certs::CertChanges;
use crate::node::tree::{FileChange, input_dir};
use crate::node::{ManifestChange, ManifestDir, PodPaths};

/// Names each path that would change. It shows no content, which may be secret.
pub fn describe(
    paths: &PodPaths,
    bundle: &Bundle,
    change: &ManifestChange,
    manifests: &ManifestDir,
    certs: Option<&CertChanges>,
) -> Result<String> {
    let written = |exists: bool| {
        if exists {
            FileChange::Modified
        } else {
            FileChange::Added
        }
    };
    let live_dir = manifests
        .main_pod()
        .and_then(|pod| paths.revision_dir_of(pod));
    let compared_dir = paths
        .resource_dir
        .join(&live_dir.as_ref().unwrap_or(&bundle.dir).name);
    let mut changes = Vec::new();
    for (change, path) in bundle.files.changes(&compared_dir, is_beside_inputs)? {
        changes.push((change, paths.resource_dir.join(&bundle.dir.name).join(path)));
    }
    if let Some(CertChanges { dir, outdated }) = certs {
        for (input, files) in outdated {
            let path = dir.join(input_dir(input));
            changes.push((
                if files.is_some() {
                    written(path.exists())
                } else {
                    FileChange::Removed
                },
                path,
            ));
        }
    }
    for (name, _) in &change.write {
        changes.push((
            written(manifests.get(name).is_some()),
            paths.manifest_dir.join(name),
        ));
    }
    for name in &change.remove {
        changes.push((FileChange::Removed, paths.manifest_dir.join(name)));
    }

    let mut text = String::new();
    for (change, path) in changes {
        let sign = match change {
            FileChange::Added => '+',
            FileChange::Modified => '~',
            FileChange::Removed => '-',
        };
        text += &format!("{sign} {}\n", path.display().to_string().escape_debug());
    }
    Ok(text)
}
