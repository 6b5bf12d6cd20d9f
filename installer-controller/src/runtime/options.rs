//! The controller's flags.

use std::net::SocketAddr;
use std::path::PathBuf;

use installer_api::protocol::names;
use installer_api::text;

use crate::election::Timings;

/// The flags that every controller takes.
#[derive(Clone, Debug, clap::Args)]
#[non_exhaustive]
pub struct Options {
    /// A namespace to serve; may repeat. The first holds the lease [default: its own]
    #[arg(short, long, value_delimiter = ',', value_parser = text::object_name)]
    pub namespace: Vec<String>,
    /// A kubeconfig [default: $KUBECONFIG, ~/.kube/config, or the pod's service account]
    #[arg(long, value_name = "FILE")]
    pub kubeconfig: Option<PathBuf>,
    /// Serve /healthz, /readyz and /metrics over HTTP here, such as 0.0.0.0:8080
    #[arg(long, value_name = "ADDRESS")]
    pub listen: Option<SocketAddr>,
    /// The image that has installer-cli on its PATH
    #[arg(long, env = "OPERATOR_IMAGE", value_name = "IMAGE", value_parser = clap::builder::NonEmptyStringValueParser::new())]
    pub installer_image: String,
    /// The API server's address for installers, where the "kubernetes" Service does not work yet
    #[arg(long, value_name = "HOST:PORT")]
    pub installer_api_server: Option<http::uri::Authority>,
    /// The kubelet's manifest directory on the nodes
    #[arg(long, default_value = names::MANIFEST_DIR, value_name = "DIR")]
    pub pod_manifest_dir: String,
    /// Where revisions are kept on the nodes
    #[arg(long, default_value = names::RESOURCE_DIR, value_name = "DIR")]
    pub resource_dir: String,
    /// "default" (137s/107s/26s), "single-node" (270s/240s/60s), or LEASE/DEADLINE/PERIOD
    #[arg(long, value_name = "TIMINGS")]
    pub lease_timings: Option<Timings>,
    /// The Lease's name [default: the kind in lower case, with "-controller-lock"; in openshift mode, the operator's own]
    #[arg(long, value_name = "NAME", value_parser = text::object_name)]
    pub lease_name: Option<String>,
    /// An emptyDir of this pod. With it and $POD_UID, a restarted container takes its lease back at once
    #[arg(long, value_name = "DIR", requires = "pod_uid")]
    pub lock_dir: Option<PathBuf>,
    /// This pod's UID
    #[arg(long, env = "POD_UID", value_name = "UID")]
    pub pod_uid: Option<String>,
}
