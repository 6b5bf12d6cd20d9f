//! What can be wrong with a manifest.

/// Why a manifest cannot be run. No message quotes a value, which may be private.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum ManifestError {
    /// It passes [`MAX_BYTES`](super::MAX_BYTES).
    #[error("it is larger than 10 MiB, the most that the kubelet reads")]
    TooLarge,
    /// It is not YAML or JSON, or passes a limit. The parser's own error is dropped, since it can hold the file's text.
    #[error("it cannot be read as YAML or JSON: {0}")]
    Syntax(String),
    /// It holds more values than this.
    #[error("it holds more than {0} values, which no pod needs; check that it is the right file")]
    TooManyValues(usize),
    /// It holds no document, or several.
    #[error("it holds {0} documents; a manifest holds exactly one Pod")]
    Documents(usize),
    /// A field is missing or wrong.
    #[error("{path}: {problem}")]
    Field {
        /// The field.
        path: String,
        /// What is wrong, and what to do.
        problem: String,
    },
}

impl ManifestError {
    /// An error in the field at `path`.
    pub fn field(path: impl Into<String>, problem: impl ToString) -> Self {
        Self::Field {
            path: path.into(),
            problem: problem.to_string(),
        }
    }
}
