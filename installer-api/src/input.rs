//! The ConfigMaps and Secrets that a revision carries.

use std::collections::BTreeMap;
use std::fmt;

use k8s_openapi::ByteString;
use kube::core::ObjectMeta;
use serde::Deserialize;

use crate::client::{Api, ApiError, core_path};

/// Which of the two kinds an input is. Secrets sort first, as in library-go's reasons.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Kind {
    /// A Secret.
    Secret,
    /// A ConfigMap.
    ConfigMap,
}

impl Kind {
    /// The word in API paths, which is also the folder on the node.
    pub fn plural(self) -> &'static str {
        match self {
            Self::Secret => "secrets",
            Self::ConfigMap => "configmaps",
        }
    }

    /// The object called `name`, as kubectl writes it: `configmap/name`.
    pub fn describe(self, name: &str) -> String {
        format!("{}/{name}", self.plural().trim_end_matches('s'))
    }
}

/// A ConfigMap or Secret that the pod reads.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Input {
    /// Its kind.
    pub kind: Kind,
    /// Its name, with no revision suffix.
    pub name: String,
    /// Whether the pod can do without it.
    pub optional: bool,
}

impl Input {
    /// A required ConfigMap.
    pub fn config_map(name: impl Into<String>) -> Self {
        Self { kind: Kind::ConfigMap, name: name.into(), optional: false }
    }

    /// A required Secret.
    pub fn secret(name: impl Into<String>) -> Self {
        Self { kind: Kind::Secret, name: name.into(), optional: false }
    }

    /// The same input, which may be absent.
    pub fn optional(self) -> Self {
        Self { optional: true, ..self }
    }

    /// Whether both name one object, optional or not.
    pub fn is_same_object(&self, other: &Self) -> bool {
        (self.kind, &self.name) == (other.kind, &other.name)
    }

    /// Each object once, in order. One that is listed as both is required.
    pub fn distinct(inputs: impl IntoIterator<Item = Self>) -> Vec<Self> {
        let mut inputs: Vec<Self> = inputs.into_iter().collect();
        inputs.sort();
        inputs.dedup_by(|later, first| later.is_same_object(first));
        inputs
    }
}

impl fmt::Display for Input {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(&self.kind.describe(&self.name))
    }
}

/// What a ConfigMap or Secret holds. `Debug` shows the keys alone.
#[derive(Clone, Default, PartialEq)]
pub struct Content {
    /// The object's metadata.
    pub metadata: ObjectMeta,
    /// A Secret's type.
    pub secret_type: Option<String>,
    /// A ConfigMap's `data`.
    pub text: BTreeMap<String, String>,
    /// A ConfigMap's `binaryData`, or a Secret's `data`.
    pub binary: BTreeMap<String, ByteString>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Wire<Data> {
    metadata: ObjectMeta,
    r#type: Option<String>,
    data: Option<BTreeMap<String, Data>>,
    binary_data: Option<BTreeMap<String, ByteString>>,
}

impl Content {
    /// Reads an object from the API server. `None` means that it does not exist.
    pub async fn fetch(api: &Api, namespace: &str, kind: Kind, name: &str) -> Result<Option<Self>, ApiError> {
        let path = format!("{}/{name}", core_path(namespace, kind.plural()));
        Ok(match kind {
            Kind::ConfigMap => api.get(&path).await?.map(Self::of_config_map),
            Kind::Secret => api.get(&path).await?.map(Self::of_secret),
        })
    }

    /// Reads the objects of one kind at `path`.
    pub async fn list(api: &Api, path: &str, kind: Kind) -> Result<Vec<Self>, ApiError> {
        Ok(match kind {
            Kind::ConfigMap => api.list(path).await?.into_iter().map(Self::of_config_map).collect(),
            Kind::Secret => api.list(path).await?.into_iter().map(Self::of_secret).collect(),
        })
    }

    fn of_config_map(wire: Wire<String>) -> Self {
        let metadata = ObjectMeta { managed_fields: None, ..wire.metadata };
        Self {
            metadata,
            secret_type: None,
            text: wire.data.unwrap_or_default(),
            binary: wire.binary_data.unwrap_or_default(),
        }
    }

    fn of_secret(wire: Wire<ByteString>) -> Self {
        let metadata = ObjectMeta { managed_fields: None, ..wire.metadata };
        Self { metadata, secret_type: wire.r#type, text: BTreeMap::new(), binary: wire.data.unwrap_or_default() }
    }

    /// Every key with its bytes.
    pub fn files(&self) -> BTreeMap<&str, &[u8]> {
        let text = self.text.iter().map(|(key, value)| (key.as_str(), value.as_bytes()));
        text.chain(self.binary.iter().map(|(key, value)| (key.as_str(), value.0.as_slice()))).collect()
    }

    /// Whether two objects give the same files. An absent one is the same as an empty one.
    pub fn same(left: Option<&Self>, right: Option<&Self>) -> bool {
        left.map(Self::files).unwrap_or_default() == right.map(Self::files).unwrap_or_default()
    }
}

impl fmt::Debug for Content {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.debug_set().entries(self.files().keys()).finish()
    }
}
