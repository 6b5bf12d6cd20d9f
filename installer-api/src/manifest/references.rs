//! References to API objects, which a static pod may not have.

use serde_json::{Value, json};

use super::{Manifest, ManifestError, items};

/// Refuses a pod that refers to API objects. From 1.34 the kubelet would not run it.
pub fn refuse_all(pod: &Manifest) -> Result<(), ManifestError> {
    const AS_VOLUME: &str = "mount it as a set's configMap or secret volume, and read the file";
    let refuse = |path: String, value: &Value, instead: &str| {
        if value.is_null() || *value == "" || *value == json!([]) {
            return Ok(());
        }
        Err(ManifestError::field(
            path,
            format!("a static pod may not refer to API objects; {instead}"),
        ))
    };
    let spec = pod.spec();
    for (field, instead) in [
        (
            "serviceAccountName",
            "mount a kubeconfig from a secret or hostPath volume",
        ),
        (
            "serviceAccount",
            "mount a kubeconfig from a secret or hostPath volume",
        ),
        (
            "imagePullSecrets",
            "give the node's container runtime the registry's credentials",
        ),
        (
            "resourceClaims",
            "request the device under resources.limits",
        ),
    ] {
        refuse(format!("spec.{field}"), &spec[field], instead)?;
    }
    for (path, container) in pod.containers() {
        refuse(format!("{path}.envFrom"), &container["envFrom"], AS_VOLUME)?;
        for (index, variable) in items(&container["env"]).iter().enumerate() {
            for field in ["configMapKeyRef", "secretKeyRef"] {
                refuse(
                    format!("{path}.env[{index}].valueFrom.{field}"),
                    &variable["valueFrom"][field],
                    AS_VOLUME,
                )?;
            }
        }
    }
    for (index, volume) in items(&spec["volumes"]).iter().enumerate() {
        let path = format!("spec.volumes[{index}]");
        for field in ["configMap", "secret"] {
            refuse(
                format!("{path}.{field}"),
                &volume[field],
                "mount its files from a hostPath volume",
            )?;
        }
        for field in [
            "persistentVolumeClaim",
            "ephemeral",
            "csi",
            "glusterfs",
            "azureFile",
        ] {
            refuse(
                format!("{path}.{field}"),
                &volume[field],
                "use a hostPath or emptyDir volume",
            )?;
        }
        for (field, source) in volume.as_object().into_iter().flatten() {
            refuse(
                format!("{path}.{field}.secretRef"),
                &source["secretRef"],
                "use a hostPath volume",
            )?;
        }
        for (index, source) in items(&volume["projected"]["sources"]).iter().enumerate() {
            for (field, value) in source
                .as_object()
                .into_iter()
                .flatten()
                .filter(|(field, _)| *field != "downwardAPI")
            {
                refuse(
                    format!("{path}.projected.sources[{index}].{field}"),
                    value,
                    AS_VOLUME,
                )?;
            }
        }
    }
    Ok(())
}
