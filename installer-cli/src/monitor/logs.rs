//! Reading a pod's output from the kubelet's log directory.

use std::fs::File;
use std::io::{Read, Seek, SeekFrom};
use std::path::{Path, PathBuf};

use installer_api::manifest::Manifest;
use installer_api::text::one_line;

use crate::node::disk;

pub const POD_LOGS: &str = "/var/log/pods";
const TAIL_BYTES: u64 = 4096;

/// The last two lines of the pod's newest container log.
pub fn tail(pod: &Manifest, node: &str) -> Option<String> {
    let mut log = File::open(newest_log(pod, node)?).ok()?;
    log.seek(SeekFrom::Start(
        log.metadata().ok()?.len().saturating_sub(TAIL_BYTES),
    ))
    .ok()?;
    let mut bytes = Vec::new();
    log.take(2 * TAIL_BYTES).read_to_end(&mut bytes).ok()?;
    let text = String::from_utf8_lossy(&bytes);
    // Each line is `<time> <stream> <tag> <text>`.
    let lines: Vec<&str> = text
        .lines()
        .filter_map(|line| line.splitn(4, ' ').nth(3))
        .filter(|text| !text.trim().is_empty())
        .collect();
    let last_lines = one_line(&lines[lines.len().saturating_sub(2)..].join(" "), 400);
    (!last_lines.is_empty()).then_some(last_lines)
}

/// Logs are at `<namespace>_<name>_<uid>/<container>/<restart>.log`.
fn newest_log(pod: &Manifest, node: &str) -> Option<PathBuf> {
    let children = |dir: &Path| -> Vec<PathBuf> {
        disk::list(dir)
            .unwrap_or_default()
            .into_iter()
            .map(|(name, _)| dir.join(name))
            .collect()
    };
    let prefix = format!("{POD_LOGS}/{}-{node}_", pod.full_name().replace('/', "_"));
    let mut newest = None;
    for pod_dir in children(Path::new(POD_LOGS))
        .iter()
        .filter(|dir| dir.to_string_lossy().starts_with(&prefix))
    {
        for log in children(pod_dir)
            .iter()
            .flat_map(|container_dir| children(container_dir))
        {
            if let Ok(metadata) = log.metadata()
                && metadata.len() > 0
            {
                newest = newest.max(Some((metadata.modified().ok(), log)));
            }
        }
    }
    newest.map(|(_, log)| log)
}
