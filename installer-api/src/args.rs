//! The arguments of `installer-cli installer`: library-go's, and two more for sets.

use std::path::{Path, PathBuf};
use std::time::Duration;

use crate::Revision;
use crate::input::{Input, Kind};
use crate::names::{self, Names};
use crate::order::{ORDER_VARIABLE, Order};
use crate::text::positive_duration;

/// Reads a path that may be empty, as Go's flags allow.
pub fn any_path(text: &str) -> Result<PathBuf, String> {
    Ok(text.into())
}

/// The path of a flag that [`any_path`] read, unless it is empty.
pub fn given(path: Option<&Path>) -> Option<&Path> {
    path.filter(|path| !path.as_os_str().is_empty())
}

fn list_item(name: &str) -> Result<String, String> {
    if name.is_empty() { Ok(String::new()) } else { names::object_name(name) }
}

/// Lists of ConfigMaps and Secrets. Each flag may repeat, and splits on commas.
#[derive(Clone, Debug, Default, clap::Args)]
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
    /// Every listed object, once.
    pub fn inputs(&self) -> Vec<Input> {
        gather([&self.configmaps, &self.optional_configmaps, &self.secrets, &self.optional_secrets])
    }
}

/// The same lists, for inputs that belong to no revision.
#[derive(Clone, Debug, Default, clap::Args)]
pub struct CertLists {
    /// ConfigMaps for the certificate folder, by exact name
    #[arg(long, value_delimiter = ',', value_parser = list_item, value_name = "NAMES")]
    pub cert_configmaps: Vec<String>,
    /// The same, which may be absent
    #[arg(long, value_delimiter = ',', value_parser = list_item, value_name = "NAMES")]
    pub optional_cert_configmaps: Vec<String>,
    /// Secrets for the certificate folder, by exact name
    #[arg(long, value_delimiter = ',', value_parser = list_item, value_name = "NAMES")]
    pub cert_secrets: Vec<String>,
    /// The same, which may be absent
    #[arg(long, value_delimiter = ',', value_parser = list_item, value_name = "NAMES")]
    pub optional_cert_secrets: Vec<String>,
}

impl CertLists {
    /// Every listed object, once.
    pub fn inputs(&self) -> Vec<Input> {
        gather([&self.cert_configmaps, &self.optional_cert_configmaps, &self.cert_secrets, &self.optional_cert_secrets])
    }
}

fn gather(lists: [&Vec<String>; 4]) -> Vec<Input> {
    let sorts = [(Kind::ConfigMap, false), (Kind::ConfigMap, true), (Kind::Secret, false), (Kind::Secret, true)];
    Input::distinct(lists.into_iter().zip(sorts).flat_map(|(list, (kind, optional))| {
        list.iter().filter(|name| !name.is_empty()).map(move |name| Input { kind, name: name.clone(), optional })
    }))
}

/// The flag that lists `input`, with `cert-` for one that belongs to no revision.
pub fn flag_for(input: &Input, cert: bool) -> String {
    let optional = if input.optional { "optional-" } else { "" };
    let cert = if cert { "cert-" } else { "" };
    format!("--{optional}{cert}{}={}", input.kind.plural(), input.name)
}

/// What to install, and where.
#[derive(Clone, Debug, clap::Parser)]
#[command(args_override_self = true)]
pub struct InstallArgs {
    /// The revision to install; "-N" is added to the name of each of its inputs
    #[arg(long, value_parser = clap::value_parser!(i32).range(0..), value_name = "N")]
    pub revision: Revision,
    /// The namespace of the inputs
    #[arg(long, value_parser = names::object_name)]
    pub namespace: String,
    /// The ConfigMap that holds pod.yaml
    #[arg(long, value_parser = names::object_name, value_name = "NAME")]
    pub pod: String,
    /// The revision's inputs
    #[command(flatten)]
    pub inputs: InputLists,
    /// The inputs that belong to no revision
    #[command(flatten)]
    pub certs: CertLists,
    /// Where revisions are kept
    #[arg(long, default_value = names::RESOURCE_DIR, value_name = "DIR")]
    pub resource_dir: PathBuf,
    /// The kubelet's manifest folder
    #[arg(long, default_value = names::MANIFEST_DIR, value_name = "DIR")]
    pub pod_manifest_dir: PathBuf,
    /// The certificate folder
    #[arg(long, value_parser = any_path, value_name = "DIR")]
    pub cert_dir: Option<PathBuf>,
    /// One more file to flock while installing
    #[arg(long, value_parser = any_path, value_name = "FILE")]
    pub pod_manifests_lock_file: Option<PathBuf>,
    /// A kubeconfig; the default is the pod's service account
    #[arg(long, value_parser = any_path, value_name = "FILE")]
    pub kubeconfig: Option<PathBuf>,
    /// The limit for the whole install
    #[arg(long, default_value = "120s", value_parser = positive_duration, value_name = "DURATION")]
    pub timeout_duration: Duration,
    /// Install this StaticPodSet: its volumes name the inputs, and no text is replaced
    #[arg(long, value_parser = names::object_name, value_name = "NAME")]
    pub set: Option<String>,
    /// The live manifest's file name [default: the value of --pod, with ".yaml"]
    #[arg(long, value_parser = names::manifest_name, value_name = "FILE")]
    pub manifest_name: Option<String>,
    /// Check everything and print what would change, but write nothing
    #[arg(long)]
    pub dry_run: bool,
    /// This node
    #[arg(long, env = "NODE_NAME", value_parser = names::object_name)]
    pub node_name: String,
    /// The installer's own pod, which must still exist when the manifest is replaced
    #[arg(long, env = "POD_NAME")]
    pub pod_name: Option<String>,
    /// That pod's UID
    #[arg(long, env = "POD_UID", hide = true)]
    pub pod_uid: Option<String>,
    /// The controller's instructions
    #[arg(long, env = ORDER_VARIABLE, value_parser = Order::decode, hide = true)]
    pub order: Option<Order>,
}

impl InstallArgs {
    /// The names of this static pod's API objects.
    pub fn names(&self) -> Names {
        self.set.as_deref().map(Names::of_set).unwrap_or_default()
    }
}
