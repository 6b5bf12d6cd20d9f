//! Whether the latest revision holds what is wanted, and if not, what to cut.

use std::collections::BTreeMap;
use std::sync::Arc;

use installer_api::Revision;
use installer_api::input::{Content, Input, Kind};
use installer_api::manifest::{Manifest, ManifestError};
use installer_api::names::{self, POD_KEY, REDEPLOY_KEY};
use installer_api::template;

use super::{Desired, Problem, Source};

/// The revisions that exist, and what to do about them.
#[derive(Clone, Debug, Default)]
pub struct Revisions {
    /// The UID of each complete revision's status ConfigMap.
    pub uids: BTreeMap<Revision, String>,
    /// The newest revision, if it is whole.
    pub latest: Option<Latest>,
    /// Whether another is needed.
    pub next: Next,
}

/// The newest revision.
#[derive(Clone, Debug)]
pub struct Latest {
    /// Its number.
    pub number: Revision,
    /// Its pod, before placeholders are replaced and volumes are mounted.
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
    /// This one is.
    Cut(Cut),
    /// One is, and the operator says not yet. The latest goes on rolling out.
    Deferred(String),
    /// What is wanted cannot be made into one. No node is started.
    Refused(Problem),
}

/// A revision to cut.
#[derive(Clone, Debug, PartialEq)]
pub struct Cut {
    /// Its number.
    pub number: Revision,
    /// What changed, in library-go's words.
    pub reason: String,
    /// Its pod.
    pub pod: Manifest,
    /// What to copy. `None` is an optional input that is absent.
    pub copies: Copies,
}

type Copies = BTreeMap<Input, Option<Arc<Content>>>;

/// What a revision's status ConfigMap says about it.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Marker {
    pub uid: String,
    /// One with no mark counts as ready, and is then judged by its copies.
    pub ready: bool,
    pub owner_uid: Option<String>,
}

impl Marker {
    pub fn of(metadata: &kube::core::ObjectMeta) -> Self {
        let mark = metadata.annotations.as_ref().and_then(|annotations| annotations.get(names::annotation::READY));
        Self {
            uid: metadata.uid.clone().unwrap_or_default(),
            ready: mark.is_none_or(|mark| mark == "true"),
            owner_uid: metadata.owner_references.iter().flatten().next().map(|owner| owner.uid.clone()),
        }
    }
}

/// Reads ConfigMaps and Secrets by name.
pub(crate) type Read<'a> = &'a mut dyn FnMut(Kind, &str) -> Option<Arc<Content>>;

struct Snapshot {
    pod: Manifest,
    copies: Copies,
}

pub(crate) fn assess(
    desired: &Desired,
    own_uid: &str,
    announced: Option<Revision>,
    markers: &BTreeMap<Revision, Marker>,
    read: Read,
) -> Revisions {
    // A deleted set's revisions linger until they are collected. Only their numbers count.
    let is_ours =
        |marker: &Marker| !desired.is_template() || marker.owner_uid.as_deref().is_none_or(|uid| uid == own_uid);
    let complete = markers.iter().filter(|(_, marker)| marker.ready && is_ours(marker));
    let mut uids: BTreeMap<Revision, String> = complete.map(|(number, marker)| (*number, marker.uid.clone())).collect();
    let newest = uids.keys().next_back().copied().max(announced);
    // The watch may lag behind the status.
    if let Some(number) = newest.filter(|number| !uids.contains_key(number)) {
        let marker =
            read(Kind::ConfigMap, &desired.names().revision_status(number)).map(|found| Marker::of(&found.metadata));
        uids.extend(marker.filter(|marker| marker.ready && is_ours(marker)).map(|marker| (number, marker.uid)));
    }
    let held = newest
        .filter(|number| uids.contains_key(number))
        .and_then(|number| Some((number, stored(desired, number, read).ok()?)));
    let taken = markers.iter().filter(|(_, marker)| !is_ours(marker)).map(|(number, _)| *number).max();
    let number = newest.max(taken).unwrap_or(0).saturating_add(1);

    let next = match wanted(desired, &uids, read) {
        _ if !desired.policy.managed => Next::Deferred("the resource is not managed".into()),
        Err(problem) => Next::Refused(problem),
        Ok(wanted) => match changes(held.as_ref().map(|(_, held)| &held.copies), &wanted.copies) {
            changes if changes.is_empty() => Next::None,
            changes => {
                let pinned = desired.policy.pinned.map(|pinned| format!("pinned to revision {pinned}"));
                let reason = Vec::from_iter(pinned.into_iter().chain(changes)).join(",");
                Next::Cut(Cut { number, reason, pod: wanted.pod, copies: wanted.copies })
            }
        },
    };
    let latest = held.map(|(number, Snapshot { pod, copies })| {
        let monitor_key = names::monitor_manifest(&desired.pod_name);
        let ships_monitor =
            matches!(copies.get(&desired.pod_input()), Some(Some(source)) if source.text.contains_key(&monitor_key));
        let secrets =
            copies.into_iter().filter(|(input, _)| input.kind == Kind::Secret).filter_map(|(_, content)| content);
        Latest { number, pod, ships_monitor, is_release: true, secrets: secrets.collect() }
    });
    Revisions { uids, latest, next }
}

