//! How far the monitor has got with an install. It runs again after each reboot, and must not fail a
//! pod that it has passed.

use serde::{Deserialize, Serialize};

use crate::Result;
use crate::node::{PodPaths, disk};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Stage {
    Starting,
    Started,
    Soaking,
    Soaked,
}

impl Stage {
    /// `None` means that the monitor has not yet run for `install`.
    pub fn read(paths: &PodPaths, install: &str) -> Result<Option<Self>> {
        let bytes = disk::read(&paths.monitor_record())?.unwrap_or_default();
        let record = serde_json::from_slice::<(String, Self)>(&bytes).ok();
        Ok(record
            .filter(|(recorded, _)| recorded == install)
            .map(|(_, stage)| stage))
    }

    /// The caller holds the lock.
    pub fn write(self, paths: &PodPaths, install: &str) -> Result<()> {
        let record = serde_json::json!([install, self]).to_string();
        paths
            .stage(&paths.monitor_record(), record.as_bytes())?
            .publish()
    }
}
