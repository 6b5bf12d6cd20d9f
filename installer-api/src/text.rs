//! Small checks of text, and conversions to and from it.

use std::sync::Arc;
use std::time::Duration;

/// `text` as one line of at most `limit` bytes, with nothing in it that a terminal would obey.
pub fn one_line(text: &str, limit: usize) -> String {
    let words: Vec<&str> = text
        .split(|c: char| c.is_control() || c.is_whitespace())
        .filter(|word| !word.is_empty())
        .collect();
    let mut line = words.join(" ");
    if line.len() > limit {
        line.truncate(line.floor_char_boundary(limit.saturating_sub(3)));
        line.push_str("...");
    }
    line
}

/// The first 16 hex digits of the SHA-256 of `bytes`.
pub fn short_hash(bytes: &[u8]) -> String {
    hex::encode(&ring::digest::digest(&ring::digest::SHA256, bytes).as_ref()[..8])
}

/// Text that is not a usable duration.
#[derive(Clone, Debug, PartialEq, thiserror::Error)]
pub enum DurationError {
    /// It is not in Go's syntax.
    #[error("{0:?} is not a duration such as 90s or 1m30s: {1}")]
    Syntax(String, #[source] Arc<kube::core::duration::ParseError>),
    /// It is empty, negative, or longer than a year.
    #[error("{0:?} is not a duration between zero and a year")]
    OutOfRange(String),
    /// It is zero where that makes no sense.
    #[error("the duration may not be zero")]
    Zero,
}

/// Reads a duration in Go's syntax, such as `1m30s`. It may not be negative, or longer than a year.
pub fn duration(text: &str) -> Result<Duration, DurationError> {
    let parsed: kube::core::Duration = text
        .parse()
        .map_err(|error| DurationError::Syntax(text.into(), Arc::new(error)))?;
    if text.is_empty() || parsed.is_negative() || parsed > Duration::from_hours(24 * 365) {
        return Err(DurationError::OutOfRange(text.into()));
    }
    Ok(parsed.into())
}

/// Reads a [`duration`] that may not be zero.
pub fn positive_duration(text: &str) -> Result<Duration, DurationError> {
    let parsed = duration(text)?;
    if parsed.is_zero() {
        return Err(DurationError::Zero);
    }
    Ok(parsed)
}

/// Reads a number only as it would be written: with no sign and no leading zero.
pub fn canonical_number(text: &str) -> Option<i32> {
    text.parse()
        .ok()
        .filter(|parsed: &i32| *parsed >= 0 && parsed.to_string() == text)
}

/// Text that cannot be used as a name.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum NameError {
    /// It is not a DNS subdomain.
    #[error("{0:?} is not a valid name; use up to 253 lower-case letters, digits, '-' and '.'")]
    Object(String),
    /// It is not one path component.
    #[error("{0:?} is not a plain file name")]
    File(String),
    /// It begins with a dot.
    #[error("the kubelet would ignore {0:?}; use a name with no leading dot")]
    Hidden(String),
}

/// Checks that `name` can be an object's name, and so is safe in a URL and as a file name.
pub fn object_name(name: &str) -> Result<String, NameError> {
    let is_label = |label: &str| {
        !label.is_empty()
            && !label.starts_with('-')
            && !label.ends_with('-')
            && label
                .bytes()
                .all(|byte| matches!(byte, b'a'..=b'z' | b'0'..=b'9' | b'-'))
    };
    if name.len() > 253 || !name.split('.').all(is_label) {
        return Err(NameError::Object(name.into()));
    }
    Ok(name.into())
}

/// Checks that `name` is one path component.
pub fn file_name(name: &str) -> Result<String, NameError> {
    if matches!(name, "" | "." | "..") || name.len() > 255 || name.contains(['/', '\0']) {
        return Err(NameError::File(name.into()));
    }
    Ok(name.into())
}

/// Checks that the kubelet would read a manifest with this file name.
pub fn manifest_name(name: &str) -> Result<String, NameError> {
    if name.starts_with('.') {
        return Err(NameError::Hidden(name.into()));
    }
    file_name(name)
}

/// Joins the first few of `items`, and says how many more there are.
pub fn join_first_few(items: &[impl AsRef<str>], separator: &str) -> String {
    const SHOWN: usize = 5;
    let shown = items
        .iter()
        .take(SHOWN)
        .map(AsRef::as_ref)
        .collect::<Vec<_>>()
        .join(separator);
    match items.len().saturating_sub(SHOWN) {
        0 => shown,
        more => format!("{shown}{separator}and {more} more"),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_line_holds_no_control_characters_and_is_cut_between_characters() {
        assert_eq!(one_line("a\n\x1b[2J  b\u{9b}", 80), "a [2J b");
        assert_eq!(one_line("ééééé", 8), "éé...");
    }

    #[test]
    fn durations_follow_go() {
        for (text, millis) in [
            ("0", 0),
            ("1m30s", 90_000),
            ("1.5h", 5_400_000),
            ("2000µs", 2),
            ("+1s", 1000),
        ] {
            assert_eq!(duration(text), Ok(Duration::from_millis(millis)));
        }
        for text in ["", "5", "-1s", "1d", "s", "9999999h"] {
            assert!(duration(text).is_err(), "{text}");
        }
    }
}
