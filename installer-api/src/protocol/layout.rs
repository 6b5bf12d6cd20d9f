//! Everything that differs between a StaticPodSet's format and library-go's.

use std::borrow::Cow;
use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use super::Variables;
use super::names::{self, Names, POD_KEY};
use crate::Revision;
use crate::manifest::{Input, Manifest, ManifestError, Volume};

/// How one static pod's revisions are stored, in the API and on the nodes.
#[derive(Clone, Debug)]
pub struct Layout {
    /// The names of its API objects.
    pub names: Names,
    /// The ConfigMap that holds `pod.yaml`. A set's exists only as the copies in its revisions.
    pub pod_input: Input,
    /// The live manifest's file name.
    pub manifest_name: String,
    /// How the format behaves.
    pub rules: &'static LayoutRules,
    format: Format,
}

#[derive(Clone, Debug)]
enum Format {
    /// The pod's `configMap` and `secret` volumes name the inputs.
    Set { namespace: String, name: String },
    /// The operator lists the inputs, and the pod mounts the revision's directory itself.
    LibraryGo { inputs: Vec<Input> },
}

/// The ways in which the two formats behave differently.
#[derive(Debug)]
pub struct LayoutRules {
    /// Revisions and files belong to one resource, and can be deleted with it. library-go's have no
    /// owner, and share a directory with other operands.
    pub is_owned_by_resource: bool,
    /// library-go may have written a manifest. Such a manifest has no install ID, and is recognized by
    /// its `revision` label and by its copy in the revision's directory.
    pub accepts_library_go_manifests: bool,
    /// A manifest that someone else wrote or edited is replaced. Otherwise it stops the install.
    pub overwrites_unmanaged_manifests: bool,
    /// Each node keeps the annotations that kubeadm put on its manifest.
    pub keeps_kubeadm_annotations: bool,
    /// A field that Kubernetes does not know makes the pod invalid. Otherwise the kubelet drops it.
    pub rejects_unknown_fields: bool,
    /// Copies keep their source's labels, annotations and type. Otherwise they hold only its data and
    /// are immutable, since a GitOps tool would prune any object that carried its labels.
    pub copies_metadata: bool,
    /// A revision stores only the inputs that have changed, and shares the other copies with earlier
    /// revisions. Otherwise it has a copy of each, since library-go finds them by the revision's number.
    pub shares_copies: bool,
    /// A node that already runs a revision's pod and files is not restarted. In library-go's layout,
    /// the revision's number is part of the pod.
    pub keeps_unchanged_pods: bool,
    /// A revision may hold variables. library-go has its three placeholders instead.
    pub has_variables: bool,
    /// History limits also count back from each node's own revisions, and not only from the latest.
    pub keeps_history_per_node: bool,
    /// The installer records an event for its own outcome. Otherwise only the controller does.
    pub installer_records_outcome: bool,
    /// A revision's directory has a hash in its name, since an etcd restore reuses numbers.
    pub hashes_directory_names: bool,
    /// The mode of a revision's directory. A set's files have the modes that its pod asks for, so it
    /// is the directory that keeps other users out.
    pub directory_mode: u32,
}

const SET: LayoutRules = LayoutRules {
    is_owned_by_resource: true,
    accepts_library_go_manifests: false,
    overwrites_unmanaged_manifests: false,
    keeps_kubeadm_annotations: true,
    rejects_unknown_fields: true,
    copies_metadata: false,
    shares_copies: true,
    keeps_unchanged_pods: true,
    has_variables: true,
    keeps_history_per_node: false,
    installer_records_outcome: false,
    hashes_directory_names: true,
    directory_mode: 0o700,
};

const LIBRARY_GO: LayoutRules = LayoutRules {
    is_owned_by_resource: false,
    accepts_library_go_manifests: true,
    overwrites_unmanaged_manifests: true,
    keeps_kubeadm_annotations: false,
    rejects_unknown_fields: false,
    copies_metadata: true,
    shares_copies: false,
    keeps_unchanged_pods: false,
    has_variables: false,
    keeps_history_per_node: true,
    installer_records_outcome: true,
    hashes_directory_names: false,
    directory_mode: 0o755,
};