fn changes(held: Option<&Copies>, wanted: &Copies) -> Vec<String> {
    let change = |(input, content): (&Input, &Option<Arc<Content>>)| {
        let before = held.and_then(|held| held.get(input)?.as_deref());
        let is_same = Content::same(before, content.as_deref()) && (before.is_some() || input.optional);
        let (need, verb) = (
            if input.optional { "optional" } else { "required" },
            if before.is_some() { "changed" } else { "been created" },
        );
        (!is_same).then(|| format!("{need} {input} has {verb}"))
    };
    wanted.iter().filter_map(change).collect()
}

fn wanted(desired: &Desired, uids: &BTreeMap<Revision, String>, read: Read) -> Result<Snapshot, Problem> {
    if let Some(invalid) = &desired.invalid {
        return Err(Problem::new("InvalidSpec", invalid));
    }
    let mut snapshot = match (desired.policy.pinned, &desired.source) {
        (Some(pinned), _) if uids.contains_key(&pinned) => stored(desired, pinned, read)?,
        (Some(pinned), _) => {
            let message = format!(
                "spec.pinnedRevision: revision {pinned} does not exist; pin one that `kubectl staticpod history` lists"
            );
            return Err(Problem::new("InvalidSpec", message));
        }
        (None, Source::Template { template, .. }) => {
            let pod = Manifest::from_template(template, &desired.namespace, &desired.pod_name)
                .map_err(|error| invalid(desired, error))?;
            let source =
                Content { text: [(POD_KEY.into(), format!("{:#}\n", pod.value()))].into(), ..Content::default() };
            gather(desired, Arc::new(source), &mut |input| read(input.kind, &input.name))?
        }
        (None, Source::ConfigMap { name, .. }) => {
            let source = read(Kind::ConfigMap, name).ok_or_else(|| missing(desired, &desired.pod_input()))?;
            gather(desired, source, &mut |input| read(input.kind, &input.name))?
        }
    };
    check(desired, &snapshot).map_err(|error| invalid(desired, error))?;
    if let Some(Some(source)) = snapshot.copies.get_mut(&desired.pod_input())
        && source.text.get(REDEPLOY_KEY).map_or("", String::as_str) != desired.redeploy_reason
        // An operator that renders the ConfigMap may set the key itself.
        && (desired.is_template() || !desired.redeploy_reason.is_empty())
    {
        let text = &mut Arc::make_mut(source).text;
        text.insert(REDEPLOY_KEY.into(), desired.redeploy_reason.clone());
        text.retain(|key, value| key != REDEPLOY_KEY || !value.is_empty());
    }
    for input in desired.certs.iter().flat_map(|certs| &certs.inputs).filter(|input| !input.optional) {
        read(input.kind, &input.name).ok_or_else(|| missing(desired, input))?;
    }
    Ok(snapshot)
}

