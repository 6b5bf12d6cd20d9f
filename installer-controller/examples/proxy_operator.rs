//! A complete operator: runs a node-local proxy as a static pod, from a resource of its own.
//!
//! `proxy_operator --print-crd` prints its CRD. `docs/library.md` walks through it.

use std::sync::Arc;

use clap::Parser;
use installer_controller::plan::Certs;
use installer_controller::{
    Api, Condition, Controller, Desired, Input, Logging, Operator, Options, Resource, Source,
    Status,
};
use k8s_openapi::api::core::v1::ConfigMap;
use kube::core::{ApiResource, Expression};
use kube::{CustomResource, CustomResourceExt};
use serde_json::json;

/// A proxy on every control-plane node.
#[derive(
    Clone, Debug, CustomResource, serde::Deserialize, serde::Serialize, schemars::JsonSchema,
)]
#[kube(
    group = "example.com",
    version = "v1",
    kind = "NodeProxy",
    namespaced,
    status = "Status"
)]
pub struct NodeProxySpec {
    /// The release to run.
    version: String,
    /// That release's image.
    image: String,
    /// While this is true, no revision is created.
    #[serde(default)]
    frozen: bool,
}

struct Proxies;

impl Operator for Proxies {
    type Spec = NodeProxySpec;

    fn resource(&self) -> ApiResource {
        ApiResource::erase::<NodeProxy>(&())
    }

    fn desired(&self, Resource { metadata, spec, .. }: &Resource<NodeProxySpec>) -> Desired {
        // Something else renders proxy-pod, as in OpenShift. `Source::Template` takes a pod directly.
        let source = Source::ConfigMap {
            name: "proxy-pod".into(),
            inputs: vec![Input::config_map("proxy-config")],
        };
        let nodes = Expression::Exists("node-role.kubernetes.io/control-plane".into());
        let mut desired = Desired::new(
            metadata.namespace.clone().unwrap_or_default(),
            "proxy",
            source,
            nodes.into(),
        );
        desired.certs = Some(Certs {
            dir: "proxy-certs".into(),
            inputs: vec![Input::secret("proxy-tls").optional()],
        });
        desired.version = Some(spec.version.clone());
        desired
    }
}

/// Stands in for a check such as "quorum is safe": a node waits while a ConfigMap has its name as a key.
async fn is_not_in_maintenance(
    api: Api,
    proxy: Arc<Resource<NodeProxySpec>>,
    node: String,
) -> Result<(), String> {
    let maps = kube::Api::<ConfigMap>::namespaced(
        api.client(),
        proxy.metadata.namespace.as_deref().unwrap_or_default(),
    );
    let maintenance = maps
        .get_opt("maintenance")
        .await
        .map_err(|error| error.to_string())?;
    match maintenance.and_then(|map| map.data?.remove(&node)) {
        Some(why) => Err(format!("in maintenance: {why}")),
        None => Ok(()),
    }
}

#[derive(Parser)]
struct Cli {
    /// Print the CRD and exit
    #[arg(long, exclusive = true)]
    print_crd: bool,
    #[command(flatten)]
    options: Option<Options>,
    #[command(flatten)]
    logging: Logging,
}

#[tokio::main(flavor = "current_thread")]
async fn main() -> Result<(), Box<dyn std::error::Error>> {
    let Cli {
        options,
        logging,
        print_crd,
    } = Cli::parse();
    let Some(options) = options.filter(|_| !print_crd) else {
        println!("{}", json!(NodeProxy::crd()));
        return Ok(());
    };
    logging.start();
    Controller::new(Proxies, options)
        .before_cut(|_, proxy| async move {
            if proxy.spec.frozen {
                Err("spec.frozen is set".into())
            } else {
                Ok(())
            }
        })
        .before_node(is_not_in_maintenance)
        .is_release(|proxy, pod| pod.images().contains(proxy.spec.image.as_str()))
        .edit_installer(|_, pod| pod["metadata"]["labels"]["example.com/team"] = "network".into())
        .conditions(|proxy, health, status, now| {
            health.write(status, now);
            status.set_condition(
                Condition::new("Frozen", proxy.spec.frozen, "AsSpecified", ""),
                now.wall,
            );
        })
        .run()
        .await?;
    Ok(())
}
