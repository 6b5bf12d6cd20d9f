//! The ConfigMaps and Secrets that a revision carries.

use std::collections::BTreeMap;
use std::fmt;

use k8s_openapi::ByteString;
use k8s_openapi::api::core::v1::{ConfigMap, Secret};
use kube::core::ObjectMeta;

/// Which of the two kinds an input is. Secrets sort first, as in library-go's reasons.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum InputKind {
    /// A Secret.
    Secret,
    /// A ConfigMap.
    ConfigMap,
}

impl InputKind {
    /// The word in API paths, which is also the directory on the node.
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

    /// Reads what [`Self::describe`] writes.
    pub fn parse_object(text: &str) -> Option<(Self, &str)> {
        match text.split_once('/')? {
            ("configmap", name) => Some((Self::ConfigMap, name)),
            ("secret", name) => Some((Self::Secret, name)),
            _ => None,
        }
    }
}

/// A ConfigMap or Secret that the pod reads.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Input {
    /// Its kind.
    pub kind: InputKind,
    /// Its name, with no revision suffix.
    pub name: String,
    /// Whether the pod can do without it.
    pub optional: bool,
}

impl Input {
    /// A required ConfigMap.
    pub fn config_map(name: impl Into<String>) -> Self {
        Self {
            kind: InputKind::ConfigMap,
            name: name.into(),
            optional: false,
        }
    }

    /// A required Secret.
    pub fn secret(name: impl Into<String>) -> Self {
        Self {
            kind: InputKind::Secret,
            name: name.into(),
            optional: false,
        }
    }

    /// The same input, which may be absent.
    pub fn optional(self) -> Self {
        Self {
            optional: true,
            ..self
        }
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

impl From<ConfigMap> for Content {
    fn from(object: ConfigMap) -> Self {
        Self {
            metadata: ObjectMeta {
                managed_fields: None,
                ..object.metadata
            },
            secret_type: None,
            text: object.data.unwrap_or_default(),
            binary: object.binary_data.unwrap_or_default(),
        }
    }
}

impl From<Secret> for Content {
    fn from(object: Secret) -> Self {
        Self {
            metadata: ObjectMeta {
                managed_fields: None,
                ..object.metadata
            },
            secret_type: object.type_,
            text: BTreeMap::new(),
            binary: object.data.unwrap_or_default(),
        }
    }
}

impl Content {
    /// Every key with its bytes.
    pub fn files(&self) -> BTreeMap<&str, &[u8]> {
        let text = self
            .text
            .iter()
            .map(|(key, value)| (key.as_str(), value.as_bytes()));
        text.chain(
            self.binary
                .iter()
                .map(|(key, value)| (key.as_str(), value.0.as_slice())),
        )
        .collect()
    }
}

impl fmt::Debug for Content {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.debug_set().entries(self.files().keys()).finish()
    }
}