fn stored(desired: &Desired, number: Revision, read: Read) -> Result<Snapshot, Problem> {
    let names = desired.names();
    let mut read_copy = |input: &Input| read(input.kind, &names.copy(&input.name, number));
    let broken =
        || Problem::new("MissingInput", format!("revision {number} has lost one of its copies; use another revision"));
    let source = read_copy(&desired.pod_input()).ok_or_else(broken)?;
    gather(desired, source, &mut read_copy).map_err(|_| broken())
}

/// Reads the pod from `source`, and then its inputs.
fn gather(
    desired: &Desired,
    source: Arc<Content>,
    read: &mut dyn FnMut(&Input) -> Option<Arc<Content>>,
) -> Result<Snapshot, Problem> {
    let text =
        source.text.get(POD_KEY).ok_or_else(|| invalid(desired, ManifestError::field("data", "has no such key")))?;
    let (pod, inputs) = match &desired.source {
        Source::Template { .. } => {
            let pod = Manifest::parse(text.as_bytes()).map_err(|error| invalid(desired, error))?;
            let volumes = template::volumes(&pod).map_err(|error| invalid(desired, error))?;
            (pod, template::inputs(&volumes))
        }
        Source::ConfigMap { inputs, .. } => {
            let text = template::fill_placeholders(text, 1, "node");
            (Manifest::parse(text.as_bytes()).map_err(|error| invalid(desired, error))?, inputs.clone())
        }
    };
    // All are read before any is missed, so that the caller learns every name in one pass.
    let mut copies: Copies = inputs.into_iter().map(|input| (input.clone(), read(&input))).collect();
    if let Some((input, _)) = copies.iter().find(|(input, content)| content.is_none() && !input.optional) {
        return Err(missing(desired, input));
    }
    copies.insert(desired.pod_input(), Some(source));
    Ok(Snapshot { pod, copies })
}

/// Makes the installer's own checks, before there is a revision for them to fail.
fn check(desired: &Desired, Snapshot { pod, copies }: &Snapshot) -> Result<(), ManifestError> {
    if pod.full_name() != format!("{}/{}", desired.namespace, desired.pod_name) {
        let problem = format!(
            "names the pod {}, but it is looked for as {}/{}",
            pod.full_name(),
            desired.namespace,
            desired.pod_name
        );
        return Err(ManifestError::field("metadata", problem));
    }
    if desired.policy.startup_monitor == Some(true) && !desired.wants_monitor(pod) {
        return Err(ManifestError::field(
            "spec",
            "a startup monitor needs hostNetwork and an httpGet or tcpSocket probe",
        ));
    }
    if desired.is_template() {
        for volume in template::volumes(pod)? {
            let source = copies.iter().find(|(input, _)| input.is_same_object(&volume.input));
            volume.files(source.and_then(|(_, content)| content.as_deref()))?;
        }
    }
    as_on_a_node(desired, pod)?.check()
}

/// `pod` with its inputs mounted from a stand-in folder.
pub(crate) fn as_on_a_node(desired: &Desired, pod: &Manifest) -> Result<Manifest, ManifestError> {
    let volumes = if desired.is_template() { template::volumes(pod)? } else { Vec::new() };
    template::mount(pod.clone(), &volumes, names::RESOURCE_DIR.as_ref())
}

fn invalid(desired: &Desired, error: ManifestError) -> Problem {
    let message = match (&desired.source, &error) {
        (Source::Template { .. }, ManifestError::Field { .. }) => format!("spec.template.{error}"),
        (Source::Template { .. }, _) => format!("spec.template: {error}"),
        (Source::ConfigMap { name, .. }, _) => format!("{POD_KEY} of configmap/{name}: {error}"),
    };
    Problem::new("InvalidTemplate", message)
}

fn missing(desired: &Desired, input: &Input) -> Problem {
    Problem::new(
        "MissingInput",
        format!("{input} does not exist in {}; create it, or mark it optional", desired.namespace),
    )
}
