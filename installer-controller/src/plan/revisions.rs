//! Whether the latest revision holds what is wanted, and if not, what the next one should hold.

use std::collections::BTreeMap;
use std::sync::Arc;

use installer_api::Revision;
use installer_api::manifest::{Input, InputKind, Manifest, ManifestError};
use installer_api::protocol::{
    Layout, Lookup, ReadObject, RevisionMarker, SharedCopies, Snapshot, SnapshotError, Variables,
    names,
};
use installer_api::resource::Status;

use super::{DegradedCause, Desired, Nodes, Source, rendering};

/// How many stable revisions a new one is compared with: the one that runs, and the one before it.
const COMPARED_REVISIONS: usize = 2;

/// The revisions that exist, and what to do about them.
#[derive(Clone, Debug, Default)]
pub struct Revisions {
    /// The UID of each complete revision's status ConfigMap.
    pub uids: BTreeMap<Revision, String>,
    /// The newest revision, unless one of its copies is missing.
    pub latest: Option<Latest>,
    /// Whether another is needed.
    pub next: Next,
    /// Whether a pin keeps a different template, or different inputs, from the nodes.
    pub is_spec_hidden: bool,
}

/// The newest revision.
#[derive(Clone, Debug)]
pub struct Latest {
    /// Its number.
    pub number: Revision,
    /// Its pod, before it has a node's values and its volumes are mounted from that node's disk.
    pub pod: Manifest,
    /// Its variables.
    pub variables: Arc<Variables>,
    /// A stable revision that differs from it in its variables alone, with those.
    pub other_values: Option<(Revision, Arc<Variables>)>,
    /// Whether it ships library-go's startup monitor, which then decides about falling back.
    pub ships_monitor: bool,
    /// Whether it is the release that the operator is about to claim.
    pub is_release: bool,
    /// Whether its pod is given a Secret, so that the pod's output must stay out of the API.
    pub reads_secret: bool,
    /// The pinned revision or a recent stable one, if that has the same pod and files.
    pub same_as: Option<Revision>,
    /// The same, or one that differs only by a forced restart.
    pub repeats: Option<Revision>,
}

impl Latest {
    /// Whether it is known to give `node` the same pod and files as the revision `current` does.
    pub(super) fn leaves_unchanged(&self, node: &str, current: Revision) -> bool {
        self.other_values
            .as_ref()
            .is_some_and(|(revision, earlier)| {
                *revision == current
                    && earlier
                        .values(node)
                        .is_ok_and(|values| self.variables.values(node) == Ok(values))
            })
    }
}

/// Whether another revision is needed.
#[derive(Clone, Debug, Default)]
pub enum Next {
    /// The latest one holds what is wanted.
    #[default]
    None,
    /// This one is needed.
    Create(NewRevision),
    /// One is needed, once the pod and its inputs have been quiet for a moment. No node is started.
    Debouncing,
    /// One is needed, and waits because these inputs keep changing. The latest goes on rolling out.
    RateLimited(Vec<Input>),
    /// One may be needed, but cannot be created yet. The latest goes on rolling out.
    Deferred(DegradedCause),
    /// What is wanted cannot be made into a revision. No node is started.
    Refused(DegradedCause),
}

/// A revision to create.
#[derive(Clone, Debug, PartialEq)]
pub struct NewRevision {
    /// Its number.
    pub number: Revision,
    /// What changed, in library-go's words.
    pub reason: String,
    /// Its pod and inputs.
    pub snapshot: Snapshot,
    /// One selected node for each distinct rendering of the pod.
    pub distinct_nodes: Vec<String>,
    /// The inputs that differ from the latest revision's.
    pub changed: Vec<Input>,
    /// Whether it goes back to the pinned or the stable revision, which must not wait.
    pub is_return: bool,
}

