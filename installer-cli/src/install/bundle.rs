//! Turns a revision's inputs into its files and manifests. Nothing here changes the node.

use std::collections::BTreeMap;
use std::path::Path;

use installer_api::manifest::{
    Content, Input, Manifest, ManifestError, Values, Volume, substitute,
};
use installer_api::protocol::names::{self, POD_KEY, REDEPLOY_KEY, VARIABLES_KEY};
use installer_api::protocol::{InstallArgs, Report, annotation};
use installer_api::resource::Reason;
use installer_api::text::{manifest_name, short_hash};

use crate::Result;

use crate::node::tree::{FileFormat, Tree, input_dir};
use crate::node::{PodPaths, RevisionDir};

/// A revision's copy of the pod's ConfigMap.
pub struct PodConfigMap<'a> {
    pub args: &'a InstallArgs,
    pub paths: &'a PodPaths,
    pub content: Content,
}

impl PodConfigMap<'_> {
    pub fn file_format(&self) -> FileFormat<'_> {
        FileFormat::Installer {
            layout: &self.paths.layout,
            revision: self.args.revision,
            node: &self.args.node_name,
        }
    }

    /// The manifest under `key`.
    pub fn manifest(&self, key: &str) -> Result<Manifest> {
        let Some(bytes) = self.file_format().bytes(&self.content, key) else {
            return Err(self.invalid(key, ManifestError::field("data", "has no such key")));
        };
        Manifest::parse(&bytes).map_err(|error| self.invalid(key, error))
    }

    /// Names the ConfigMap and the key in a manifest's error.
    pub fn invalid(&self, key: &str, error: ManifestError) -> Report {
        let message = format!(
            "{key} of configmap/{}-{}: {error}",
            self.paths.configmap_name, self.args.revision
        );
        Report::new(Reason::InvalidManifest, message).with_source(error)
    }

    /// The further pods, from the keys that end in `-pod.yaml`.
    fn extra_pods(&self, main: &Manifest) -> Result<Vec<(String, Manifest)>> {
        let mut pods = Vec::new();
        let mut keys_by_pod = BTreeMap::from([(main.full_name(), POD_KEY)]);
        for key in self
            .content
            .files()
            .into_keys()
            .filter(|key| names::is_pod_file(key))
        {
            let bad_key = |problem: String| self.invalid(key, ManifestError::field("key", problem));
            let name = manifest_name(key).map_err(|error| bad_key(error.to_string()))?;
            let pod = self.manifest(key)?;
            if name == self.paths.manifest_name() || name == self.paths.manifest_copy_name() {
                return Err(bad_key(format!(
                    "{POD_KEY} is written to the same file; rename this key"
                )));
            }
            if let Some(other) = keys_by_pod.insert(pod.full_name(), key) {
                return Err(bad_key(format!(
                    "{other} names the same pod, {}; rename one",
                    pod.full_name()
                )));
            }
            pod.validate().map_err(|error| self.invalid(key, error))?;
            pods.push((name, pod));
        }
        Ok(pods)
    }
}

/// A revision whose inputs are arriving.
pub struct BundleBuilder<'a> {
    configmap: &'a PodConfigMap<'a>,
    pod: Manifest,
    /// The node's values, and the volumes in whose files they are replaced.
    values: Values,
    rendered_volumes: Vec<String>,
    volumes: Vec<Volume>,
    files: Tree,
    input_uids: Vec<Option<String>>,
}

impl<'a> BundleBuilder<'a> {
    /// `pod` is the ConfigMap's `pod.yaml`.
    pub fn new(configmap: &'a PodConfigMap, pod: Manifest) -> Result<Self> {
        let layout = &configmap.paths.layout;
        let text = configmap
            .content
            .text
            .get(VARIABLES_KEY)
            .map(String::as_str);
        let variables = layout
            .variables(text)
            .map_err(|error| configmap.invalid(VARIABLES_KEY, error))?;
        let node = &configmap.args.node_name;
        let unrenderable = |error| Report::from_error(Reason::InvalidManifest, error);
        let pod = variables.render(&pod, node).map_err(unrenderable)?;
        let mut files = Tree::new(&configmap.paths.resource_dir);
        files.group = layout.file_group(&pod);
        Ok(Self {
            volumes: layout
                .volumes(&pod)
                .map_err(|error| configmap.invalid(POD_KEY, error))?,
            values: variables.values(node).map_err(unrenderable)?,
            rendered_volumes: variables.rendered_volumes,
            configmap,
            pod,
            files,
            input_uids: Vec::new(),
        })
    }

