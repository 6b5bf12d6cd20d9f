//! Writing to a terminal or a pipe.

use std::io::Write;

use chrono::TimeDelta;
use comfy_table::{ColumnConstraint, ContentArrangement, Table};
use serde_json::Value;

use crate::Result;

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
pub fn tame(text: &str) -> String {
    let tame =
        |c: char| if c.is_control() && c != '\n' && c != '\t' { c.escape_default().collect() } else { c.to_string() };
    text.chars().map(tame).collect()
}

/// Columns as kubectl draws them. On a terminal, the last one wraps.
pub fn table(header: &[&str], rows: impl IntoIterator<Item = Vec<String>>) -> String {
    let mut table = Table::new();
    table.load_preset(comfy_table::presets::NOTHING).set_header(header);
    table.add_rows(rows.into_iter().map(|row| row.into_iter().map(|cell| tame(&cell))));
    if let Some((_, width)) = console::Term::stdout().size_checked() {
        table.set_content_arrangement(ContentArrangement::Dynamic).set_width(width);
        table.set_constraints(vec![ColumnConstraint::ContentWidth; header.len() - 1]);
    }
    table.column_iter_mut().for_each(|column| _ = column.set_padding((0, 2)));
    table.trim_fmt() + "\n"
}

/// A span of time in its two largest units, rounded up to a second.
pub fn span(time: TimeDelta) -> String {
    match (time.num_milliseconds().max(0) + 999) / 1000 {
        seconds @ ..60 => format!("{seconds}s"),
        seconds @ ..3600 => format!("{}m{:02}s", seconds / 60, seconds % 60),
        seconds @ ..86_400 => format!("{}h{:02}m", seconds / 3600, seconds / 60 % 60),
        seconds => format!("{}d{}h", seconds / 86_400, seconds / 3600 % 24),
    }
}