impl Layout {
    /// The layout of the set `namespace/name`.
    pub fn set(namespace: &str, name: &str) -> Self {
        let format = Format::Set {
            namespace: namespace.into(),
            name: name.into(),
        };
        Self::new(Names::of_set(name), "pod", &SET, format)
    }

    /// library-go's layout, for the pod in the ConfigMap `pod_configmap` and its other revisioned inputs.
    pub fn library_go(pod_configmap: &str, inputs: Vec<Input>) -> Self {
        Self::new(
            Names::default(),
            pod_configmap,
            &LIBRARY_GO,
            Format::LibraryGo { inputs },
        )
    }

    fn new(names: Names, pod_configmap: &str, rules: &'static LayoutRules, format: Format) -> Self {
        Self {
            manifest_name: format!("{}.yaml", names.prefixed(pod_configmap)),
            pod_input: Input::config_map(pod_configmap),
            names,
            rules,
            format,
        }
    }

    /// The same layout, with another file name for the live manifest if one is given.
    pub fn with_manifest_name(mut self, name: Option<&str>) -> Self {
        if let Some(name) = name {
            self.manifest_name = name.into();
        }
        self
    }

    /// The live manifest's file name, if it is not the default one.
    pub fn custom_manifest_name(&self) -> Option<String> {
        let default = format!("{}.yaml", self.configmap_name());
        (self.manifest_name != default).then(|| self.manifest_name.clone())
    }

    /// The name of the pod's ConfigMap without a revision, such as `web-pod`. Files on the node are named after it.
    pub fn configmap_name(&self) -> String {
        self.names.prefixed(&self.pod_input.name)
    }

    /// The set's name.
    pub fn set_name(&self) -> Option<&str> {
        match &self.format {
            Format::Set { name, .. } => Some(name),
            Format::LibraryGo { .. } => None,
        }
    }

    /// `namespace/name` of the set, as its manifests are annotated.
    pub fn owner(&self) -> Option<String> {
        match &self.format {
            Format::Set { namespace, name } => Some(format!("{namespace}/{name}")),
            Format::LibraryGo { .. } => None,
        }
    }

    /// The plugin's command for this set, ready to paste.
    pub fn plugin_command(&self, arguments: &str) -> String {
        match &self.format {
            Format::Set { namespace, name } => {
                format!("kubectl staticpod {arguments} {name} -n {namespace}")
            }
            Format::LibraryGo { .. } => format!("kubectl staticpod {arguments}"),
        }
    }

    /// The directory that holds the revisions on a node. No object's name contains `_`, so two sets
    /// never share one.
    pub fn resource_dir(&self, root: &Path) -> PathBuf {
        match &self.format {
            Format::Set { namespace, name } => root.join(format!("{namespace}_{name}")),
            Format::LibraryGo { .. } => root.components().collect(),
        }
    }

    /// The labels that tell this static pod's objects from those of other sets in the namespace.
    pub fn labels(&self) -> BTreeMap<String, String> {
        match &self.format {
            Format::Set { name, .. } => BTreeMap::from([(names::SET_LABEL.into(), name.clone())]),
            Format::LibraryGo { .. } => BTreeMap::new(),
        }
    }

    /// The labels of a revision's ConfigMaps and Secrets.
    pub fn revision_labels(&self, namespace: &str, pod_name: &str) -> BTreeMap<String, String> {
        const MAX_LABEL_VALUE: usize = 63;
        let operand = match &self.format {
            Format::Set { .. } => pod_name,
            Format::LibraryGo { .. } => namespace.strip_prefix("openshift-").unwrap_or(pod_name),
        };
        let mut labels = self.labels();
        let instance = format!("{operand}-RevisionController");
        if instance.len() <= MAX_LABEL_VALUE {
            labels.insert(names::INSTANCE_LABEL.into(), instance);
        }
        labels
    }

    /// A label selector for a revision's ConfigMaps and Secrets.
    pub fn revision_selector(&self) -> String {
        match &self.format {
            Format::Set { name, .. } => format!("{}={name}", names::SET_LABEL),
            Format::LibraryGo { .. } => names::INSTANCE_LABEL.into(),
        }
    }

