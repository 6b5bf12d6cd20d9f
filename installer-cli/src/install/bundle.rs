//! Turns a revision's inputs into its files and manifests. Nothing here touches the disk.

use std::borrow::Cow;
use std::collections::BTreeMap;
use std::path::Path;

use installer_api::args::InstallArgs;
use installer_api::input::{Content, Kind};
use installer_api::manifest::{Manifest, ManifestError};
use installer_api::names::{self, POD_KEY, annotation};
use installer_api::report::{Reason, Report};
use installer_api::template;
use installer_api::text::short_hash;

use crate::certs::folder_of;
use crate::disk::Result;
use crate::fetch::Fetched;
use crate::site::Site;
use crate::tree::Tree;

/// One revision, as it will be on the node.
pub struct Bundle<'a> {
    pub folder: String,
    pub files: Tree<'a>,
    pub main: Manifest,
    /// Further pods, by file name.
    pub extras: Vec<(String, Manifest)>,
}

/// Names the key of the pod's ConfigMap in a manifest's error.
pub fn invalid(args: &InstallArgs, key: &str) -> impl Fn(ManifestError) -> Report {
    let place = format!("{key} of configmap/{}-{}", args.pod, args.revision);
    move |error| Report::new(Reason::InvalidManifest, format!("{place}: {error}"))
}

/// The manifest under `key` of the pod's ConfigMap.
pub fn manifest(args: &InstallArgs, pod: &Content, key: &str) -> Result<Manifest> {
    let bytes =
        value(args, pod, key).ok_or_else(|| invalid(args, key)(ManifestError::field("data", "has no such key")))?;
    Manifest::parse(&bytes).map_err(invalid(args, key))
}

/// One key's bytes. Placeholders are replaced only in a ConfigMap's text, and never for a set.
fn value<'a>(args: &InstallArgs, content: &'a Content, key: &str) -> Option<Cow<'a, [u8]>> {
    let Some(text) = content.text.get(key) else { return Some(content.binary.get(key)?.0.as_slice().into()) };
    if args.set.is_some() || !(text.contains("REVISION") || text.contains("NODE_")) {
        return Some(text.as_bytes().into());
    }
    Some(template::fill_placeholders(text, args.revision, &args.node_name).into_bytes().into())
}

/// Adds one object's keys below `folder`, with library-go's modes.
pub fn add_object<'a>(
    tree: &mut Tree<'a>,
    folder: &Path,
    args: &InstallArgs,
    kind: Kind,
    content: &'a Content,
) -> Result<()> {
    tree.add_folder(folder);
    for key in content.files().into_keys() {
        let mode = match (key.ends_with(".sh"), kind) {
            (true, Kind::ConfigMap) => 0o755,
            (true, Kind::Secret) => 0o700,
            (false, _) => 0o600,
        };
        tree.add_key(folder, key, value(args, content, key).unwrap_or_default(), mode)?;
    }
    Ok(())
}

impl<'a> Bundle<'a> {
    /// library-go's layout: a folder for each object, and a manifest for each key that ends in `-pod.yaml`.
    pub fn of_lists(args: &InstallArgs, site: &Site, pod: &Content, inputs: &'a Fetched) -> Result<Self> {
        let mut files = Tree::default();
        for (input, content) in inputs {
            if let Some(content) = content {
                add_object(&mut files, &folder_of(input), args, input.kind, content)?;
            }
        }
        let main = manifest(args, pod, POD_KEY)?;
        let mut extras: Vec<(String, Manifest)> = Vec::new();
        let mut keys_by_pod = BTreeMap::from([(main.full_name(), POD_KEY)]);
        for key in pod.files().into_keys().filter(|key| names::is_pod_file(key)) {
            let wrong = |problem: String| invalid(args, key)(ManifestError::field("key", problem));
            let (name, extra) = (names::manifest_name(key).map_err(wrong)?, manifest(args, pod, key)?);
            if name == site.manifest_name || name == site.copy_name() {
                return Err(wrong(format!("{POD_KEY} is written to the same file; rename this key")));
            }
            if let Some(twin) = keys_by_pod.insert(extra.full_name(), key) {
                return Err(wrong(format!("{twin} names the same pod, {}; rename one", extra.full_name())));
            }
            extra.check().map_err(invalid(args, key))?;
            extras.push((name, extra));
        }
        Ok(Self { folder: format!("{}-{}", site.stem, args.revision), files, main, extras })
    }

    /// A set's layout: a folder for each volume, which the pod mounts from there.
    pub fn of_template(args: &InstallArgs, site: &Site, pod: Manifest, inputs: &'a Fetched) -> Result<Self> {
        let invalid = invalid(args, POD_KEY);
        let volumes = template::volumes(&pod).map_err(&invalid)?;
        let mut files = Tree::default();
        // The kubelet applies no fsGroup to a hostPath, so do as it would for the original volume.
        files.group = pod.spec()["securityContext"]["fsGroup"].as_u64().and_then(|group| group.try_into().ok());
        let readable = if files.group.is_some() { 0o440 } else { 0 };
        for volume in &volumes {
            let source = inputs.iter().find(|(input, _)| input.is_same_object(&volume.input));
            let content = source.and_then(|(_, content)| content.as_ref());
            let folder = Path::new("volumes").join(&volume.name);
            files.add_folder(&folder);
            for (path, (bytes, mode)) in volume.files(content).map_err(&invalid)? {
                files.add_file(folder.join(path), bytes, mode | readable);
            }
        }
        let folder = format!("{}-{}-{}", site.stem, args.revision, fingerprint(&pod, inputs));
        let mut main =
            template::mount(pod, &volumes, &site.resource_dir.join(&folder).join("volumes")).map_err(invalid)?;
        main.label(names::REVISION_LABEL, args.revision);
        main.label(names::SET_LABEL, site.pod_name());
        Ok(Self { folder, files, main, extras: Vec::new() })
    }

    /// Carries over what kubeadm noted about this node, which a template shared by all nodes cannot hold.
    pub fn keep_kubeadm_annotations(&mut self, live: &Manifest) {
        for (key, value) in live.value()["metadata"]["annotations"].as_object().into_iter().flatten() {
            if let Some(value) = value
                .as_str()
                .filter(|_| key.starts_with(annotation::KUBEADM_PREFIX) && self.main.annotation(key).is_none())
            {
                self.main.annotate(key, value);
            }
        }
    }

    /// Every manifest by its live file name, the main one last, marked with where it came from.
    pub fn manifests(&self, site: &Site, monitored: bool) -> Vec<(String, Manifest)> {
        let mut manifests = self.extras.clone();
        manifests.push((site.manifest_name.clone(), self.main.clone()));
        for (_, pod) in &mut manifests {
            // A template copied from a live manifest would bring that one's marks along.
            pod.drop_annotations(names::is_mark);
            pod.annotate(annotation::FOLDER, &self.folder);
            if monitored {
                pod.annotate(annotation::MONITORED, true);
            }
            if let Some(owner) = &site.owner {
                pod.annotate(annotation::OWNER, owner);
            }
        }
        manifests
    }
}

/// Tells apart revisions that share a number. The folder's name shows in the mirror pod, where a
/// hash of a Secret's content could be guessed at, so an input counts by its identity and version.
fn fingerprint(pod: &Manifest, inputs: &Fetched) -> String {
    let versions = inputs.iter().filter_map(|(_, content)| content.as_ref()).map(|content| &content.metadata);
    let versions: Vec<_> = versions.map(|object| (&object.uid, &object.resource_version)).collect();
    short_hash(serde_json::json!([pod.digest(), versions]).to_string().as_bytes())
}
