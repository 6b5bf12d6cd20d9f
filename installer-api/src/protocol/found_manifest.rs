//! How the plugin has a node's manifests read: the flags of `installer-cli read-manifests`, and what it prints.

use std::path::PathBuf;

use k8s_openapi::ByteString;
use serde::{Deserialize, Serialize};

use super::names;
use crate::text;

/// Which manifests to read.
#[derive(Clone, Debug, PartialEq, Serialize, clap::Args)]
#[serde(rename_all = "kebab-case")]
pub struct ReadArgs {
    /// The pods' namespace
    #[arg(long, value_parser = text::object_name)]
    pub namespace: String,
    /// The static pods, without their node's name
    #[arg(long, value_delimiter = ',', value_parser = text::object_name, value_name = "NAMES")]
    pub pods: Vec<String>,
    /// The kubelet's manifest directory
    #[arg(long, default_value = names::MANIFEST_DIR, value_name = "DIR")]
    pub pod_manifest_dir: PathBuf,
    /// Where sets keep their files; with it, the manifests that they adopted are read too
    #[arg(long, value_name = "DIR")]
    pub resource_dir: Option<PathBuf>,
}

/// A file in the manifest directory that names one of those pods.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct FoundManifest {
    /// The pod's name.
    pub pod: String,
    /// The file's name.
    pub file_name: String,
    /// Its content.
    pub bytes: ByteString,
    /// The manifest that the pod's set adopted on this node.
    pub original: Option<ByteString>,
}