    /// Adds the files of one input. `None` is an optional one that is absent.
    pub fn add(&mut self, input: &Input, content: Option<&Content>) -> Result<()> {
        let configmap = self.configmap;
        self.input_uids
            .extend(content.map(|content| content.metadata.uid.clone()));
        let mut listed = configmap.paths.layout.listed_inputs().iter();
        if let Some(content) = content
            && listed.any(|other| other.is_same_object(input))
        {
            self.files.add_object(
                &input_dir(input),
                input.kind,
                content,
                &configmap.file_format(),
            )?;
        }

        let by_key = content.map(Content::files).unwrap_or_default();
        let group_bits = if self.files.group.is_some() { 0o440 } else { 0 };
        for volume in self
            .volumes
            .iter()
            .filter(|volume| volume.input.is_same_object(input))
        {
            let volume_dir = Path::new("volumes").join(&volume.name);
            self.files.add_dir(&volume_dir);
            let files = volume.files(&by_key.keys().copied().collect());
            for (path, (key, mode)) in files.map_err(|error| configmap.invalid(POD_KEY, error))? {
                let text = content.and_then(|content| content.text.get(key));
                let rendered = text
                    .filter(|_| self.rendered_volumes.contains(&volume.name))
                    .map(|text| substitute(text, &self.values));
                let bytes = rendered
                    .as_ref()
                    .map(String::as_bytes)
                    .or(by_key.get(key).copied());
                self.files.add_file(
                    volume_dir.join(path),
                    bytes.unwrap_or_default(),
                    mode | group_bits,
                )?;
            }
        }
        Ok(())
    }

    pub fn finish(self) -> Result<Bundle> {
        let PodConfigMap {
            args,
            paths,
            content,
        } = self.configmap;
        // This tells apart revisions that share a number. It shows in the mirror pod, where a hash of a
        // Secret's content would let anyone test guesses at it, so an input counts by its UID.
        let fingerprint = serde_json::json!([self.pod.digest(), self.input_uids]).to_string();
        let dir = paths.new_revision_dir(args.revision, &short_hash(fingerprint.as_bytes()));
        let extra_pods = self.configmap.extra_pods(&self.pod)?;
        let volumes_dir = paths.resource_dir.join(&dir.name).join("volumes");
        let main = paths
            .layout
            .mount_volumes(self.pod, args.revision, &volumes_dir);
        let reason = content
            .text
            .get(REDEPLOY_KEY)
            .filter(|_| paths.layout.rules.keeps_unchanged_pods);
        Ok(Bundle {
            dir,
            files: self.files,
            main: main.map_err(|error| self.configmap.invalid(POD_KEY, error))?,
            extra_pods,
            redeployed: reason.map(|reason| short_hash(reason.as_bytes())),
        })
    }
}

/// One revision, as it will be on the node.
pub struct Bundle {
    pub dir: RevisionDir,
    pub files: Tree,
    pub main: Manifest,
    /// Further pods, by file name.
    pub extra_pods: Vec<(String, Manifest)>,
    /// A hash of the reason for the last forced restart.
    pub redeployed: Option<String>,
}

impl Bundle {
    /// Carries over what kubeadm recorded about this node, which a template for all nodes cannot hold.
    pub fn keep_kubeadm_annotations(&mut self, live: &Manifest) {
        for (key, value) in live.value()["metadata"]["annotations"]
            .as_object()
            .into_iter()
            .flatten()
        {
            if key.starts_with(annotation::KUBEADM_PREFIX)
                && self.main.annotation(key).is_none()
                && let Some(value) = value.as_str()
            {
                self.main.set_annotation(key, value);
            }
        }
    }

    /// Every manifest by its live file name, with the main one last, annotated with where it came from.
    pub fn manifests(&self, paths: &PodPaths, is_monitored: bool) -> Vec<(String, Manifest)> {
        let mut manifests = self.extra_pods.clone();
        manifests.push((paths.manifest_name().into(), self.main.clone()));
        for (_, pod) in &mut manifests {
            // A template that was copied from a live manifest brings that install's annotations along.
            pod.drop_annotations(annotation::is_added_by_installer);
            pod.set_annotation(annotation::DIRECTORY, &self.dir.name);
            if let Some(hash) = &self.redeployed {
                pod.set_annotation(annotation::REDEPLOYED, hash);
            }
            if is_monitored {
                pod.set_annotation(annotation::MONITORED, true);
            }
            if let Some(owner) = paths.layout.owner() {
                pod.set_annotation(annotation::OWNER, owner);
            }
        }
        manifests
    }
}

#[cfg(test)]
mod tests {
    use clap::Parser;
    use serde_json::json;

