//! How a pod template's `configMap` and `secret` volumes become files on the node.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};

use serde::Deserialize;
use serde_json::{Value, json};

use super::{Input, InputKind, Manifest, ManifestError, items, items_mut, references};
use crate::text::{file_name, object_name};

/// The most ConfigMaps and Secrets that one template may mount.
const MAX_INPUTS: usize = 1000;

/// A volume that is filled from an input.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Volume {
    /// The volume's name, which is also its directory's.
    pub name: String,
    /// Where its files come from.
    pub input: Input,
    field: String,
    items: Vec<Item>,
    default_mode: u32,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
struct VolumeSource {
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
    /// The volumes of `pod` that are filled from inputs.
    pub fn all_of(pod: &Manifest) -> Result<Vec<Self>, ManifestError> {
        let mut volumes = Vec::new();
        for (index, volume) in items(&pod.spec()["volumes"]).iter().enumerate() {
            for (key, kind) in [
                ("configMap", InputKind::ConfigMap),
                ("secret", InputKind::Secret),
            ] {
                if volume[key].is_null() {
                    continue;
                }
                let field = format!("spec.volumes[{index}].{key}");
                let fields = volume.as_object().into_iter().flatten();
                if fields.filter(|(_, value)| !value.is_null()).count() > 2 {
                    return Err(ManifestError::field(
                        field,
                        "must be the only field beside the volume's name",
                    ));
                }
                volumes.push(Self::parse(field, &volume["name"], kind, &volume[key])?);
            }
        }
        if volumes.len() > MAX_INPUTS {
            return Err(ManifestError::field(
                "spec.volumes",
                format!("may mount at most {MAX_INPUTS} inputs; merge some"),
            ));
        }
        Ok(volumes)
    }

    fn parse(
        field: String,
        name: &Value,
        kind: InputKind,
        source: &Value,
    ) -> Result<Self, ManifestError> {
        let wrong = |problem: String| ManifestError::field(&field, problem);
        let source = VolumeSource::deserialize(source).map_err(|error| wrong(error.to_string()))?;
        let object = match kind {
            InputKind::ConfigMap => source.name.ok_or("name"),
            InputKind::Secret => source.secret_name.ok_or("secretName"),
        };
        let object = object.map_err(|key| wrong(format!("{key} is required")))?;
        let object = object_name(&object).map_err(|error| wrong(error.to_string()))?;
        if kind == InputKind::ConfigMap && matches!(object.as_str(), "pod" | "revision-status") {
            return Err(wrong(format!(
                "the name {object:?} is taken by the revision's own ConfigMap; rename yours"
            )));
        }
        let items = source.items.unwrap_or_default();
        if items
            .iter()
            .map(|item| item.mode)
            .chain([source.default_mode])
            .flatten()
            .any(|mode| mode > 0o777)
        {
            return Err(wrong(
                "a mode must be between 0 and 0777; write it with its leading zero".into(),
            ));
        }
        for (index, item) in items.iter().enumerate() {
            let wrong =
                |problem| ManifestError::field(format!("{field}.items[{index}].path"), problem);
            let mut parts = item.path.split('/').filter(|part| *part != ".").peekable();
            if parts.peek().is_none() || parts.any(|part| file_name(part).is_err()) {
                return Err(wrong("must be a relative path to a file, with no '..'"));
            }
            let path = normalize(&item.path);
            let mut earlier = items[..index].iter().map(|other| normalize(&other.path));
            if earlier.any(|other| other.starts_with(&path) || path.starts_with(&other)) {
                return Err(wrong(
                    "clashes with an earlier item's path; give each file its own",
                ));
            }
        }
        Ok(Self {
            name: object_name(name.as_str().unwrap_or_default())
                .map_err(|error| wrong(error.to_string()))?,
            input: Input {
                kind,
                name: object,
                optional: source.optional.unwrap_or(false),
            },
            default_mode: source.default_mode.unwrap_or(0o644),
            items,
            field,
        })
    }

    /// The volume's files, given the keys that its input has. Each has the key that fills it, and its mode.
    pub fn files<'a>(
        &self,
        keys: &BTreeSet<&'a str>,
    ) -> Result<BTreeMap<PathBuf, (&'a str, u32)>, ManifestError> {
        let wrong = |problem: String| ManifestError::field(&self.field, problem);
        let mut files = BTreeMap::new();
        if self.items.is_empty() {
            for key in keys {
                let name = file_name(key).map_err(|error| wrong(error.to_string()))?;
                files.insert(name.into(), (*key, self.default_mode));
            }
            return Ok(files);
        }
        for item in &self.items {
            match keys.get(item.key.as_str()) {
                Some(key) => {
                    files.insert(
                        normalize(&item.path),
                        (*key, item.mode.unwrap_or(self.default_mode)),
                    );
                }
                None if self.input.optional => {}
                None => {
                    return Err(wrong(format!(
                        "{} has no key {:?}; add it, or drop the item",
                        self.input, item.key
                    )));
                }
            }
        }
        Ok(files)
    }
}

fn normalize(path: &str) -> PathBuf {
    path.split('/').filter(|part| *part != ".").collect()
}

impl Manifest {
    /// The pod as the kubelet will see it: each of `volumes` is mounted read-only from its own
    /// directory below `dir`.
    pub fn with_volumes_from(self, volumes: &[Volume], dir: &Path) -> Result<Self, ManifestError> {
        let find = |entry: &Value| volumes.iter().find(|volume| entry["name"] == volume.name);
        let has_secret = volumes
            .iter()
            .any(|volume| volume.input.kind == InputKind::Secret);
        let pod = self.edit(|pod| {
            for entry in items_mut(&mut pod["spec"], "volumes") {
                if let Some(Volume { name, .. }) = find(entry) {
                    let path = dir.join(name).display().to_string();
                    *entry =
                        json!({ "name": name, "hostPath": { "path": path, "type": "Directory" } });
                }
            }
            for list in ["initContainers", "containers"] {
                for container in items_mut(&mut pod["spec"], list) {
                    for mount in items_mut(container, "volumeMounts") {
                        if find(mount).is_some() {
                            mount["readOnly"] = true.into();
                        }
                    }
                    // `kubectl describe` then shows the end of a crashed container's output, which
                    // must stay out of the API if it could hold a Secret.
                    if !has_secret && container["terminationMessagePolicy"].is_null() {
                        container["terminationMessagePolicy"] = "FallbackToLogsOnError".into();
                    }
                }
            }
        })?;
        references::refuse_all(&pod)?;
        Ok(pod)
    }
}
