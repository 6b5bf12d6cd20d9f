//! Writing to a terminal or a pipe.

use std::io::Write;

use chrono::TimeDelta;
use comfy_table::{ColumnConstraint, ContentArrangement, Table};
use serde_json::Value;

use crate::plugin::Result;

#[derive(Clone, Copy, clap::ValueEnum)]
pub enum Format {
    Json,
    Yaml,
}

impl Format {
    pub fn print(self, value: &Value) -> Result<()> {
        print(&match self {
            Self::Json => format!("{value:#}\n"),
            Self::Yaml => installer_api::manifest::to_yaml(value),
        })
    }
}

pub fn print(text: &str) -> Result<()> {
    Ok(std::io::stdout().write_all(text.as_bytes())?)
}

/// Text from the cluster, with each character that a terminal would obey written as an escape.
pub fn escape_controls(text: &str) -> String {
    let escape = |c: char| {
        if c.is_control() && c != '\n' && c != '\t' {
            c.escape_default().collect()
        } else {
            c.to_string()
        }
    };
    text.chars().map(escape).collect()
}

/// Columns as kubectl draws them. On a terminal, the last one wraps.
pub fn table(header: &[&str], rows: impl IntoIterator<Item = Vec<String>>) -> String {
    let mut table = Table::new();
    table
        .load_preset(comfy_table::presets::NOTHING)
        .set_header(header);
    table.add_rows(
        rows.into_iter()
            .map(|row| row.into_iter().map(|cell| escape_controls(&cell))),
    );
    if let Some((_, width)) = console::Term::stdout().size_checked() {
        table
            .set_content_arrangement(ContentArrangement::Dynamic)
            .set_width(width);
        table.set_constraints(vec![ColumnConstraint::ContentWidth; header.len() - 1]);
    }
    for column in table.column_iter_mut() {
        column.set_padding((0, 2));
    }
    table.trim_fmt() + "\n"
}

/// A span of time in its two largest units, rounded up to a second.
pub fn format_duration(time: TimeDelta) -> String {
    match (time.num_milliseconds().max(0) + 999) / 1000 {
        seconds @ ..60 => format!("{seconds}s"),
        seconds @ ..3600 => format!("{}m{:02}s", seconds / 60, seconds % 60),
        seconds @ ..86_400 => format!("{}h{:02}m", seconds / 3600, seconds / 60 % 60),
        seconds => format!("{}d{}h", seconds / 86_400, seconds / 3600 % 24),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_terminal_gets_no_control_character_from_the_cluster() {
        assert_eq!(escape_controls("a\x1b[2J\tb\n"), "a\\u{1b}[2J\tb\n");
    }

    #[test]
    fn a_duration_has_two_units_and_rounds_up() {
        let formatted = [-5, 1, 61_000, 3_660_000, 90_000_000]
            .map(|millis| format_duration(TimeDelta::milliseconds(millis)));
        assert_eq!(formatted, ["0s", "1s", "1m01s", "1h01m", "1d1h"]);
    }
}