/// Compares what `desired` asks for with the stored revisions.
///
/// `owner_uid` is the resource's UID, and `markers` comes from a watch, which may lag behind its `status`.
pub fn assess(
    desired: &Desired,
    owner_uid: &str,
    status: &Status,
    nodes: &Nodes,
    markers: &BTreeMap<Revision, RevisionMarker>,
    read: ReadObject,
) -> Revisions {
    let layout = desired.layout();
    let announced = status.latest();
    // A deleted set's revisions stay until the garbage collector removes them.
    let is_ours = |marker: &RevisionMarker| {
        !layout.rules.is_owned_by_resource
            || marker
                .owner_uid
                .as_deref()
                .is_none_or(|uid| uid == owner_uid)
    };
    let mut uids = BTreeMap::new();
    let mut highest_taken = announced;
    for (number, marker) in markers {
        if !is_ours(marker) {
            highest_taken = highest_taken.max(Some(*number));
        } else if marker.ready {
            uids.insert(*number, marker.uid.clone());
        }
    }
    let newest = uids.keys().next_back().copied().max(announced);
    if let Some(number) = newest
        && !uids.contains_key(&number)
        && let Lookup::Found(configmap) =
            read(InputKind::ConfigMap, &layout.names.revision_status(number))
    {
        let marker = RevisionMarker::from(&configmap.metadata);
        if marker.ready && is_ours(&marker) {
            uids.insert(number, marker.uid);
        }
    }

    let mut stored = |number: Option<Revision>| {
        let number = number.filter(|number| uids.contains_key(number))?;
        Some((number, Snapshot::stored(&layout, number, read).ok()?))
    };
    let latest = stored(newest);
    // What an undo or a revert goes back to.
    let mut candidates = match desired.policy.pinned {
        Some(pinned) => vec![pinned],
        None => status.stable_revisions(),
    };
    candidates.retain(|number| Some(*number) != newest);
    let earlier: Vec<Stored> = candidates
        .into_iter()
        .take(COMPARED_REVISIONS)
        .filter_map(|number| stored(Some(number)))
        .collect();

    let next_number = newest.max(highest_taken).unwrap_or(0).saturating_add(1);
    let wanted_now = wanted(desired, desired.policy.pinned, &layout, &uids, nodes, read);
    let mut is_spec_hidden = false;
    if let (Ok(pinned), Some(_)) = (&wanted_now, desired.policy.pinned) {
        let unpinned = wanted(desired, None, &layout, &uids, nodes, read);
        is_spec_hidden = !unpinned.is_ok_and(|unpinned| is_same(&layout, &unpinned, pinned));
    }
    let next = match wanted_now {
        _ if !desired.policy.managed => Next::Deferred(DegradedCause::RevisionDeferred(
            "the resource is not managed".into(),
        )),
        Ok(wanted) => compare(
            desired,
            &layout,
            wanted,
            latest.as_ref(),
            &earlier,
            next_number,
            nodes,
        ),
        Err(cause @ DegradedCause::UnreadableInput { .. }) => Next::Deferred(cause),
        Err(cause) => Next::Refused(cause),
    };

    let latest = latest.map(|(number, snapshot)| {
        // A pinned revision's copy may differ from it in the reason for a forced restart alone.
        let is_pinned_copy = desired.policy.pinned.is_some() && matches!(next, Next::None);
        let same = earlier
            .iter()
            .find(|(_, earlier)| is_pinned_copy || is_same(&layout, &snapshot, earlier));
        let without_restart = |snapshot: &Snapshot| {
            let mut snapshot = snapshot.clone();
            snapshot.set_redeploy_reason(&layout, "any");
            snapshot
        };
        let restarted = || {
            earlier.iter().find(|(_, earlier)| {
                is_same(
                    &layout,
                    &without_restart(&snapshot),
                    &without_restart(earlier),
                )
            })
        };
        let has_other_values = |(_, earlier): &&Stored| {
            !snapshot.variables.definitions.is_empty()
                && snapshot.variables.rendered_volumes == earlier.variables.rendered_volumes
                && snapshot.is_same_but_for_variables(&layout, earlier)
        };
        Latest {
            other_values: earlier
                .iter()
                .find(has_other_values)
                .map(|(number, earlier)| (*number, earlier.variables.clone())),
            same_as: same.map(|(number, _)| *number),
            repeats: same.or_else(restarted).map(|(number, _)| *number),
            ..describe_latest(desired, &layout, number, snapshot)
        }
    });
    Revisions {
        uids,
        latest,
        next,
        is_spec_hidden,
    }
}

/// A stored revision, with its number.
type Stored = (Revision, Snapshot);

/// Whether the two give the same pod and files to every node that both know.
fn is_same(layout: &Layout, left: &Snapshot, right: &Snapshot) -> bool {
    left.variables.agrees_with(&right.variables) && left.is_same_but_for_variables(layout, right)
}

