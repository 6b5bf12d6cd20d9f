//! What a revision holds, and how that differs from what is wanted now.

use std::collections::BTreeMap;
use std::fmt;
use std::str::FromStr;
use std::sync::Arc;

use kube::core::ObjectMeta;
use serde_json::{Map, Value, json};

use super::names::{POD_KEY, REDEPLOY_KEY, VARIABLES_KEY};
use super::{Layout, SharedCopies, Summary, Variables, annotation};
use crate::Revision;
use crate::manifest::{Content, Input, InputKind, Manifest, ManifestError};

/// The metadata of a revision's status ConfigMap, which stands for the revision and owns its objects.
#[derive(Clone, Debug, PartialEq)]
pub struct RevisionMarker {
    /// The ConfigMap's UID.
    pub uid: String,
    /// Whether all the revision's copies have been written. Old releases of library-go leave the
    /// annotation out, so its absence means yes.
    pub ready: bool,
    /// The UID of the resource that the revision belongs to.
    pub owner_uid: Option<String>,
}

impl From<&ObjectMeta> for RevisionMarker {
    fn from(metadata: &ObjectMeta) -> Self {
        let ready = metadata
            .annotations
            .as_ref()
            .and_then(|annotations| annotations.get(annotation::READY));
        let owner = metadata.owner_references.iter().flatten().next();
        Self {
            uid: metadata.uid.clone().unwrap_or_default(),
            ready: ready.is_none_or(|ready| ready == "true"),
            owner_uid: owner.map(|owner| owner.uid.clone()),
        }
    }
}

/// The result of reading a ConfigMap or Secret.
#[derive(Clone, Debug, PartialEq)]
pub enum Lookup {
    /// It holds this.
    Found(Arc<Summary>),
    /// It does not exist.
    Absent,
    /// The API server cannot return it, for this cause. A lost encryption key does that.
    Unreadable(String),
}

impl Lookup {
    /// What the object holds, if it was found.
    pub fn summary(&self) -> Option<&Summary> {
        match self {
            Self::Found(summary) => Some(summary),
            Self::Absent | Self::Unreadable(_) => None,
        }
    }
}

impl From<Option<Content>> for Lookup {
    fn from(content: Option<Content>) -> Self {
        content.map_or(Self::Absent, |content| {
            Self::Found(Arc::new(Summary::from(&content)))
        })
    }
}

/// Reads ConfigMaps and Secrets by name.
pub type ReadObject<'a> = &'a mut dyn FnMut(InputKind, &str) -> Lookup;

/// Why a pod and its inputs cannot be read.
#[derive(Clone, Debug, PartialEq, thiserror::Error)]
pub enum SnapshotError {
    /// The pod is not valid.
    #[error(transparent)]
    InvalidPod(#[from] ManifestError),
    /// A required input does not exist.
    #[error("{0} does not exist")]
    MissingInput(Input),
    /// The API server cannot return an input, for this cause.
    #[error("{0} cannot be read: {1}")]
    UnreadableInput(Input, String),
}

/// A pod with all its inputs: either a stored revision, or what the next one would hold.
#[derive(Clone, Debug, PartialEq)]
pub struct Snapshot {
    /// The pod, before it has a node's values and its volumes are mounted from that node's disk.
    pub pod: Manifest,
    /// Its variables.
    pub variables: Arc<Variables>,
    /// Each input, the pod's own ConfigMap included.
    pub inputs: BTreeMap<Input, Lookup>,
    /// The inputs whose copies were stored by earlier revisions.
    pub shared: SharedCopies,
}

impl Snapshot {
    /// Reads a stored revision.
    pub fn stored(
        layout: &Layout,
        revision: Revision,
        read: ReadObject,
    ) -> Result<Self, SnapshotError> {
        let names = &layout.names;
        let configmap = read(
            InputKind::ConfigMap,
            &names.copy(&layout.pod_input.name, revision),
        );
        let shared = configmap
            .summary()
            .map(|summary| SharedCopies::of(&summary.metadata))
            .unwrap_or_default();
        let mut read_copy =
            |input: &Input| read(input.kind, &shared.copy_name(names, input, revision));
        let snapshot = Self::read(layout, configmap, &mut read_copy)?;
        Ok(Self { shared, ..snapshot })
    }

