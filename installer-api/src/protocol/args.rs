//! The flags of `installer-cli installer` and `uninstall`: library-go's, and two more for sets.

use std::path::PathBuf;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::{InstallRequest, Layout, REQUEST_VARIABLE, go_duration, names, optional_path};
use crate::Revision;
use crate::manifest::{Input, InputKind};
use crate::text::{self, NameError, positive_duration};

/// Go's flags accept an empty item, which names nothing.
fn list_item(name: &str) -> Result<String, NameError> {
    if name.is_empty() {
        return Ok(String::new());
    }
    text::object_name(name)
}

/// Lists of ConfigMaps and Secrets. Each flag may repeat, and splits on commas.
#[derive(Clone, Debug, Default, PartialEq, Serialize, clap::Args)]
#[serde(rename_all = "kebab-case")]
pub struct InputLists {
    /// ConfigMaps that must exist
    #[arg(long, value_delimiter = ',', value_parser = list_item, value_name = "NAMES")]
    pub configmaps: Vec<String>,
    /// ConfigMaps that may be absent
    #[arg(long, value_delimiter = ',', value_parser = list_item, value_name = "NAMES")]
    pub optional_configmaps: Vec<String>,
    /// Secrets that must exist
    #[arg(long, value_delimiter = ',', value_parser = list_item, value_name = "NAMES")]
    pub secrets: Vec<String>,
    /// Secrets that may be absent
    #[arg(long, value_delimiter = ',', value_parser = list_item, value_name = "NAMES")]
    pub optional_secrets: Vec<String>,
}

impl InputLists {
    /// The lists that name `inputs`.
    pub fn new(inputs: &[Input]) -> Self {
        let [configmaps, optional_configmaps, secrets, optional_secrets] = split(inputs);
        Self {
            configmaps,
            optional_configmaps,
            secrets,
            optional_secrets,
        }
    }

    /// Every listed object, once.
    pub fn inputs(&self) -> Vec<Input> {
        join([
            &self.configmaps,
            &self.optional_configmaps,
            &self.secrets,
            &self.optional_secrets,
        ])
    }
}

/// The same lists, for inputs that belong to no revision.
#[derive(Clone, Debug, Default, PartialEq, Serialize, clap::Args)]
#[serde(rename_all = "kebab-case")]
pub struct CertLists {
    /// ConfigMaps for the certificate directory, by exact name
    #[arg(long, value_delimiter = ',', value_parser = list_item, value_name = "NAMES")]
    pub cert_configmaps: Vec<String>,
    /// The same, which may be absent
    #[arg(long, value_delimiter = ',', value_parser = list_item, value_name = "NAMES")]
    pub optional_cert_configmaps: Vec<String>,
    /// Secrets for the certificate directory, by exact name
    #[arg(long, value_delimiter = ',', value_parser = list_item, value_name = "NAMES")]
    pub cert_secrets: Vec<String>,
    /// The same, which may be absent
    #[arg(long, value_delimiter = ',', value_parser = list_item, value_name = "NAMES")]
    pub optional_cert_secrets: Vec<String>,
}

impl CertLists {
    /// The lists that name `inputs`.
    pub fn new(inputs: &[Input]) -> Self {
        let [
            cert_configmaps,
            optional_cert_configmaps,
            cert_secrets,
            optional_cert_secrets,
        ] = split(inputs);
        Self {
            cert_configmaps,
            optional_cert_configmaps,
            cert_secrets,
            optional_cert_secrets,
        }
    }

    /// Every listed object, once.
    pub fn inputs(&self) -> Vec<Input> {
        join([
            &self.cert_configmaps,
            &self.optional_cert_configmaps,
            &self.cert_secrets,
            &self.optional_cert_secrets,
        ])
    }
}

/// What each of the four lists holds: a kind, and whether its objects are optional.
const LISTS: [(InputKind, bool); 4] = [
    (InputKind::ConfigMap, false),
    (InputKind::ConfigMap, true),
    (InputKind::Secret, false),
    (InputKind::Secret, true),
];

fn join(lists: [&Vec<String>; 4]) -> Vec<Input> {
    let mut inputs = Vec::new();
    for (list, (kind, optional)) in lists.into_iter().zip(LISTS) {
        for name in list.iter().filter(|name| !name.is_empty()) {
            inputs.push(Input {
                kind,
                name: name.clone(),
                optional,
            });
        }
    }
    Input::distinct(inputs)
}

fn split(inputs: &[Input]) -> [Vec<String>; 4] {
    LISTS.map(|list| {
        let members = inputs
            .iter()
            .filter(|input| (input.kind, input.optional) == list);
        members.map(|input| input.name.clone()).collect()
    })
}

