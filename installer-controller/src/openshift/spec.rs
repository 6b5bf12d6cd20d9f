//! The fields that OpenShift's static-pod operator resources share.

use serde::Deserialize;
use serde_json::Value;

/// The name of every such resource.
pub const CLUSTER: &str = "cluster";

#[derive(Debug, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Spec {
    pub management_state: String,
    pub log_level: String,
    pub operator_log_level: String,
    pub force_redeployment_reason: String,
    pub failed_revision_limit: i32,
    pub succeeded_revision_limit: i32,
    pub unsupported_config_overrides: Value,
}

impl Spec {
    pub fn is_managed(&self) -> bool {
        !matches!(self.management_state.as_str(), "Unmanaged" | "Removed")
    }
}

/// klog's verbosity for a `logLevel`.
pub fn verbosity(level: &str) -> u8 {
    match level {
        "Debug" => 4,
        "Trace" => 6,
        "TraceAll" => 8,
        _ => 2,
    }
}
