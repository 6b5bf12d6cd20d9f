//! The file in which a container leaves a report. The kubelet copies it into the pod's status.

use std::fs::OpenOptions;
use std::io::Write;
use std::path::Path;

use installer_api::protocol::Report;

use crate::Result;
use crate::node::disk::Context;

pub const DEFAULT_PATH: &str = "/dev/termination-log";

/// The kubelet makes the file. Outside a pod there is none, and none is made.
pub fn write(path: &Path, report: &Report) -> Result<()> {
    let file = OpenOptions::new().write(true).truncate(true).open(path);
    file.and_then(|mut file| write!(file, "{report}"))
        .context("write", path)
}
