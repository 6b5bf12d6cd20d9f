//! A resource's stored revisions. Their content is read only where it is needed, since it can be large.

use std::collections::{BTreeMap, BTreeSet};

use futures::future::try_join_all;
use futures::{StreamExt, TryStreamExt, stream};
use installer_api::Revision;
use installer_api::client::{Api, ApiError, CONCURRENCY};
use installer_api::manifest::{Input, InputKind};
use installer_api::protocol::names::{POD_KEY, REDEPLOY_KEY};
use installer_api::protocol::{Layout, Lookup, RevisionMarker, SharedCopies, Snapshot, Variables};
use installer_api::text::canonical_number;
use kube::api::ListParams;
use serde::Deserialize;

use super::Result;
use super::resource::Resource;

/// The names of a revision's copies, by their inputs' kinds and names.
pub type Copies = BTreeMap<(InputKind, String), String>;

/// The complete revisions, with their copies of these kinds. Listing Secrets needs more rights.
pub async fn list(
    api: &Api,
    resource: &Resource,
    kinds: &[InputKind],
) -> Result<BTreeMap<Revision, Copies>> {
    let Resource {
        namespace, layout, ..
    } = resource;
    let params = &ListParams::default().labels(&layout.revision_selector());
    let list = |kind: &InputKind| {
        let objects = api.inputs(namespace, *kind);
        async move { objects.list_metadata(params).await }
    };
    let lists = try_join_all(kinds.iter().map(list)).await?;

    let names = &layout.names;
    let mut complete = BTreeSet::new();
    let mut revisions = BTreeMap::<Revision, Copies>::new();
    for (kind, list) in kinds.iter().zip(lists) {
        for object in list {
            let name = object.name.clone().unwrap_or_default();
            if let (InputKind::ConfigMap, Some(number)) = (kind, names.parse_revision_status(&name))
            {
                revisions.entry(number).or_default();
                complete.extend(RevisionMarker::from(&object).ready.then_some(number));
            } else if let Some((input, number)) = name
                .strip_prefix(&names.prefixed(""))
                .and_then(|name| name.rsplit_once('-'))
                && let Some(number) = canonical_number(number)
            {
                let copies = revisions.entry(number).or_default();
                copies.insert((*kind, input.into()), name.clone());
                for (kind, input, stored_by) in SharedCopies::of(&object).iter() {
                    copies.insert((kind, input.into()), names.copy(input, stored_by));
                }
            }
        }
    }
    revisions.retain(|number, _| complete.contains(number));
    Ok(revisions)
}

pub fn find<'a>(
    resource: &Resource,
    revisions: &'a BTreeMap<Revision, Copies>,
    number: Revision,
) -> Result<&'a Copies> {
    if let Some(copies) = revisions.get(&number) {
        return Ok(copies);
    }
    let kept: Vec<String> = revisions.keys().map(ToString::to_string).collect();
    Err(format!(
        "{} has no revision {number}; it keeps {}",
        resource.display_name(),
        kept.join(", ")
    )
    .into())
}

/// Whether the latest revision holds what the inputs hold now. Just after an edit, the status cannot say.
pub async fn has_latest_inputs(api: &Api, resource: &Resource) -> Result<bool> {
    let Some(latest) = resource.status.latest() else {
        return Ok(false);
    };
    let template = resource.spec["template"].as_object();
    let layout = match template {
        Some(_) => resource.layout.clone(),
        None => layout_of(api, resource, latest).await?,
    };

    // Reading the pod reveals its inputs, so this takes more than one round of requests.
    let mut objects = BTreeMap::<(InputKind, String), Lookup>::new();
    loop {
        let mut unread = BTreeSet::new();
        let read = &mut |kind, name: &str| {
            let key = (kind, name.to_owned());
            objects.get(&key).cloned().unwrap_or_else(|| {
                unread.insert(key);
                Lookup::Absent
            })
        };
        let stored = Snapshot::stored(&layout, latest, read);
        let wanted = match template {
            Some(template) => Snapshot::from_template(
                &layout,
                template,
                &resource.namespace,
                resource.name(),
                read,
            ),
            None => Snapshot::from_configmap(&layout, read),
        };
        if unread.is_empty() {
            let (Ok(stored), Ok(mut wanted)) = (stored, wanted) else {
                return Ok(false);
            };
            wanted.set_redeploy_reason(
                &layout,
                resource.spec[REDEPLOY_KEY].as_str().unwrap_or_default(),
            );
            // Only the controller reads the nodes, so their values are taken to be the same.
            let variables = Variables {
                definitions: Option::deserialize(&resource.spec["variables"])?.unwrap_or_default(),
                rendered_volumes: Option::deserialize(&resource.spec["renderedVolumes"])?
                    .unwrap_or_default(),
                from_nodes: stored.variables.from_nodes.clone(),
            };
            wanted.set_variables(&layout, variables.into());
            return Ok(wanted.changes_since(Some(&stored)).is_empty());
        }

        let reads = stream::iter(unread).map(|key| async move {
            let content = api.get_content(&resource.namespace, key.0, &key.1).await?;
            Ok::<_, ApiError>((key, Lookup::from(content)))
        });
        objects.extend(
            reads
                .buffer_unordered(CONCURRENCY)
                .try_collect::<Vec<_>>()
                .await?,
        );
    }
}

/// library-go's layout, with the inputs that `revision` has copies of.
async fn layout_of(api: &Api, resource: &Resource, revision: Revision) -> Result<Layout> {
    let mut revisions = list(api, resource, &[InputKind::ConfigMap, InputKind::Secret]).await?;
    let copies = revisions.remove(&revision).unwrap_or_default();
    let mut pod_configmap = resource.layout.pod_input.name.clone();
    if !copies.contains_key(&(InputKind::ConfigMap, pod_configmap.clone())) {
        for ((kind, input), copy) in copies
            .iter()
            .filter(|((kind, _), _)| *kind == InputKind::ConfigMap)
        {
            let content = api.get_content(&resource.namespace, *kind, copy).await?;
            if content.is_some_and(|content| content.text.contains_key(POD_KEY)) {
                pod_configmap = input.clone();
                break;
            }
        }
    }
    let mut inputs: Vec<Input> = copies
        .into_keys()
        .map(|(kind, name)| Input {
            kind,
            name,
            optional: true,
        })
        .collect();
    inputs.retain(|input| !input.is_same_object(&Input::config_map(&pod_configmap)));
    Ok(Layout::library_go(&pod_configmap, inputs))
}