    /// Reads the pod from its ConfigMap, and its inputs as they are now.
    pub fn from_configmap(layout: &Layout, read: ReadObject) -> Result<Self, SnapshotError> {
        let mut read_input = |input: &Input| read(input.kind, &input.name);
        Self::read(layout, read_input(&layout.pod_input), &mut read_input)
    }

    /// Makes the pod `namespace/name` from a template, and reads its inputs as they are now.
    pub fn from_template(
        layout: &Layout,
        template: &Map<String, Value>,
        namespace: &str,
        name: &str,
        read: ReadObject,
    ) -> Result<Self, SnapshotError> {
        let pod = Manifest::from_template(template, namespace, name)?;
        let text = BTreeMap::from([(POD_KEY.into(), format!("{:#}\n", pod.value()))]);
        let configmap = Lookup::from(Some(Content {
            text,
            ..Content::default()
        }));
        Self::read(layout, configmap, &mut |input| {
            read(input.kind, &input.name)
        })
    }

    fn read(
        layout: &Layout,
        configmap: Lookup,
        read: &mut dyn FnMut(&Input) -> Lookup,
    ) -> Result<Self, SnapshotError> {
        let pod_input = layout.pod_input.clone();
        let text = match &configmap {
            Lookup::Found(summary) => summary.pod_text(POD_KEY),
            Lookup::Absent => return Err(SnapshotError::MissingInput(pod_input)),
            Lookup::Unreadable(cause) => {
                return Err(SnapshotError::UnreadableInput(pod_input, cause.clone()));
            }
        };
        let text = text.ok_or_else(|| ManifestError::field("data", "has no such key"))?;
        // Any revision and node will do here, since the result is only validated.
        let pod = Manifest::parse(layout.substitute(text, 1, "node").as_bytes())?;

        let variables = layout.variables(
            configmap
                .summary()
                .and_then(|summary| summary.pod_text(VARIABLES_KEY)),
        )?;

        // Read every input before failing on one, so that a caller can fetch them all in one round.
        let mut inputs = BTreeMap::new();
        for input in layout.inputs(&pod)? {
            let lookup = read(&input);
            inputs.insert(input, lookup);
        }
        for (input, lookup) in &inputs {
            if *lookup == Lookup::Absent && !input.optional {
                return Err(SnapshotError::MissingInput(input.clone()));
            }
        }
        inputs.insert(pod_input, configmap);
        Ok(Self {
            pod,
            variables: Arc::new(variables),
            inputs,
            shared: SharedCopies::default(),
        })
    }

    /// Puts `forceRedeploymentReason` in the pod's ConfigMap, so that a change of it makes a revision.
    pub fn set_redeploy_reason(&mut self, layout: &Layout, reason: &str) {
        let Some(Lookup::Found(configmap)) = self.inputs.get_mut(&layout.pod_input) else {
            return;
        };
        if !reason.is_empty() {
            Arc::make_mut(configmap).set_pod_text(REDEPLOY_KEY, Some(reason));
        } else if layout.rules.is_owned_by_resource {
            // A pinned revision may hold an earlier reason. In library-go's layout the key stays,
            // because the operator that renders the ConfigMap may set it.
            Arc::make_mut(configmap).set_pod_text(REDEPLOY_KEY, None);
        }
    }

