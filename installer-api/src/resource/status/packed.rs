//! How the nodes' entries are stored. A failed node's entry is mostly field names, and 5,000 of those
//! would pass etcd's limit, so a large set stores them as lines of words.

use std::borrow::Cow;
use std::fmt::Debug;

use schemars::JsonSchema;
use serde::de::Error;
use serde::{Deserialize, Deserializer, Serialize, Serializer};

use super::{NodeStatus, Status};
use crate::resource::Reason;

const NONE: &str = "-";

#[derive(Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct Entries<'a> {
    /// One entry for each node, by name.
    #[serde(default)]
    node_statuses: Vec<Cow<'a, NodeStatus>>,
    /// Above 2,000 nodes, the entries that record a failure and hold no message are here instead, a line each:
    /// nodeName, nodeUID, currentRevision, targetRevision, lastFailedRevision, lastFailedTime, lastFailedReason,
    /// lastFailedCount, lastFallbackCount and notReady, with "-" for an absent one, and then keptManifest if it is set.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    packed_node_statuses: Vec<String>,
}

pub fn serialize<S: Serializer>(all: &[NodeStatus], serializer: S) -> Result<S::Ok, S::Error> {
    let mut entries = Entries {
        node_statuses: Vec::new(),
        packed_node_statuses: Vec::new(),
    };
    for entry in all {
        if all.len() > Status::LARGE
            && entry.failed().is_some()
            && let Some(line) = pack(entry)
        {
            entries.packed_node_statuses.push(line);
        } else {
            entries.node_statuses.push(Cow::Borrowed(entry));
        }
    }
    entries.serialize(serializer)
}

pub fn deserialize<'de, D: Deserializer<'de>>(
    deserializer: D,
) -> Result<Vec<NodeStatus>, D::Error> {
    let Entries {
        node_statuses,
        packed_node_statuses: lines,
    } = Entries::deserialize(deserializer)?;
    let mut all: Vec<NodeStatus> = node_statuses.into_iter().map(Cow::into_owned).collect();
    for line in &lines {
        all.push(unpack(line).ok_or_else(|| {
            D::Error::custom(format!("packedNodeStatuses: cannot read {line:?}"))
        })?);
    }
    if !lines.is_empty() {
        // A writer that knows only `nodeStatuses` leaves stale lines behind, so of two entries the first counts.
        all.sort_by(|left, right| left.node_name.cmp(&right.node_name));
        all.dedup_by(|later, first| later.node_name == first.node_name);
    }
    Ok(all)
}

/// The entry's line, unless that would lose any of it.
fn pack(entry: &NodeStatus) -> Option<String> {
    fn word(value: Option<impl Debug>) -> String {
        value.map_or_else(|| NONE.into(), |value| format!("{value:?}"))
    }
    let words = [
        entry.node_name.clone(),
        entry.node_uid.clone().unwrap_or_else(|| NONE.into()),
        word(entry.current_revision),
        word(entry.target_revision),
        word(entry.last_failed_revision),
        word(entry.last_failed_time),
        word(entry.last_failed_reason.as_deref().and_then(Reason::parse)),
        word(entry.last_failed_count),
        word(entry.last_fallback_count),
        word(entry.not_ready.then_some(true)),
    ];
    let mut line = words.join(" ");
    if let Some(digest) = &entry.kept_manifest {
        line = format!("{line} {digest}");
    }
    (unpack(&line).as_ref() == Some(entry)).then_some(line)
}

fn unpack(line: &str) -> Option<NodeStatus> {
    fn read<T: std::str::FromStr>(word: &str) -> Option<Option<T>> {
        if word == NONE {
            return Some(None);
        }
        word.parse().ok().map(Some)
    }
    let words: Vec<&str> = line.split(' ').collect();
    let [
        name,
        uid,
        current,
        target,
        failed,
        time,
        reason,
        count,
        fallbacks,
        not_ready,
        ref kept @ ..,
    ] = words[..]
    else {
        return None;
    };
    Some(NodeStatus {
        node_name: name.into(),
        node_uid: read(uid)?,
        current_revision: read(current)?,
        kept_manifest: kept.first().map(ToString::to_string),
        target_revision: read(target)?,
        last_failed_revision: read(failed)?,
        last_failed_time: read(time)?,
        last_failed_reason: read(reason)?,
        last_failed_count: read(count)?,
        last_fallback_count: read(fallbacks)?,
        not_ready: read(not_ready)?.unwrap_or(false),
        ..NodeStatus::default()
    })
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn lines_join_the_entries_in_order_and_never_replace_one() {
        let lines = [
            "a uid 1 2 2 2027-01-02T03:04:05.678Z Halted 3 - true",
            "b - 1 - 1 - - - - -",
        ];
        let stored = json!({"nodeStatuses": [{"nodeName": "b", "currentRevision": 2}], "packedNodeStatuses": lines});
        let first = json!({
            "nodeName": "a", "nodeUID": "uid", "currentRevision": 1, "targetRevision": 2, "lastFailedRevision": 2,
            "lastFailedTime": "2027-01-02T03:04:05.678Z", "lastFailedReason": "Halted", "lastFailedCount": 3, "notReady": true,
        });
        let status = Status::deserialize(&stored).unwrap();
        assert_eq!(
            json!(status.node_statuses),
            json!([first, stored["nodeStatuses"][0]])
        );
        assert_eq!(pack(&status.node_statuses[0]).as_deref(), Some(lines[0]));
        assert!(Status::deserialize(json!({"packedNodeStatuses": ["a uid x"]})).is_err());
    }
}
