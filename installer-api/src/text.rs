//! Small conversions to and from text.

use std::time::Duration;

/// `text` as one line of at most `limit` bytes, with nothing in it that a terminal would obey.
pub fn one_line(text: &str, limit: usize) -> String {
    let words: Vec<&str> =
        text.split(|c: char| c.is_control() || c.is_whitespace()).filter(|word| !word.is_empty()).collect();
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

/// Reads a duration in Go's syntax, such as `1m30s`. It may not be negative, or longer than a year.
pub fn duration(text: &str) -> Result<Duration, String> {
    match text.parse::<kube::core::Duration>() {
        Ok(parsed) if !text.is_empty() && !parsed.is_negative() && parsed <= Duration::from_hours(24 * 365) => {
            Ok(parsed.into())
        }
        Ok(_) => Err(format!("{text:?} is not a duration between zero and a year")),
        Err(error) => Err(format!("{text:?} is not a duration such as 90s or 1m30s: {error}")),
    }
}

/// Reads a [`duration`] that may not be zero.
pub fn positive_duration(text: &str) -> Result<Duration, String> {
    Some(duration(text)?).filter(|parsed| !parsed.is_zero()).ok_or_else(|| "the duration may not be zero".into())
}

/// The first few of `items`, and how many more there are.
pub fn some_of(items: &[impl AsRef<str>], separator: &str) -> String {
    const SHOWN: usize = 5;
    let shown = items.iter().take(SHOWN).map(AsRef::as_ref).collect::<Vec<_>>().join(separator);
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
        for (text, millis) in [("0", 0), ("1m30s", 90_000), ("1.5h", 5_400_000), ("2000µs", 2), ("+1s", 1000)] {
            assert_eq!(duration(text), Ok(Duration::from_millis(millis)));
        }
        for text in ["", "5", "-1s", "1d", "s", "9999999h"] {
            assert!(duration(text).is_err(), "{text}");
        }
    }
}