    /// Puts `variables` in the pod's ConfigMap, so that a change of any node's value makes a revision.
    pub fn set_variables(&mut self, layout: &Layout, variables: Arc<Variables>) {
        if let Some(Lookup::Found(configmap)) = self.inputs.get_mut(&layout.pod_input)
            && variables != self.variables
        {
            let text = (!variables.definitions.is_empty()).then(|| json!(*variables).to_string());
            Arc::make_mut(configmap).set_pod_text(VARIABLES_KEY, text.as_deref());
            self.variables = variables;
        }
    }

    /// Whether the two are known to have the same pod and inputs, whatever their variables.
    pub fn is_same_but_for_variables(&self, layout: &Layout, other: &Self) -> bool {
        let [left, right] = [self, other].map(|snapshot| {
            let mut snapshot = snapshot.clone();
            snapshot.set_variables(layout, Arc::default());
            snapshot
        });
        let is_known = left.unreadable_input().is_none() && right.unreadable_input().is_none();
        is_known && left.changes_since(Some(&right)).is_empty()
    }

    /// What the object behind `input` holds, whether the snapshot has it as optional or as required.
    pub fn summary_of(&self, input: &Input) -> Option<&Summary> {
        let other = Input {
            optional: !input.optional,
            ..input.clone()
        };
        self.inputs
            .get(input)
            .or_else(|| self.inputs.get(&other))?
            .summary()
    }

    /// Uses the copies of the stored revision `number` for the inputs that it has the same content for.
    pub fn share_copies_of(&mut self, layout: &Layout, number: Revision, stored: &Self) {
        for (input, lookup) in &self.inputs {
            if layout.rules.shares_copies
                && *input != layout.pod_input
                && let (Some(wanted), Some(copy)) = (lookup.summary(), stored.summary_of(input))
                && Summary::same(Some(wanted), Some(copy))
            {
                self.shared
                    .insert(input, stored.shared.stored_by(input).unwrap_or(number));
            }
        }
    }

    /// The first input that the API server cannot return, with the cause.
    pub fn unreadable_input(&self) -> Option<(&Input, &str)> {
        self.inputs.iter().find_map(|(input, lookup)| match lookup {
            Lookup::Unreadable(cause) => Some((input, cause.as_str())),
            _ => None,
        })
    }

    /// The inputs that are known to differ from those of `older`. An unreadable one is not known to.
    pub fn changes_since(&self, older: Option<&Self>) -> Vec<InputChange> {
        let mut changes = Vec::new();
        for (input, now) in &self.inputs {
            let before = older
                .and_then(|older| older.inputs.get(input))
                .unwrap_or(&Lookup::Absent);
            let has_changed = match (before, now) {
                (Lookup::Unreadable(_), _) | (_, Lookup::Unreadable(_)) => false,
                (Lookup::Absent, _) if !input.optional => true,
                _ => !Summary::same(before.summary(), now.summary()),
            };
            if has_changed {
                changes.push(InputChange {
                    input: input.clone(),
                    is_new: *before == Lookup::Absent,
                });
            }
        }
        changes
    }
}

/// One entry of the comma-separated `reason` that a revision stores, in library-go's format.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct InputChange {
    /// The input.
    pub input: Input,
    /// Whether the revision before had no copy of it.
    pub is_new: bool,
}

impl fmt::Display for InputChange {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let need = if self.input.optional {
            "optional"
        } else {
            "required"
        };
        let verb = if self.is_new {
            "been created"
        } else {
            "changed"
        };
        write!(formatter, "{need} {} has {verb}", self.input)
    }
}

impl FromStr for InputChange {
    type Err = ();

    fn from_str(entry: &str) -> Result<Self, ()> {
        let words: Vec<&str> = entry.splitn(3, ' ').collect();
        let [
            need @ ("required" | "optional"),
            object,
            verb @ ("has changed" | "has been created"),
        ] = words[..]
        else {
            return Err(());
        };
        let (kind, name) = InputKind::parse_object(object).ok_or(())?;
        let input = Input {
            kind,
            name: name.into(),
            optional: need == "optional",
        };
        Ok(Self {
            input,
            is_new: verb == "has been created",
        })
    }
}
