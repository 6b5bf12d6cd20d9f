//! Writing command-line flags from the same struct that parses them.

use std::convert::Infallible;
use std::path::{Path, PathBuf};
use std::time::Duration;

use serde::{Serialize, Serializer};
use serde_json::Value;

/// One `--name=value` for each field of `args`, and for each item of a list. `None` and `false` give none.
///
/// Derive both `clap::Args` and `Serialize`, with `rename_all = "kebab-case"`. Each flag's name then
/// comes from its field in both directions.
pub fn to_flags(args: &impl Serialize) -> Result<Vec<String>, serde_json::Error> {
    let mut flags = Vec::new();
    if let Value::Object(fields) = serde_json::to_value(args)? {
        for (name, value) in &fields {
            push_flag(&mut flags, name, value);
        }
    }
    Ok(flags)
}

fn push_flag(flags: &mut Vec<String>, name: &str, value: &Value) {
    match value {
        Value::Null | Value::Bool(false) => {}
        Value::Bool(true) => flags.push(format!("--{name}")),
        Value::String(text) => flags.push(format!("--{name}={text}")),
        Value::Array(items) => {
            for item in items {
                push_flag(flags, name, item);
            }
        }
        other => flags.push(format!("--{name}={other}")),
    }
}

/// Serializes a duration in Go's syntax, in which the flags take it.
pub fn go_duration<S: Serializer>(duration: &Duration, serializer: S) -> Result<S::Ok, S::Error> {
    serializer.collect_str(&format_args!("{}s", duration.as_secs_f64()))
}

/// Parses a path flag that may be empty. Go's flags allow that, and clap's own parser does not.
pub fn optional_path(text: &str) -> Result<PathBuf, Infallible> {
    Ok(text.into())
}

/// The value of a flag that [`optional_path`] parsed, unless it is empty.
pub fn non_empty_path(path: Option<&Path>) -> Option<&Path> {
    path.filter(|path| !path.as_os_str().is_empty())
}
