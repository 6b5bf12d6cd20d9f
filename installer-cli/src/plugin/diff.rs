//! `diff`: what differs between two revisions.

use std::collections::BTreeSet;
use std::time::Duration;

use console::style;
use installer_api::Revision;
use installer_api::client::Api;
use installer_api::manifest::{Content, InputKind, documents, to_yaml};
use installer_api::protocol::names::{POD_KEY, VARIABLES_KEY};
use serde::Serialize;
use serde_json::json;
use similar::TextDiff;

use super::output::{escape_controls, print};
use super::resource::{Name, Resource};
use super::revisions::{self, find};
use super::undo::previous;
use super::{Connection, Format, Result};

/// After this long, the diff of one file is no longer the shortest one.
const DIFF_TIMEOUT: Duration = Duration::from_secs(2);

#[derive(clap::Args)]
pub struct Args {
    /// A set, or one of OpenShift's resources such as etcd/cluster
    name: Name,
    /// The older revision [default: the one that `undo` would go back to]
    a: Option<Revision>,
    /// The newer revision [default: the latest]
    b: Option<Revision>,
    /// Print data instead of a unified diff
    #[arg(short, long, value_name = "FORMAT")]
    output: Option<Format>,
}

#[derive(Serialize)]
struct FileDiff {
    file: String,
    /// `added`, `changed` or `removed`.
    change: &'static str,
    /// `None` for a Secret, and for a file that is not text.
    diff: Option<String>,
}

impl Args {
    pub async fn run(self, connection: &Connection) -> Result<()> {
        let api = connection.connect().await?;
        let resource = Resource::get(&api, connection, &self.name).await?;
        let revisions =
            revisions::list(&api, &resource, &[InputKind::ConfigMap, InputKind::Secret]).await?;
        let new = match self.b {
            Some(number) => number,
            None => resource.latest()?,
        };
        let old = match self.a {
            Some(number) => number,
            None => previous(&resource, &Vec::from_iter(revisions.keys().copied()), new)?,
        };
        let (old_copies, new_copies) = (
            find(&resource, &revisions, old)?,
            find(&resource, &revisions, new)?,
        );
        let mut diffs = Vec::new();
        for input @ (kind, _) in old_copies
            .keys()
            .chain(new_copies.keys())
            .collect::<BTreeSet<_>>()
        {
            let (old_copy, new_copy) = (old_copies.get(input), new_copies.get(input));
            if old_copy != new_copy {
                let (before, after) = futures::try_join!(
                    read(&api, &resource, *kind, old_copy),
                    read(&api, &resource, *kind, new_copy)
                )?;
                diffs.extend(compare(&resource, input, (old, &before), (new, &after)));
            }
        }
        if let Some(format) = self.output {
            return format.print(&json!(diffs));
        }
        let mut text = String::new();
        for FileDiff { file, change, diff } in diffs {
            text += &match diff {
                Some(diff) => colorize(&diff),
                None => escape_controls(&format!("{file}: {change}\n")),
            };
        }
        print(&text)
    }
}

/// An input that a revision has no copy of is empty.
async fn read(
    api: &Api,
    resource: &Resource,
    kind: InputKind,
    copy: Option<&String>,
) -> Result<Content> {
    let Some(copy) = copy else {
        return Ok(Content::default());
    };
    Ok(api
        .get_content(&resource.namespace, kind, copy)
        .await?
        .unwrap_or_default())
}

/// Compares two revisions' copies of one input.
fn compare(
    resource: &Resource,
    (kind, name): &(InputKind, String),
    (old_number, old): (Revision, &Content),
    (new_number, new): (Revision, &Content),
) -> Vec<FileDiff> {
    let mut diffs = Vec::new();
    let (old_files, new_files) = (old.files(), new.files());
    let is_template = resource.is_template(*kind, name);
    for key in old_files
        .keys()
        .chain(new_files.keys())
        .collect::<BTreeSet<_>>()
    {
        let (before, after) = (old_files.get(key), new_files.get(key));
        let change = match (before, after) {
            _ if before == after => continue,
            (None, _) => "added",
            (_, None) => "removed",
            _ => "changed",
        };
        let file = if is_template {
            (*key).to_owned()
        } else {
            format!("{}/{key}", kind.describe(name))
        };
        let as_text = |bytes: Option<&&[u8]>| {
            as_text(
                bytes.copied().unwrap_or_default(),
                is_template && [POD_KEY, VARIABLES_KEY].contains(key),
            )
        };
        let mut diff = None;
        if *kind == InputKind::ConfigMap
            && let (Some(before), Some(after)) = (as_text(before), as_text(after))
            && before != after
        {
            let lines = TextDiff::configure()
                .timeout(DIFF_TIMEOUT)
                .diff_lines(&before, &after);
            diff = Some(
                lines
                    .unified_diff()
                    .header(
                        &format!("{old_number}/{file}"),
                        &format!("{new_number}/{file}"),
                    )
                    .to_string(),
            );
        }
        diffs.push(FileDiff { file, change, diff });
    }
    diffs
}

/// A file as text, unless it is binary. A set's pod and variables are stored as JSON, and read better as YAML.
fn as_text(bytes: &[u8], is_json: bool) -> Option<String> {
    if is_json {
        return Some(documents(bytes).ok()?.iter().map(to_yaml).collect());
    }
    String::from_utf8(bytes.into()).ok()
}

fn colorize(diff: &str) -> String {
    let line = |line: &str| match line.chars().next() {
        Some('+') => format!("{}\n", style(line).green()),
        Some('-') => format!("{}\n", style(line).red()),
        _ => format!("{line}\n"),
    };
    escape_controls(diff).lines().map(line).collect()
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::plugin::test_resource::set;

    #[test]
    fn a_secret_shows_only_which_keys_changed() {
        let diff = |kind, name: &str, key: &str| {
            let with = |text: &str| Content {
                text: [(key.into(), text.into())].into(),
                ..Content::default()
            };
            compare(
                &set(json!({})),
                &(kind, name.into()),
                (1, &with("old\n")),
                (2, &with("new\n")),
            )
            .remove(0)
        };
        let diffs = [
            diff(InputKind::Secret, "login", "password"),
            diff(InputKind::ConfigMap, "config", "a"),
        ];
        let config =
            "--- 1/configmap/config/a\n+++ 2/configmap/config/a\n@@ -1 +1 @@\n-old\n+new\n";
        let expected = json!([
            {"file": "secret/login/password", "change": "changed", "diff": null},
            {"file": "configmap/config/a", "change": "changed", "diff": config},
        ]);
        assert_eq!(json!(diffs), expected);
    }
}
