//! `read-manifests`: printing some static pods' manifests, for the plugin to read from the log.

use installer_api::protocol::{FoundManifest, Layout, ReadArgs, names};
use k8s_openapi::ByteString;

use crate::Result;
use crate::node::{ManifestDir, PodPaths, original};

pub fn run(args: &ReadArgs) -> Result<String> {
    let mut found = Vec::new();
    for pod in &args.pods {
        let layout = Layout::set(&args.namespace, pod);
        let resource_dir = layout.resource_dir(
            args.resource_dir
                .as_deref()
                .unwrap_or(names::RESOURCE_DIR.as_ref()),
        );
        let paths = PodPaths::new(layout, &resource_dir, &args.pod_manifest_dir)?;
        let original = match args.resource_dir {
            Some(_) => original::read(&paths)?,
            None => None,
        };
        let manifests = ManifestDir::read(&paths)?;
        for file_name in manifests.naming(&paths.display_name()) {
            found.extend(manifests.get(file_name).map(|file| FoundManifest {
                pod: pod.clone(),
                file_name: file_name.into(),
                bytes: ByteString(file.bytes.clone()),
                original: original.clone().map(ByteString),
            }));
        }
    }
    Ok(format!("{}\n", serde_json::json!(found)))
}
