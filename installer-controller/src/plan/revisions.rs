//! Whether the latest revision holds what is wanted, and if not, what the next one should hold.

use std::collections::BTreeMap;
use std::sync::Arc;

use installer_api::Revision;
use installer_api::manifest::{Content, InputKind, Manifest, ManifestError};
use installer_api::protocol::{
    Layout, Lookup, ReadObject, RevisionMarker, Snapshot, SnapshotError, names,
};

use super::{DegradedCause, Desired, Source};

/// The revisions that exist, and what to do about them.
#[derive(Clone, Debug, Default)]
pub struct Revisions {
    /// The UID of each complete revision's status ConfigMap.
    pub uids: BTreeMap<Revision, String>,
    /// The newest revision, unless one of its copies is missing.
    pub latest: Option<Latest>,
    /// Whether another is needed.
    pub next: Next,
}

/// The newest revision.
#[derive(Clone, Debug)]
pub struct Latest {
    /// Its number.
    pub number: Revision,
    /// Its pod, before its volumes are mounted from a node's disk.
    pub pod: Manifest,
    /// Whether it ships library-go's startup monitor, which then decides about falling back.
    pub ships_monitor: bool,
    /// Whether it is the release that the operator is about to claim.
    pub is_release: bool,
    /// Its Secrets, whose values are kept out of status.
    pub secrets: Vec<Arc<Content>>,
}

/// Whether another revision is needed.
#[derive(Clone, Debug, Default)]
pub enum Next {
    /// The latest one holds what is wanted.
    #[default]
    None,
    /// This one is needed.
    Create(NewRevision),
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
}

/// Compares what `desired` asks for with the stored revisions.
///
/// `owner_uid` is the resource's UID, and `announced` is the latest revision in its status. `markers`
/// comes from a watch, which may lag behind that status.
pub fn assess(
    desired: &Desired,
    owner_uid: &str,
    announced: Option<Revision>,
    markers: &BTreeMap<Revision, RevisionMarker>,
    read: ReadObject,
) -> Revisions {
    let layout = desired.layout();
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

    let mut latest = None;
    if let Some(number) = newest
        && uids.contains_key(&number)
        && let Ok(snapshot) = Snapshot::stored(&layout, number, read)
    {
        latest = Some((number, snapshot));
    }
    let next_number = newest.max(highest_taken).unwrap_or(0).saturating_add(1);
    let next = match wanted(desired, &layout, &uids, read) {
        _ if !desired.policy.managed => Next::Deferred(DegradedCause::RevisionDeferred(
            "the resource is not managed".into(),
        )),
        Ok(wanted) => compare(desired, &layout, wanted, latest.as_ref(), next_number),
        Err(cause @ DegradedCause::UnreadableInput { .. }) => Next::Deferred(cause),
        Err(cause) => Next::Refused(cause),
    };
    let latest =
        latest.map(|(number, snapshot)| describe_latest(desired, &layout, number, snapshot));
    Revisions { uids, latest, next }
}

fn compare(
    desired: &Desired,
    layout: &Layout,
    wanted: Snapshot,
    latest: Option<&(Revision, Snapshot)>,
    number: Revision,
) -> Next {
    let changes = wanted.changes_since(latest.map(|(_, snapshot)| snapshot));
    if !changes.is_empty() {
        let mut reasons: Vec<String> = changes.iter().map(ToString::to_string).collect();
        if let Some(pinned) = desired.policy.pinned {
            reasons.insert(0, format!("pinned to revision {pinned}"));
        }
        return Next::Create(NewRevision {
            number,
            reason: reasons.join(","),
            snapshot: wanted,
        });
    }
    // A new revision restarts every pod, so none is created on the mere chance of a change.
    if let Some((latest, snapshot)) = latest
        && let Some((input, cause)) = snapshot.unreadable_input()
    {
        let object = input
            .kind
            .describe(&layout.names.copy(&input.name, *latest));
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
    let configmap = snapshot
        .inputs
        .get(&layout.pod_input)
        .and_then(Lookup::content);
    let monitor_key = names::monitor_manifest(&desired.pod_name);
    let ships_monitor =
        configmap.is_some_and(|configmap| configmap.text.contains_key(&monitor_key));
    let mut secrets = Vec::new();
    for (input, lookup) in snapshot.inputs {
        if let (InputKind::Secret, Lookup::Found(content)) = (input.kind, lookup) {
            secrets.push(content);
        }
    }
    Latest {
        number,
        pod: snapshot.pod,
        ships_monitor,
        is_release: true,
        secrets,
    }
}

/// What the next revision would hold.
fn wanted(
    desired: &Desired,
    layout: &Layout,
    uids: &BTreeMap<Revision, String>,
    read: ReadObject,
) -> Result<Snapshot, DegradedCause> {
    if let Some(invalid) = &desired.invalid {
        return Err(DegradedCause::InvalidSpec(invalid.clone()));
    }
    let invalid =
        |error: ManifestError| DegradedCause::InvalidTemplate(layout.describe_invalid_pod(&error));
    let to_cause = |error: SnapshotError| match (error, desired.policy.pinned) {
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
    let snapshot = match (desired.policy.pinned, &desired.source) {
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
    validate(desired, layout, &snapshot).map_err(invalid)?;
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

/// Makes the installer's own checks now, so that no revision is created that would fail them.
fn validate(desired: &Desired, layout: &Layout, snapshot: &Snapshot) -> Result<(), ManifestError> {
    let pod = &snapshot.pod;
    let expected_name = format!("{}/{}", desired.namespace, desired.pod_name);
    if pod.full_name() != expected_name {
        let problem = format!(
            "names the pod {}, but it is looked for as {expected_name}",
            pod.full_name()
        );
        return Err(ManifestError::field("metadata", problem));
    }
    if desired.policy.startup_monitor == Some(true) && !desired.wants_monitor(pod) {
        return Err(ManifestError::field(
            "spec",
            "a startup monitor needs hostNetwork and an httpGet or tcpSocket probe",
        ));
    }
    for volume in layout.volumes(pod)? {
        volume.files(snapshot.content_of(&volume.input))?;
    }
    layout.example_manifest(pod)?.validate()
}
