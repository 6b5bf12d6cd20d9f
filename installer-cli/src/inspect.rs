//! `inspect`: what is on this node, with no API server.

use installer_api::manifest::{Manifest, differences};
use installer_api::protocol::annotation;
use installer_api::text::{join_first_few, one_line};

use crate::Result;
use crate::node::{Author, ManifestDir, NodeDirs, PodPaths, RevisionDir, disk, read_manifest};

#[derive(clap::Args)]
pub struct Args {
    /// One static pod, as NAME or NAMESPACE/NAME [default: all]
    name: Option<String>,
    #[command(flatten)]
    dirs: NodeDirs,
}

/// A label, and what it says.
type Row = (&'static str, String);

impl Args {
    pub fn run(self) -> Result<String> {
        let mut sections = Vec::new();
        for paths in self.dirs.find_pods(self.name.as_deref())? {
            let mut section = one_line(&paths.display_name(), 400) + "\n";
            for (label, text) in rows(&paths)? {
                section += &format!("  {label:<11}{}\n", one_line(&text, 2000));
            }
            sections.push(section);
        }
        Ok(sections.join("\n"))
    }
}

fn rows(paths: &PodPaths) -> Result<Vec<Row>> {
    let manifests = ManifestDir::read(paths)?;
    let pod = manifests.main_pod();
    let live_dir = pod.and_then(|pod| paths.revision_dir_of(pod));
    let live = match &live_dir {
        Some(dir) => format!("revision {}", dir.revision),
        None if manifests.main_file().is_none() => "none; the file is missing".into(),
        None if pod.is_none() => "none; the file is not a valid Pod".into(),
        None => "a manifest from no revision".into(),
    };
    let mut rows = vec![
        ("Manifest:", paths.live_manifest().display().to_string()),
        ("Live:", live),
    ];
    if let Some(pod) = pod
        && let Some(failed) = pod.annotation(annotation::FALLBACK_FOR)
    {
        let cause = pod
            .annotation(annotation::FALLBACK_MESSAGE)
            .unwrap_or_default();
        rows.push(("Fallback:", format!("from revision {failed}: {cause}")));
    }
    let installed = match live_dir.as_ref().or(paths.revision_dirs()?.last()) {
        Some(dir) => read_manifest(&paths.manifest_copy(dir))?,
        None => None,
    };
    rows.extend(edits_and_conflicts(paths, &manifests, installed.as_ref()));
    rows.extend(files_on_disk(paths, live_dir.as_ref())?);
    Ok(rows)
}

/// `installed` is the manifest as the installer last wrote it.
fn edits_and_conflicts(
    paths: &PodPaths,
    manifests: &ManifestDir,
    installed: Option<&Manifest>,
) -> Vec<Row> {
    let mut rows = Vec::new();
    let author = manifests.main_file().map(|file| &file.author);
    match (author, manifests.main_pod(), installed) {
        (Some(Author::OtherSet(other)), ..) => rows.push((
            "Conflict:",
            format!("the manifest belongs to the set {other}"),
        )),
        (Some(Author::Edited | Author::Unmanaged), Some(pod), Some(installed)) => {
            let mut fields = differences(installed.value(), pod.value());
            fields.retain(|field| !field.contains("staticpod.dev/"));
            rows.push((
                "Edited:",
                format!(
                    "changed since it was installed, at {}",
                    join_first_few(&fields, ", ")
                ),
            ));
        }
        _ => {}
    }
    if let Some(pod) = manifests.main_pod().or(installed) {
        for duplicate in manifests
            .naming(&pod.full_name())
            .filter(|name| *name != paths.manifest_name())
        {
            let path = paths.manifest_dir.join(duplicate);
            rows.push((
                "Conflict:",
                format!(
                    "{} names the same pod; move it out of the directory",
                    path.display()
                ),
            ));
        }
    }
    rows
}

fn files_on_disk(paths: &PodPaths, live_dir: Option<&RevisionDir>) -> Result<Vec<Row>> {
    let last_good = paths.last_good()?;
    let last_good_label = |manifest| {
        if last_good == Some(manifest) {
            " (last good)"
        } else {
            ""
        }
    };
    let mut rows = Vec::new();
    for dir in paths.revision_dirs()? {
        let live_label = if live_dir == Some(&dir) {
            " (live)"
        } else {
            ""
        };
        let good_label = last_good_label(paths.manifest_copy(&dir));
        rows.push((
            "On disk:",
            format!(
                "revision {} in {}{live_label}{good_label}",
                dir.revision, dir.name
            ),
        ));
    }
    for (name, _) in disk::list(&paths.backup_dir())? {
        if name.ends_with(paths.manifest_name()) {
            let path = paths.backup_dir().join(name);
            rows.push((
                "Kept:",
                format!("{}{}", path.display(), last_good_label(path.clone())),
            ));
        }
    }
    Ok(rows)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::node::test_node::{TestNode, pod};

    #[test]
    fn it_shows_edits_conflicts_and_the_role_of_each_revision() {
        let node = TestNode::set();
        node.paths
            .set_last_good(&node.install(1, pod("web")))
            .unwrap();
        node.install(2, pod("web"));
        node.edit_live_manifest();
        node.write("web.bak", &pod("web"));
        let output = Args {
            name: None,
            dirs: node.dirs(),
        }
        .run()
        .unwrap();
        for text in [
            "Live:      revision 2",
            "at spec.hostname",
            "web.bak names the same pod",
            "1-0123456789abcdef (last good)",
            "(live)",
        ] {
            assert!(output.contains(text), "{output}");
        }
    }
}
