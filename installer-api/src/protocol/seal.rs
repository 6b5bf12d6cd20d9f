//! The annotations by which an installer's manifest is recognized later.

use serde_json::{Value, json};

use super::{annotation, names};
use crate::Revision;
use crate::manifest::Manifest;
use crate::text::{canonical_number, short_hash};

impl Manifest {
    /// The number in its `revision` label.
    pub fn revision(&self) -> Option<Revision> {
        canonical_number(self.label(names::REVISION_LABEL)?)
    }

    /// A hash of everything but its own digest annotation. Formatting and key order do not change it.
    pub fn digest(&self) -> String {
        let mut rest = self.clone();
        rest.set_annotation(annotation::DIGEST, "");
        let mut rest = rest.into_value();
        rest.sort_all_objects();
        short_hash(rest.to_string().as_bytes())
    }

    /// Whether our installer wrote it, and nobody has changed it since.
    pub fn is_sealed(&self) -> bool {
        self.annotation(annotation::DIGEST) == Some(&self.digest())
    }

    /// The mirror pod that it would have on `node`, under a name of its own, for the API server to validate.
    pub fn to_dry_run(&self, node: &str) -> Value {
        let mut pod = self.clone();
        pod.set_annotation(annotation::MIRROR, "dry-run");
        let mut pod = pod.into_value();
        pod["metadata"] = json!({
            "name": format!("{}-dry-run", self.name()),
            "labels": pod["metadata"]["labels"],
            "annotations": pod["metadata"]["annotations"],
        });
        pod["spec"]["nodeName"] = node.into();
        pod
    }

    /// Adds the install ID and the digest, and returns the bytes to write.
    ///
    /// The UID is dropped, because the kubelet ignores most changes to a pod with a fixed UID.
    pub fn seal(mut self, install_id: &str) -> Vec<u8> {
        self.remove_uid();
        self.set_annotation(annotation::INSTALL, install_id);
        self.set_annotation(annotation::DIGEST, self.digest());
        format!("{:#}\n", self.value()).into_bytes()
    }
}