    use super::*;
    use crate::node::test_node::{TestNode, pod};

    fn content(files: &[(&str, &str)]) -> Content {
        Content {
            text: files
                .iter()
                .map(|(key, text)| (key.to_string(), text.to_string()))
                .collect(),
            ..Content::default()
        }
    }

    /// The main manifest and the directory into which revision 3's files have been written.
    fn install(
        flags: &str,
        pod_files: &[(&str, &str)],
        node: &TestNode,
    ) -> Result<(Manifest, std::path::PathBuf)> {
        let args = InstallArgs::parse_from(
            format!("x --revision=3 --namespace=demo --pod=web-pod --node-name=a-1 {flags}")
                .split(' '),
        );
        let paths = PodPaths::new(
            args.layout(),
            &node.paths.resource_dir,
            &node.paths.manifest_dir,
        )?;
        let configmap = PodConfigMap {
            args: &args,
            paths: &paths,
            content: content(pod_files),
        };
        let mut builder = BundleBuilder::new(&configmap, configmap.manifest(POD_KEY)?)?;
        builder.add(
            &Input::config_map("config"),
            Some(&content(&[
                ("a", "REVISION on NODE_ENVVAR_NAME"),
                ("b", "$(X)"),
            ])),
        )?;
        let bundle = builder.finish()?;
        let dir = paths.resource_dir.join(&bundle.dir.name);
        bundle.files.write(&dir, 0o700)?;
        Ok((bundle.main, dir))
    }

    #[test]
    fn a_sets_volumes_become_host_paths_and_its_text_is_not_touched() {
        let node = TestNode::set();
        let pod = pod("web")
            .edit(|pod| {
                pod["spec"]["volumes"] = json!([{"name": "v", "configMap": {"name": "config"}}])
            })
            .unwrap();
        let (main, dir) =
            install("--set=web", &[(POD_KEY, &pod.value().to_string())], &node).unwrap();
        assert_eq!(
            main.spec()["volumes"][0]["hostPath"]["path"],
            dir.join("volumes/v").to_str().unwrap()
        );
        assert_eq!(
            (main.revision(), main.label(names::SET_LABEL)),
            (Some(3), Some("web"))
        );
        assert_eq!(
            std::fs::read_to_string(dir.join("volumes/v/a")).unwrap(),
            "REVISION on NODE_ENVVAR_NAME"
        );
    }

    #[test]
    fn a_nodes_values_reach_its_pod_and_only_the_rendered_volumes() {
        let volumes = ["v", "w"].map(|name| json!({"name": name, "configMap": {"name": "config"}}));
        let pod = pod("web").edit(|pod| {
            pod["spec"]["hostname"] = "$(X)".into();
            pod["spec"]["volumes"] = json!(volumes);
        });
        let variables = json!({"definitions": [{"name": "X", "byNode": {"a-1": "mine"}}], "renderedVolumes": ["v"], "fromNodes": {}});
        let files = [
            (POD_KEY, &pod.unwrap().value().to_string()[..]),
            (VARIABLES_KEY, &variables.to_string()),
        ];
        let node = TestNode::set();
        let (main, dir) = install("--set=web", &files, &node).unwrap();
        let read =
            |volume| std::fs::read_to_string(dir.join("volumes").join(volume).join("b")).unwrap();
        assert_eq!(main.spec()["hostname"], "mine");
        assert_eq!([read("v"), read("w")], ["mine", "$(X)"]);
    }

    #[test]
    fn library_gos_inputs_get_a_directory_each_with_placeholders_replaced() {
        let node = TestNode::library_go();
        let (main, dir) = install(
            "--configmaps=config",
            &[(POD_KEY, &pod("web").value().to_string())],
            &node,
        )
        .unwrap();
        assert!(main == pod("web") && dir.ends_with("web-pod-3"));
        assert_eq!(
            std::fs::read_to_string(dir.join("configmaps/config/a")).unwrap(),
            "3 on a_1"
        );
    }

    #[test]
    fn an_extra_pod_may_not_share_a_name_or_a_file_with_the_main_one() {
        let [web, db] = ["web", "db"].map(|name| pod(name).value().to_string());
        for (key, text, cause) in [
            ("copy-pod.yaml", &web, "names the same pod"),
            ("web-pod.yaml", &db, "written to the same file"),
        ] {
            let report = install(
                "--configmaps=config",
                &[(POD_KEY, &web), (key, text)],
                &TestNode::library_go(),
            )
            .unwrap_err();
            assert!(
                report.reason == Reason::InvalidManifest && report.message.contains(cause),
                "{report}"
            );
        }
    }
}
