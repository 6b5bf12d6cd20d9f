//! `uninstall`: taking a set off a node, with or without its pod.

use std::path::Path;

use installer_api::protocol::{
    Layout, Report, UNMANAGED, UninstallArgs, UninstallMode, annotation,
};
use installer_api::resource::Reason;
use installer_api::text;

use crate::node::{Author, ManifestChange, ManifestDir, PodPaths, disk, original};
use crate::{Result, prune, termination_message};

/// Manifests that the set neither wrote nor adopted stay, and so do the backups of those that it replaced.
pub async fn run(args: &UninstallArgs, termination_log: &Path) -> Result<String> {
    let layout = Layout::set(&args.namespace, &args.set);
    let paths = PodPaths::new(layout, &args.resource_dir, &args.pod_manifest_dir)?;
    let _lock = paths.lock().await?;
    let recorded_name =
        disk::read(&paths.installed_marker())?.and_then(|name| String::from_utf8(name).ok());
    let manifest_name = args
        .manifest_name
        .clone()
        .or(recorded_name.filter(|name| text::manifest_name(name).is_ok()));
    let paths = PodPaths {
        layout: paths.layout.with_manifest_name(manifest_name.as_deref()),
        ..paths
    };

    let manifests = ManifestDir::read(&paths)?;
    let original = original::read(&paths)?;
    let default_mode = if original::exists(&paths)? {
        UninstallMode::Keep
    } else {
        UninstallMode::Remove
    };
    let mode = args.mode.unwrap_or(default_mode);

    let mut change = ManifestChange::new(Vec::new(), &manifests);
    change.remove.retain(|name| name != paths.manifest_name());
    let live = manifests.main_file();
    let is_written =
        live.is_some_and(|file| matches!(file.author, Author::Installer | Author::Edited));
    let is_adopted = live.is_some_and(|file| Some(&file.bytes) == original.as_ref());
    if mode == UninstallMode::Remove && (is_written || is_adopted) {
        change.remove.push(paths.manifest_name().into());
    }
    let change = change.stage(&paths, &manifests, "")?;
    change.back_up_unmanaged()?;
    change.publish()?;

    let outcome = match (mode, live, original) {
        (UninstallMode::Remove, ..) => "its pod is removed",
        (UninstallMode::Restore, Some(live), Some(original)) if is_written && !is_adopted => {
            if live.author == Author::Edited {
                paths.back_up(paths.manifest_name(), &live.bytes)?;
            }
            paths.stage(&paths.live_manifest(), &original)?.publish()?;
            "the manifest that it adopted is back"
        }
        _ => {
            let digest = manifests
                .main_pod()
                .and_then(|pod| pod.annotation(annotation::DIGEST));
            termination_message::write(
                termination_log,
                &Report::new(Reason::Unchanged, digest.unwrap_or(UNMANAGED)),
            )
            .ok();
            "its pod goes on running"
        }
    };
    remove_files(&paths)?;
    Ok(format!(
        "Uninstalled {}; {outcome}.\n",
        paths.display_name()
    ))
}

/// Removes what the live manifest does not need.
fn remove_files(paths: &PodPaths) -> Result<()> {
    for path in [
        paths.last_good_link(),
        paths.failed_output(),
        paths.old_listeners(),
        paths.monitor_record(),
    ] {
        disk::remove(&path)?;
    }
    let live = disk::read(&paths.live_manifest())?;
    let text = String::from_utf8_lossy(live.as_deref().unwrap_or_default());
    prune::remove_revisions(paths, None, |_| true)?;
    // An annotation names the pod's directory even if the pod mounts nothing from it.
    for dir in paths.revision_dirs()? {
        let is_live = text.contains(&format!("\"{}\"", dir.name));
        let path = paths.resource_dir.join(&dir.name);
        if is_live && !path.join("volumes").exists() {
            disk::remove(&path)?;
        }
    }
    for (name, _) in disk::list(&paths.backup_dir())? {
        let backup = paths.backup_dir().join(name);
        if disk::read(&backup)? == live {
            disk::remove(&backup)?;
        }
    }
    // While its target stays, the link does too, since a release can be called off.
    if !paths.adopted_link().exists() {
        disk::remove(&paths.adopted_link())?;
    }
    disk::remove(&paths.installed_marker())?;
    disk::remove(&paths.lock_file())?;
    // These fail if anything is left in them, which is then meant to stay.
    std::fs::remove_dir(paths.backup_dir()).ok();
    std::fs::remove_dir(&paths.resource_dir).ok();
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::node::test_node::{TestNode, pod};

    /// A node whose set has been installed twice, over `original` if that is given.
    async fn uninstall(original: Option<&str>, mode: Option<UninstallMode>) -> (TestNode, Vec<u8>) {
        let node = TestNode::set();
        if let Some(original) = original {
            node.paths
                .back_up("web-pod.yaml", original.as_bytes())
                .unwrap();
        }
        node.install(1, pod("web"));
        let installed = std::fs::read(node.install(2, pod("web"))).unwrap();
        let args = UninstallArgs {
            set: "web".into(),
            namespace: "demo".into(),
            mode,
            resource_dir: node.paths.resource_dir.clone(),
            pod_manifest_dir: node.paths.manifest_dir.clone(),
            manifest_name: None,
        };
        run(&args, "/no/such/file".as_ref()).await.unwrap();
        (node, installed)
    }

    #[tokio::test]
    async fn an_adopted_pod_is_given_back_and_any_other_is_removed() {
        let original = format!("# by hand\n{}", pod("web").value());
        let live = |node: &TestNode| std::fs::read(node.paths.live_manifest()).ok();

        let (node, _) = uninstall(None, None).await;
        assert!(live(&node).is_none() && !node.paths.resource_dir.exists());

        let (node, installed) = uninstall(Some(&original), None).await;
        assert_eq!(live(&node), Some(installed));
        assert!(node.revisions().is_empty() && node.paths.backup_dir().exists());

        let (node, _) = uninstall(Some(&original), Some(UninstallMode::Restore)).await;
        assert_eq!(live(&node), Some(original.into_bytes()));
        assert!(!node.paths.resource_dir.exists());
    }
}