    /// Replaces library-go's placeholders, in library-go's order. A set's text stays as it is.
    pub fn substitute<'a>(&self, text: &'a str, revision: Revision, node: &str) -> Cow<'a, str> {
        match &self.format {
            Format::LibraryGo { .. } if text.contains("REVISION") || text.contains("NODE_") => text
                .replace("REVISION", &revision.to_string())
                .replace("NODE_NAME", node)
                .replace("NODE_ENVVAR_NAME", &node.replace(['-', '.'], "_"))
                .into(),
            _ => text.into(),
        }
    }

    /// A revision's variables, from the text that its pod's ConfigMap has for them.
    pub fn variables(&self, text: Option<&str>) -> Result<Variables, ManifestError> {
        match text.filter(|_| self.rules.has_variables) {
            Some(text) => serde_json::from_str(text)
                .map_err(|error| ManifestError::field(names::VARIABLES_KEY, error)),
            None => Ok(Variables::default()),
        }
    }

    /// The volumes of `pod` that the installer fills from inputs.
    pub fn volumes(&self, pod: &Manifest) -> Result<Vec<Volume>, ManifestError> {
        match &self.format {
            Format::Set { .. } => Volume::all_of(pod),
            Format::LibraryGo { .. } => Ok(Vec::new()),
        }
    }

    /// `pod` as the kubelet gets it, with its volumes mounted from below `volumes_dir`. In library-go's
    /// layout, the operator has done all that itself.
    pub fn mount_volumes(
        &self,
        pod: Manifest,
        revision: Revision,
        volumes_dir: &Path,
    ) -> Result<Manifest, ManifestError> {
        let Format::Set { name, .. } = &self.format else {
            return Ok(pod);
        };
        let volumes = Volume::all_of(&pod)?;
        let mut pod = pod.with_volumes_from(&volumes, volumes_dir)?;
        pod.set_label(names::REVISION_LABEL, revision);
        pod.set_label(names::SET_LABEL, name);
        Ok(pod)
    }

    /// `pod` as some node would get it, for validation.
    pub fn example_manifest(&self, pod: &Manifest) -> Result<Manifest, ManifestError> {
        self.mount_volumes(pod.clone(), 1, names::RESOURCE_DIR.as_ref())
    }

    /// The inputs that the operator lists. The installer writes each to a directory of its own.
    pub fn listed_inputs(&self) -> &[Input] {
        match &self.format {
            Format::Set { .. } => &[],
            Format::LibraryGo { inputs } => inputs,
        }
    }

    /// The inputs to name in an installer's flags. library-go also writes the pod's own ConfigMap to the node.
    pub fn installer_inputs(&self) -> Vec<Input> {
        match &self.format {
            Format::Set { .. } => Vec::new(),
            Format::LibraryGo { inputs } => {
                [std::slice::from_ref(&self.pod_input), inputs].concat()
            }
        }
    }

    /// Every input of a revision with this pod, each once.
    pub fn inputs(&self, pod: &Manifest) -> Result<Vec<Input>, ManifestError> {
        let mounted = self.volumes(pod)?.into_iter().map(|volume| volume.input);
        Ok(Input::distinct(
            mounted.chain(self.listed_inputs().iter().cloned()),
        ))
    }

    /// The group that must own the files, since the kubelet applies no `fsGroup` to a hostPath.
    pub fn file_group(&self, pod: &Manifest) -> Option<u32> {
        match &self.format {
            Format::Set { .. } => pod.spec()["securityContext"]["fsGroup"]
                .as_u64()?
                .try_into()
                .ok(),
            Format::LibraryGo { .. } => None,
        }
    }

    /// An error in the pod, with the place where a user would fix it.
    pub fn describe_invalid_pod(&self, error: &ManifestError) -> String {
        match (&self.format, error) {
            (Format::Set { .. }, ManifestError::Field { .. }) => format!("spec.template.{error}"),
            (Format::Set { .. }, _) => format!("spec.template: {error}"),
            (Format::LibraryGo { .. }, _) => format!("{POD_KEY} of {}: {error}", self.pod_input),
        }
    }
}
