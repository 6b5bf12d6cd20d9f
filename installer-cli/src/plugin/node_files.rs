//! Reading manifests from nodes with no ssh: a short-lived pod on each prints them to its log.

use std::path::PathBuf;
use std::time::Duration;

use futures::{StreamExt, stream};
use installer_api::client::{Api, CONCURRENCY};
use installer_api::manifest::items;
use installer_api::protocol::{
    FoundManifest, HostMount, ReadArgs, names, node_container, node_pod_spec, to_flags,
};
use k8s_openapi::api::apps::v1::Deployment;
use k8s_openapi::api::core::v1::{Container, Pod, PodSpec};
use kube::api::LogParams;
use kube::core::{ApiResource, ObjectMeta};
use serde_json::Value;

use super::Result;

/// It allows for the pull of the image.
const TIMEOUT: Duration = Duration::from_secs(120);
const POLL_INTERVAL: Duration = Duration::from_millis(200);

#[derive(clap::Args)]
#[command(next_help_heading = "Reading the nodes")]
pub struct Reader {
    /// The image that holds installer-cli [default: that of the controller in the namespace]
    #[arg(long)]
    image: Option<String>,
    /// The kubelets' manifest directory
    #[arg(long, default_value = names::MANIFEST_DIR, value_name = "DIR")]
    pod_manifest_dir: PathBuf,
}

/// What to read on one node.
pub struct Request {
    pub node: String,
    pub pods: Vec<String>,
}

impl Reader {
    /// What each request's node has. With `resource_dir`, that includes the manifests that sets adopted there.
    pub async fn read(
        &self,
        api: &Api,
        namespace: &str,
        requests: &[Request],
        resource_dir: Option<PathBuf>,
    ) -> Result<Vec<Vec<FoundManifest>>> {
        let image = &self.image(api, namespace).await?;
        let reads = requests.iter().map(|Request { node, pods }| {
            let args = ReadArgs {
                namespace: namespace.into(),
                pods: pods.clone(),
                pod_manifest_dir: self.pod_manifest_dir.clone(),
                resource_dir: resource_dir.clone(),
            };
            async move {
                let found = read_node(api, node, image, &args).await;
                found
                    .map_err(|error| format!("cannot read the manifests on {node}: {error}").into())
            }
        });
        // Every read runs to its end even if one fails, so that each deletes its pod.
        let outcomes: Vec<_> = stream::iter(reads)
            .buffered(CONCURRENCY * 4)
            .collect()
            .await;
        outcomes.into_iter().collect()
    }

    async fn image(&self, api: &Api, namespace: &str) -> Result<String> {
        if let Some(image) = &self.image {
            return Ok(image.clone());
        }
        let deployment = api
            .namespaced::<Deployment>(namespace)
            .get("installer-controller")
            .await?;
        let image = deployment.and_then(|deployment| {
            deployment
                .spec?
                .template
                .spec?
                .containers
                .into_iter()
                .next()?
                .image
        });
        image.ok_or_else(|| {
            format!(
                "{namespace} has no Deployment installer-controller, whose image would read the nodes' manifests; \
                 deploy it with `installer-controller manifests`, or pass --image"
            )
            .into()
        })
    }
}

async fn read_node(
    api: &Api,
    node: &str,
    image: &str,
    args: &ReadArgs,
) -> Result<Vec<FoundManifest>> {
    let pods = api.namespaced::<Pod>(&args.namespace);
    let created = pods.create(&reader_pod(node, image, args)?).await?;
    let name = created.name.unwrap_or_default();
    let output = tokio::time::timeout(TIMEOUT, output_of(api, &args.namespace, &name)).await;
    pods.delete(&name, None).await?;
    let output = output.map_err(|_| {
        format!("its pod did not run within {TIMEOUT:?}; check the node's kubelet")
    })??;
    Ok(serde_json::from_str(
        output.lines().last().unwrap_or_default(),
    )?)
}

fn reader_pod(node: &str, image: &str, args: &ReadArgs) -> Result<Pod> {
    let mut mounts = vec![HostMount::read_only("manifests", &args.pod_manifest_dir)];
    mounts.extend(
        args.resource_dir
            .as_ref()
            .map(|dir| HostMount::read_only("resources", dir)),
    );
    let container = Container {
        args: Some(to_flags(args)?),
        volume_mounts: Some(mounts.iter().map(HostMount::volume_mount).collect()),
        ..node_container(image, "read-manifests", "0", "0")
    };
    Ok(Pod {
        metadata: ObjectMeta {
            generate_name: Some("read-manifests-".into()),
            ..ObjectMeta::default()
        },
        spec: Some(PodSpec {
            automount_service_account_token: Some(false),
            ..node_pod_spec(node, container, &mounts)
        }),
        status: None,
    })
}

async fn output_of(api: &Api, namespace: &str, name: &str) -> Result<String> {
    let pods = api.collection::<Value>(&ApiResource::erase::<Pod>(&()), Some(namespace));
    loop {
        let pod = pods.get(name).await?.ok_or("its pod was deleted")?;
        let status = &pod["status"];
        let state = items(&status["containerStatuses"])
            .first()
            .map_or(&Value::Null, |container| &container["state"]);
        let cause = match (
            state["terminated"]["exitCode"].as_i64(),
            state["waiting"]["reason"].as_str(),
        ) {
            (Some(0), _) => break,
            (Some(_), _) => &state["terminated"]["message"],
            (_, Some(reason)) if names::is_image_error(reason) => &state["waiting"]["message"],
            _ if status["phase"] == "Failed" => &status["message"],
            _ => {
                tokio::time::sleep(POLL_INTERVAL).await;
                continue;
            }
        };
        return Err(cause
            .as_str()
            .unwrap_or("its pod failed; use an image of the same release as this plugin")
            .into());
    }
    let pods = kube::Api::<Pod>::namespaced(api.client(), namespace);
    let log = pods.logs(name, &LogParams::default()).await;
    Ok(log.map_err(|error| format!("its pod's log cannot be read ({error}); copy the files yourself, and pass them as NODE=FILE"))?)
}
