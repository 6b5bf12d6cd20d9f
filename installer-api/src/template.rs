//! How a pod template's `configMap` and `secret` volumes become files on the node.
//!
//! A static pod may not refer to API objects, so every other reference is refused.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use serde::Deserialize;
use serde_json::{Value, json};

use crate::input::{Content, Input, Kind};
use crate::manifest::{Manifest, ManifestError, items};
use crate::names;

/// The most ConfigMaps and Secrets that one template may mount.
const MAX_INPUTS: usize = 1000;

/// A volume that is filled from an input.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Volume {
    /// The volume's name, which is also its folder's.
    pub name: String,
    /// Where its files come from.
    pub input: Input,
    field: String,
    items: Vec<Item>,
    default_mode: u32,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
struct Source {
    name: Option<String>,
    secret_name: Option<String>,
    items: Option<Vec<Item>>,
    default_mode: Option<u32>,
    optional: Option<bool>,
}

#[derive(Clone, Debug, PartialEq, Eq, Deserialize)]
#[serde(deny_unknown_fields)]
struct Item {
    key: String,
    path: String,
    mode: Option<u32>,
}

impl Volume {
    fn parse(field: String, name: &Value, kind: Kind, source: &Value) -> Result<Self, ManifestError> {
        let wrong = |problem: String| ManifestError::field(&field, problem);
        let source = Source::deserialize(source).map_err(|error| wrong(error.to_string()))?;
        let object = match kind {
            Kind::ConfigMap => source.name.ok_or("name"),
            Kind::Secret => source.secret_name.ok_or("secretName"),
        };
        let object = names::object_name(&object.map_err(|key| wrong(format!("{key} is required")))?).map_err(wrong)?;
        if kind == Kind::ConfigMap && matches!(object.as_str(), "pod" | "revision-status") {
            return Err(wrong(format!("the name {object:?} is taken by the revision's own ConfigMap; rename yours")));
        }
        let items = source.items.unwrap_or_default();
        if items.iter().map(|item| item.mode).chain([source.default_mode]).flatten().any(|mode| mode > 0o777) {
            return Err(wrong("a mode must be between 0 and 0777; write it with its leading zero".into()));
        }
        for (index, item) in items.iter().enumerate() {
            let wrong = |problem| ManifestError::field(format!("{field}.items[{index}].path"), problem);
            let mut parts = item.path.split('/').filter(|part| *part != ".").peekable();
            if parts.peek().is_none() || parts.any(|part| names::file_name(part).is_err()) {
                return Err(wrong("must be a relative path to a file, with no '..'"));
            }
            let (path, mut earlier) = (plain(&item.path), items[..index].iter().map(|other| plain(&other.path)));
            if earlier.any(|other| other.starts_with(&path) || path.starts_with(&other)) {
                return Err(wrong("clashes with an earlier item's path; give each file its own"));
            }
        }
        Ok(Self {
            name: names::object_name(name.as_str().unwrap_or_default()).map_err(wrong)?,
            input: Input { kind, name: object, optional: source.optional.unwrap_or(false) },
            default_mode: source.default_mode.unwrap_or(0o644),
            items,
            field,
        })
    }

    /// The volume's files, each with its mode, given what the input holds.
    pub fn files<'a>(&self, content: Option<&'a Content>) -> Result<BTreeMap<PathBuf, (&'a [u8], u32)>, ManifestError> {
        let keys = content.map(Content::files).unwrap_or_default();
        let wrong = |problem: String| ManifestError::field(&self.field, problem);
        if self.items.is_empty() {
            let file = |(key, bytes)| Ok((names::file_name(key).map_err(wrong)?.into(), (bytes, self.default_mode)));
            return keys.into_iter().map(file).collect();
        }
        let mut files = BTreeMap::new();
        for item in &self.items {
            match keys.get(item.key.as_str()) {
                Some(bytes) => drop(files.insert(plain(&item.path), (*bytes, item.mode.unwrap_or(self.default_mode)))),
                None if self.input.optional => {}
                None => {
                    return Err(wrong(format!("{} has no key {:?}; add it, or drop the item", self.input, item.key)));
                }
            }
        }
        Ok(files)
    }
}

fn plain(path: &str) -> PathBuf {
    path.split('/').filter(|part| *part != ".").collect()
}

/// The volumes of `pod` that are filled from inputs.
pub fn volumes(pod: &Manifest) -> Result<Vec<Volume>, ManifestError> {
    let mut volumes = Vec::new();
    for (index, volume) in items(&pod.spec()["volumes"]).iter().enumerate() {
        for (key, kind) in [("configMap", Kind::ConfigMap), ("secret", Kind::Secret)] {
            if !volume[key].is_null() {
                let field = format!("spec.volumes[{index}].{key}");
                if volume.as_object().is_some_and(|fields| fields.values().filter(|field| !field.is_null()).count() > 2)
                {
                    return Err(ManifestError::field(field, "must be the only field beside the volume's name"));
                }
                volumes.push(Volume::parse(field, &volume["name"], kind, &volume[key])?);
            }
        }
    }
    if volumes.len() > MAX_INPUTS {
        return Err(ManifestError::field("spec.volumes", format!("may mount at most {MAX_INPUTS} inputs; merge some")));
    }
    Ok(volumes)
}