fn compare(
    desired: &Desired,
    layout: &Layout,
    mut wanted: Snapshot,
    latest: Option<&Stored>,
    earlier: &[Stored],
    number: Revision,
    nodes: &Nodes,
) -> Next {
    // A node that has left is no reason for a revision.
    if let Some((_, latest)) = latest
        && latest.variables.covers(&wanted.variables)
    {
        wanted.set_variables(layout, latest.variables.clone());
    }
    let changes = wanted.changes_since(latest.map(|(_, snapshot)| snapshot));
    if !changes.is_empty() {
        let distinct_nodes = rendering::distinct_nodes(&wanted.variables, desired, nodes);
        if let Err(cause) = rendering::validate(desired, layout, &wanted, &distinct_nodes) {
            return Next::Refused(cause);
        }
        let mut reasons: Vec<String> = changes.iter().map(ToString::to_string).collect();
        if let Some(pinned) = desired.policy.pinned {
            reasons.insert(0, format!("pinned to revision {pinned}"));
        }
        wanted.shared = SharedCopies::default();
        for (number, stored) in earlier.iter().chain(latest) {
            wanted.share_copies_of(layout, *number, stored);
        }
        return Next::Create(NewRevision {
            number,
            reason: reasons.join(","),
            changed: changes.into_iter().map(|change| change.input).collect(),
            is_return: desired.policy.pinned.is_some()
                || earlier
                    .iter()
                    .any(|(_, stable)| is_same(layout, &wanted, stable)),
            distinct_nodes,
            snapshot: wanted,
        });
    }
    // A new revision restarts every pod, so none is created on the mere chance of a change.
    if let Some((latest, snapshot)) = latest
        && let Some((input, cause)) = snapshot.unreadable_input()
    {
        let object = input
            .kind
            .describe(&snapshot.shared.copy_name(&layout.names, input, *latest));
        return Next::Deferred(DegradedCause::UnreadableInput {
            object,
            cause: cause.into(),
        });
    }
    Next::None
}

fn describe_latest(
    desired: &Desired,
    layout: &Layout,
    number: Revision,
    snapshot: Snapshot,
) -> Latest {
    let monitor_key = names::monitor_manifest(&desired.pod_name);
    let configmap = snapshot.summary_of(&layout.pod_input);
    let certs = desired.certs.iter().flat_map(|certs| &certs.inputs);
    let mut inputs = snapshot.inputs.keys().chain(certs);
    Latest {
        number,
        ships_monitor: configmap
            .is_some_and(|configmap| configmap.keys().contains(monitor_key.as_str())),
        is_release: true,
        reads_secret: inputs.any(|input| input.kind == InputKind::Secret),
        same_as: None,
        repeats: None,
        other_values: None,
        variables: snapshot.variables,
        pod: snapshot.pod,
    }
}

/// What the next revision would hold, if it were `pinned` so.
fn wanted(
    desired: &Desired,
    pinned: Option<Revision>,
    layout: &Layout,
    uids: &BTreeMap<Revision, String>,
    nodes: &Nodes,
    read: ReadObject,
) -> Result<Snapshot, DegradedCause> {
    if let Some(invalid) = &desired.invalid {
        return Err(DegradedCause::InvalidSpec(invalid.clone()));
    }
    let invalid =
        |error: ManifestError| DegradedCause::InvalidTemplate(layout.describe_invalid_pod(&error));
    let to_cause = |error: SnapshotError| match (error, pinned) {
        (SnapshotError::UnreadableInput(input, cause), _) => DegradedCause::UnreadableInput {
            object: input.to_string(),
            cause,
        },
        (_, Some(pinned)) => DegradedCause::MissingCopy(pinned),
        (SnapshotError::InvalidPod(error), None) => invalid(error),
        (SnapshotError::MissingInput(input), None) => DegradedCause::MissingInput {
            input,
            namespace: desired.namespace.clone(),
        },
    };
    let snapshot = match (pinned, &desired.source) {
        (Some(pinned), _) if !uids.contains_key(&pinned) => {
            return Err(DegradedCause::PinnedRevisionMissing(pinned));
        }
        (Some(pinned), _) => Snapshot::stored(layout, pinned, read),
        (None, Source::Template { template, .. }) => Snapshot::from_template(
            layout,
            template,
            &desired.namespace,
            &desired.pod_name,
            read,
        ),
        (None, Source::ConfigMap { .. }) => Snapshot::from_configmap(layout, read),
    };
    let mut snapshot = snapshot.map_err(to_cause)?;
    if let Some((input, cause)) = snapshot.unreadable_input() {
        return Err(to_cause(SnapshotError::UnreadableInput(
            input.clone(),
            cause.into(),
        )));
    }
    let variables = match pinned {
        Some(_) => Variables::clone(&snapshot.variables),
        None => Variables::new(&desired.variables, &desired.rendered_volumes),
    };
    snapshot.set_variables(layout, rendering::read_nodes(variables, desired, nodes));
    rendering::validate(desired, layout, &snapshot, &[])?;
    snapshot.set_redeploy_reason(layout, &desired.redeploy_reason);

    for input in desired.certs.iter().flat_map(|certs| &certs.inputs) {
        if !input.optional && read(input.kind, &input.name) == Lookup::Absent {
            return Err(DegradedCause::MissingInput {
                input: input.clone(),
                namespace: desired.namespace.clone(),
            });
        }
    }
    Ok(snapshot)
}
