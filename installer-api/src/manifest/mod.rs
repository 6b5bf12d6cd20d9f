//! A static pod's manifest and the files that it mounts: parsing, validation and rendering.

mod comparison;
mod document;
mod error;
mod input;
mod pod;
mod probe;
mod references;
mod validation;
mod values;
mod volumes;

pub use self::document::{
    MAX_BYTES, differences, documents, items, items_mut, lenient_documents, to_yaml,
};
pub use self::error::ManifestError;
pub use self::input::{Content, Input, InputKind};
pub use self::pod::{DEFAULT_GRACE_PERIOD, Manifest, full_name};
pub use self::probe::{HttpGet, Probe};
pub use self::values::{Values, substitute};
pub use self::volumes::Volume;