/// The objects that `volumes` read, each once.
pub fn inputs(volumes: &[Volume]) -> Vec<Input> {
    Input::distinct(volumes.iter().map(|volume| volume.input.clone()))
}

/// `pod` as the kubelet will see it: each of `volumes` is mounted read-only from its folder below `folder`.
pub fn mount(pod: Manifest, volumes: &[Volume], folder: &Path) -> Result<Manifest, ManifestError> {
    fn each<'a>(parent: &'a mut Value, list: &str) -> impl Iterator<Item = &'a mut Value> + use<'a> {
        parent.get_mut(list).and_then(Value::as_array_mut).into_iter().flatten()
    }
    let find = |entry: &Value| volumes.iter().find(|volume| entry["name"] == volume.name);
    let pod = pod.edit(|pod| {
        for entry in each(&mut pod["spec"], "volumes") {
            if let Some(Volume { name, .. }) = find(entry) {
                let path = folder.join(name).display().to_string();
                *entry = json!({ "name": name, "hostPath": { "path": path, "type": "Directory" } });
            }
        }
        for list in ["initContainers", "containers"] {
            for container in each(&mut pod["spec"], list) {
                for mount in each(container, "volumeMounts").filter(|mount| find(mount).is_some()) {
                    mount["readOnly"] = true.into();
                }
                // So that status can give a crashing container's last words.
                if container["terminationMessagePolicy"].is_null() {
                    container["terminationMessagePolicy"] = "FallbackToLogsOnError".into();
                }
            }
        }
    })?;
    refuse_references(&pod)?;
    Ok(pod)
}

/// Replaces library-go's placeholders, in its order. A set's text is never passed through this.
pub fn fill_placeholders(text: &str, revision: crate::Revision, node: &str) -> String {
    text.replace("REVISION", &revision.to_string())
        .replace("NODE_NAME", node)
        .replace("NODE_ENVVAR_NAME", &node.replace(['-', '.'], "_"))
}

/// Refuses a pod that refers to API objects. From 1.34 the kubelet would not run it.
pub(crate) fn refuse_references(pod: &Manifest) -> Result<(), ManifestError> {
    const AS_VOLUME: &str = "mount it as a set's configMap or secret volume, and read the file";
    let refuse = |path: String, value: &Value, instead: &str| {
        if value.is_null() || *value == "" || *value == json!([]) {
            return Ok(());
        }
        Err(ManifestError::field(path, format!("a static pod may not refer to API objects; {instead}")))
    };
    let spec = pod.spec();
    for (field, instead) in [
        ("serviceAccountName", "mount a kubeconfig from a secret or hostPath volume"),
        ("serviceAccount", "mount a kubeconfig from a secret or hostPath volume"),
        ("imagePullSecrets", "give the node's container runtime the registry's credentials"),
        ("resourceClaims", "request the device under resources.limits"),
    ] {
        refuse(format!("spec.{field}"), &spec[field], instead)?;
    }
    for (path, container) in pod.containers() {
        refuse(format!("{path}.envFrom"), &container["envFrom"], AS_VOLUME)?;
        for (index, variable) in items(&container["env"]).iter().enumerate() {
            for field in ["configMapKeyRef", "secretKeyRef"] {
                refuse(format!("{path}.env[{index}].valueFrom.{field}"), &variable["valueFrom"][field], AS_VOLUME)?;
            }
        }
    }
    for (index, volume) in items(&spec["volumes"]).iter().enumerate() {
        let path = format!("spec.volumes[{index}]");
        for field in ["configMap", "secret"] {
            refuse(format!("{path}.{field}"), &volume[field], "mount its files from a hostPath volume")?;
        }
        for field in ["persistentVolumeClaim", "ephemeral", "csi", "glusterfs", "azureFile"] {
            refuse(format!("{path}.{field}"), &volume[field], "use a hostPath or emptyDir volume")?;
        }
        for (field, source) in volume.as_object().into_iter().flatten() {
            refuse(format!("{path}.{field}.secretRef"), &source["secretRef"], "use a hostPath volume")?;
        }
        for (index, source) in items(&volume["projected"]["sources"]).iter().enumerate() {
            for (field, value) in source.as_object().into_iter().flatten().filter(|(field, _)| *field != "downwardAPI")
            {
                refuse(format!("{path}.projected.sources[{index}].{field}"), value, AS_VOLUME)?;
            }
        }
    }
    Ok(())
}
