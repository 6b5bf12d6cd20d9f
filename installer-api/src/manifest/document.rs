//! YAML and JSON documents, read as Kubernetes reads them.

use std::collections::BTreeSet;

use serde_json::Value;
use serde_saphyr::DuplicateKeyPolicy;

use super::ManifestError;
use crate::text::one_line;

/// The most that a manifest may hold. The kubelet reads no more.
pub const MAX_BYTES: usize = 10 << 20;
/// How deeply YAML may nest. JSON may nest twice as deep.
const MAX_DEPTH: usize = 64;
/// How many values a file may hold, counting those that aliases stand for.
const MAX_VALUES: usize = 250_000;

/// Reads every document of a YAML or JSON file by YAML 1.1's rules, as Kubernetes does.
pub fn documents(bytes: &[u8]) -> Result<Vec<Value>, ManifestError> {
    read(bytes, DuplicateKeyPolicy::Error)
}

/// The same for a file that the kubelet may already be running: of a key that appears twice, the last counts.
pub fn lenient_documents(bytes: &[u8]) -> Result<Vec<Value>, ManifestError> {
    read(bytes, DuplicateKeyPolicy::LastWins)
}

fn read(bytes: &[u8], duplicates: DuplicateKeyPolicy) -> Result<Vec<Value>, ManifestError> {
    if bytes.len() > MAX_BYTES {
        return Err(ManifestError::TooLarge);
    }
    // A value takes far more memory than its text, so JSON's are counted before any is built.
    if bytes.trim_ascii_start().starts_with(b"{") && json_values(bytes) > MAX_VALUES {
        return Err(ManifestError::TooManyValues(MAX_VALUES));
    }
    // The kubelet reads JSON as JSON, which allows characters that YAML does not.
    if let Ok(document @ Value::Object(_)) = serde_json::from_slice(bytes) {
        return Ok(vec![document]);
    }
    let options = serde_saphyr::options! {
        legacy_octal_numbers: true,
        with_snippet: false,
        duplicate_keys: duplicates,
        budget: serde_saphyr::budget! {
            max_depth: MAX_DEPTH,
            max_nodes: MAX_VALUES,
            max_total_scalar_bytes: MAX_BYTES,
            enforce_alias_anchor_ratio: false,
        },
    };
    let documents: Vec<Value> =
        serde_saphyr::from_slice_multiple_with_options(bytes, options).map_err(syntax_error)?;
    Ok(documents
        .into_iter()
        .filter(|document| !document.is_null())
        .collect())
}

fn syntax_error(error: serde_saphyr::Error) -> ManifestError {
    // The parser's own message for this one gives advice about its options.
    if let serde_saphyr::Error::DuplicateMappingKey { key, location, .. } = &error {
        return ManifestError::Syntax(format!(
            "the key {:?} at line {} is a duplicate; the kubelet uses only the last one, so delete the other",
            one_line(key.as_deref().unwrap_or_default(), 100),
            location.line()
        ));
    }
    ManifestError::Syntax(one_line(&error.to_string(), 200))
}

/// Each value in JSON but the outermost follows a comma or an opening bracket that is outside any string.
fn json_values(bytes: &[u8]) -> usize {
    let mut count = 0;
    let mut is_in_string = false;
    let mut bytes = bytes.iter();
    while let Some(byte) = bytes.next() {
        match byte {
            b'"' => is_in_string = !is_in_string,
            b'\\' => _ = bytes.next(),
            b',' | b'[' | b'{' if !is_in_string => count += 1,
            _ => {}
        }
    }
    count
}

/// A value as YAML.
pub fn to_yaml(value: &Value) -> String {
    // JSON is YAML too.
    serde_saphyr::to_string(value).unwrap_or_else(|_| value.to_string())
}

/// The items of a list, or none if it is anything else.
pub fn items(value: &Value) -> &[Value] {
    value.as_array().map_or(&[], Vec::as_slice)
}

/// The items of the list `key` of `parent`, to change them. There are none if it is anything else.
pub fn items_mut<'a>(parent: &'a mut Value, key: &str) -> &'a mut [Value] {
    match parent.get_mut(key) {
        Some(Value::Array(items)) => items,
        _ => &mut [],
    }
}

/// The paths at which two values differ. It returns no value, which may be private.
pub fn differences(left: &Value, right: &Value) -> Vec<String> {
    let mut paths = Vec::new();
    collect_differences(left, right, "", &mut paths);
    paths
}

fn collect_differences(left: &Value, right: &Value, path: &str, paths: &mut Vec<String>) {
    match (left, right) {
        (Value::Object(left_fields), Value::Object(right_fields)) => {
            let keys: BTreeSet<&String> = left_fields.keys().chain(right_fields.keys()).collect();
            for key in keys {
                let path = format!("{path}.{key}");
                collect_differences(&left[key], &right[key], path.trim_start_matches('.'), paths);
            }
        }
        (Value::Array(left), Value::Array(right)) if left.len() == right.len() => {
            for (index, (left, right)) in left.iter().zip(right).enumerate() {
                collect_differences(left, right, &format!("{path}[{index}]"), paths);
            }
        }
        _ if left != right => paths.push(path.into()),
        _ => {}
    }
}
