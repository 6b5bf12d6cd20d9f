//! A node's disk: where a static pod's files are, and how they are changed safely.

pub mod certs;
mod dirs;
pub mod disk;
mod lock;
mod manifest_change;
mod manifest_dir;
pub mod original;
mod paths;
pub mod pod_logs;
#[cfg(test)]
pub mod test_node;
pub mod tree;

pub use self::dirs::NodeDirs;
pub use self::lock::Lock;
pub use self::manifest_change::{ManifestChange, StagedChange};
pub use self::manifest_dir::{Author, ManifestDir, ManifestFile, read_manifest};
pub use self::paths::{PodPaths, RevisionDir};
