//! Finding the static pods on a node from its disk alone.

use std::path::PathBuf;

use installer_api::protocol::{Layout, Report, names};
use installer_api::text::{canonical_number, manifest_name};

use super::{PodPaths, disk};
use crate::Result;

#[derive(clap::Args)]
pub struct NodeDirs {
    /// Where revisions are kept
    #[arg(long, default_value = names::RESOURCE_DIR, value_name = "DIR")]
    pub resource_dir: PathBuf,
    /// The kubelet's manifest directory
    #[arg(long, default_value = names::MANIFEST_DIR, value_name = "DIR")]
    pub pod_manifest_dir: PathBuf,
}

impl NodeDirs {
    /// The static pods called `name`, or all of them. There is at least one.
    pub fn find_pods(&self, name: Option<&str>) -> Result<Vec<PodPaths>> {
        let mut pods = self.all_pods()?;
        if let Some(name) = name {
            pods.retain(|pod| {
                [&pod.display_name(), pod.pod_name(), &pod.configmap_name].contains(&name)
            });
        }
        if pods.is_empty() {
            return Err(Report::installer_failed(format!(
                "{} holds no revision of {}; check --resource-dir",
                self.resource_dir.display(),
                name.unwrap_or("any static pod"),
            )));
        }
        Ok(pods)
    }

    fn all_pods(&self) -> Result<Vec<PodPaths>> {
        let mut pods: Vec<PodPaths> = Vec::new();
        for (name, file_type) in disk::list(&self.resource_dir)? {
            if !file_type.is_dir() {
                continue;
            }
            if let Some((namespace, set)) = name.split_once('_') {
                let pod = self.set(namespace, set)?;
                if !pod.revision_dirs()?.is_empty() {
                    pods.push(pod);
                }
            } else if let Some((configmap, number)) = name.rsplit_once('-')
                && canonical_number(number).is_some()
                && !pods
                    .iter()
                    .any(|pod| pod.layout.pod_input.name == configmap)
            {
                let layout = Layout::library_go(configmap, Vec::new());
                pods.push(PodPaths::new(
                    layout,
                    &self.resource_dir,
                    &self.pod_manifest_dir,
                )?);
            }
        }
        Ok(pods)
    }

    fn set(&self, namespace: &str, name: &str) -> Result<PodPaths> {
        let layout = Layout::set(namespace, name);
        let resource_dir = layout.resource_dir(&self.resource_dir);
        let mut pod = PodPaths::new(layout, &resource_dir, &self.pod_manifest_dir)?;
        if let Some(recorded) = disk::read(&pod.installed_marker())?
            && let Ok(name) = manifest_name(&String::from_utf8_lossy(&recorded))
        {
            pod.layout.manifest_name = name;
        }
        Ok(pod)
    }
}

#[cfg(test)]
mod tests {
    use crate::node::test_node::{TestNode, pod};

    #[test]
    fn a_set_is_found_by_any_of_its_names_with_its_recorded_manifest() {
        let node = TestNode::set();
        node.install(1, pod("web"));
        std::fs::write(node.paths.installed_marker(), "adopted.yaml").unwrap();
        for name in ["web", "demo/web", "web-pod"] {
            assert_eq!(
                node.dirs().find_pods(Some(name)).unwrap()[0].manifest_name(),
                "adopted.yaml"
            );
        }
        assert!(
            node.dirs()
                .find_pods(Some("db"))
                .unwrap_err()
                .message
                .contains("holds no revision of db")
        );
    }
}