/// What to install, and where.
///
/// The fields that come from the environment are left out when this is written as flags.
#[derive(Clone, Debug, PartialEq, Serialize, clap::Parser)]
#[command(args_override_self = true)]
#[serde(rename_all = "kebab-case")]
pub struct InstallArgs {
    /// The revision to install; "-N" is added to the name of each of its inputs
    #[arg(long, value_parser = clap::value_parser!(i32).range(0..), value_name = "N")]
    pub revision: Revision,
    /// The namespace of the inputs
    #[arg(long, value_parser = text::object_name)]
    pub namespace: String,
    /// The ConfigMap that holds pod.yaml
    #[arg(long, value_parser = text::object_name, value_name = "NAME")]
    pub pod: String,
    /// The revision's inputs
    #[command(flatten)]
    #[serde(flatten)]
    pub inputs: InputLists,
    /// The inputs that belong to no revision
    #[command(flatten)]
    #[serde(flatten)]
    pub certs: CertLists,
    /// Where revisions are kept
    #[arg(long, default_value = names::RESOURCE_DIR, value_name = "DIR")]
    pub resource_dir: PathBuf,
    /// The kubelet's manifest directory
    #[arg(long, default_value = names::MANIFEST_DIR, value_name = "DIR")]
    pub pod_manifest_dir: PathBuf,
    /// The certificate directory
    #[arg(long, value_parser = optional_path, value_name = "DIR")]
    pub cert_dir: Option<PathBuf>,
    /// One more file to flock while installing
    #[arg(long, value_parser = optional_path, value_name = "FILE")]
    pub pod_manifests_lock_file: Option<PathBuf>,
    /// A kubeconfig; the default is the pod's service account
    #[arg(long, value_parser = optional_path, value_name = "FILE")]
    pub kubeconfig: Option<PathBuf>,
    /// The limit for the whole install
    #[arg(long, default_value = "120s", value_parser = positive_duration, value_name = "DURATION")]
    #[serde(serialize_with = "go_duration")]
    pub timeout_duration: Duration,
    /// Install this StaticPodSet: its volumes name the inputs, and no text is replaced
    #[arg(long, value_parser = text::object_name, value_name = "NAME")]
    pub set: Option<String>,
    /// The live manifest's file name [default: the value of --pod, with ".yaml"]
    #[arg(long, value_parser = text::manifest_name, value_name = "FILE")]
    pub manifest_name: Option<String>,
    /// Check everything and print what would change, but write nothing
    #[arg(long)]
    pub dry_run: bool,
    /// This node
    #[arg(long, env = "NODE_NAME", value_parser = text::object_name)]
    #[serde(skip)]
    pub node_name: String,
    /// The installer's own pod, which must still exist when the manifest is replaced
    #[arg(long, env = "POD_NAME")]
    #[serde(skip)]
    pub pod_name: Option<String>,
    /// That pod's UID
    #[arg(long, env = "POD_UID", hide = true)]
    #[serde(skip)]
    pub pod_uid: Option<String>,
    /// The controller's instructions
    #[arg(long = "order", env = REQUEST_VARIABLE, hide = true)]
    #[serde(skip)]
    pub request: Option<InstallRequest>,
}

impl InstallArgs {
    /// The layout that these flags describe.
    pub fn layout(&self) -> Layout {
        let layout = match &self.set {
            Some(set) => Layout::set(&self.namespace, set),
            None => Layout::library_go(&self.pod, self.inputs.inputs()),
        };
        layout.with_manifest_name(self.manifest_name.as_deref())
    }
}

/// What becomes of a set's pod when the set leaves a node.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, clap::ValueEnum)]
#[serde(rename_all = "lowercase")]
pub enum UninstallMode {
    /// Stop it
    Remove,
    /// Leave it running, with the files that it mounts
    Keep,
    /// Put back the manifest that the set adopted, if there is one, and otherwise keep the pod
    Restore,
}

/// What to remove from a node.
#[derive(Clone, Debug, PartialEq, Serialize, clap::Args)]
#[serde(rename_all = "kebab-case")]
pub struct UninstallArgs {
    /// The StaticPodSet
    #[arg(long, value_parser = text::object_name, value_name = "NAME")]
    pub set: String,
    /// Its namespace
    #[arg(long, value_parser = text::object_name)]
    pub namespace: String,
    /// What becomes of the pod [default: keep if the set adopted it, or else remove]
    #[arg(long, value_enum)]
    pub mode: Option<UninstallMode>,
    /// The set's own directory of revisions
    #[arg(long, value_name = "DIR")]
    pub resource_dir: PathBuf,
    /// The kubelet's manifest directory
    #[arg(long, default_value = names::MANIFEST_DIR, value_name = "DIR")]
    pub pod_manifest_dir: PathBuf,
    /// The live manifest's file name [default: the set's name, with "-pod.yaml"]
    #[arg(long, value_parser = text::manifest_name, value_name = "FILE")]
    pub manifest_name: Option<String>,
}
