//! The kubelet's logs of a static pod, at `<namespace>_<name>-<node>_<uid>/<container>/<restart>.log`.

use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};

use installer_api::protocol::names::POD_LOG_DIR;

use super::disk;

pub struct PodLogs {
    dir: PathBuf,
}

impl PodLogs {
    /// The logs of the newest pod `namespace/name` that the kubelet has started since `since`.
    pub fn find(full_name: &str, node: &str, since: SystemTime) -> Option<Self> {
        let prefix = format!("{POD_LOG_DIR}/{}-{node}_", full_name.replace('/', "_"));
        let mut dirs = children(Path::new(POD_LOG_DIR));
        dirs.retain(|dir| {
            dir.to_string_lossy().starts_with(&prefix) && modified(dir) >= Some(since)
        });
        Some(Self {
            dir: dirs.into_iter().max_by_key(|dir| modified(dir))?,
        })
    }

    /// How long ago the kubelet first started a container of the pod.
    pub fn age(&self) -> Option<Duration> {
        modified(&self.dir)?.elapsed().ok()
    }

    /// The UID that the kubelet gave the pod.
    pub fn uid(&self) -> Option<&str> {
        self.dir.to_str()?.rsplit('_').next()
    }

    /// The most times that any one container has been restarted.
    pub fn restarts(&self) -> u32 {
        self.files()
            .into_iter()
            .map(|(restart, _)| restart)
            .max()
            .unwrap_or(0)
    }

    /// The last log with anything in it, of the container that has been restarted most.
    pub fn most_telling(&self) -> Option<PathBuf> {
        let mut files = self.files();
        files.sort_by_cached_key(|(restart, path)| (*restart, modified(path)));
        let (restarts, newest) = files.last()?.clone();
        let mut paths = files.into_iter().rev().map(|(_, path)| path);
        paths.find(|path| {
            (restarts == 0 || path.parent() == newest.parent())
                && path.metadata().is_ok_and(|file| file.len() > 0)
        })
    }

    fn files(&self) -> Vec<(u32, PathBuf)> {
        let numbered = |path: PathBuf| {
            let restart = path
                .file_name()?
                .to_str()?
                .strip_suffix(".log")?
                .parse()
                .ok()?;
            Some((restart, path))
        };
        children(&self.dir)
            .iter()
            .flat_map(|container| children(container))
            .filter_map(numbered)
            .collect()
    }
}

fn children(dir: &Path) -> Vec<PathBuf> {
    let entries = disk::list(dir).unwrap_or_default();
    entries
        .into_iter()
        .map(|(name, _)| dir.join(name))
        .collect()
}

pub fn modified(path: &Path) -> Option<SystemTime> {
    path.metadata().ok()?.modified().ok()
}
