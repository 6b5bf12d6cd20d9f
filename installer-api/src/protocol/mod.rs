//! What the controller, the installer and the plugin agree on: names, the layout of a revision, the
//! installer's flags and request, and its report.

pub mod annotation;
mod args;
mod exits;
mod flags;
mod found_manifest;
mod layout;
pub mod names;
mod node_container;
mod report;
mod request;
mod revision;
mod seal;
mod shared_copies;
mod summary;
mod variables;
mod wanted;

pub use self::args::{CertLists, InputLists, InstallArgs, UninstallArgs, UninstallMode};
pub use self::exits::Exits;
pub use self::flags::{go_duration, non_empty_path, optional_path, to_flags};
pub use self::found_manifest::{FoundManifest, ReadArgs};
pub use self::layout::{Layout, LayoutRules};
pub use self::names::Names;
pub use self::node_container::{HostMount, node_container, node_pod_spec};
pub use self::report::{Report, UNMANAGED};
pub use self::request::{
    InstallId, InstallMode, InstallRequest, MonitorRequest, Peers, REQUEST_VARIABLE, RequestError,
    UnknownManifest,
};
pub use self::revision::{
    InputChange, Lookup, ReadObject, RevisionMarker, Snapshot, SnapshotError,
};
pub use self::shared_copies::SharedCopies;
pub use self::summary::Summary;
pub use self::variables::{NodeMetadata, RenderError, Variables};
pub use self::wanted::{Attempt, NotWanted};
