//! Deleting revisions. The garbage collector deletes a copy with the revision that owns it, so a copy
//! that another revision shares is first given to that one.

use std::collections::{BTreeMap, BTreeSet};

use futures::{StreamExt, TryStreamExt, stream};
use installer_api::Revision;
use installer_api::client::{Api, ApiError, CONCURRENCY};
use installer_api::manifest::InputKind;
use installer_api::protocol::{Layout, SharedCopies};
use kube::api::ListParams;
use serde_json::json;

pub struct RevisionRemover<'a> {
    pub api: &'a Api,
    pub namespace: &'a str,
    pub layout: &'a Layout,
    /// The UID of each revision, including those that are to go.
    pub uids: &'a BTreeMap<Revision, String>,
    pub unwanted: &'a BTreeSet<Revision>,
}

impl RevisionRemover<'_> {
    pub async fn remove(&self) -> Result<(), ApiError> {
        if self.layout.rules.shares_copies {
            self.hand_over_copies().await?;
        }
        let configmaps = &self.api.inputs(self.namespace, InputKind::ConfigMap);
        let names: Vec<String> = self
            .unwanted
            .iter()
            .map(|revision| self.layout.names.revision_status(*revision))
            .collect();
        let delete = |name: String| async move { configmaps.delete(&name, None).await.map(drop) };
        stream::iter(names)
            .map(delete)
            .buffer_unordered(CONCURRENCY)
            .try_collect()
            .await
    }

    async fn hand_over_copies(&self) -> Result<(), ApiError> {
        let names = &self.layout.names;
        let params = ListParams::default().labels(&self.layout.revision_selector());
        let listed = self
            .api
            .inputs(self.namespace, InputKind::ConfigMap)
            .list_metadata(&params)
            .await?;
        let by_name: BTreeMap<_, _> = listed
            .iter()
            .filter_map(|object| Some((object.name.as_deref()?, object)))
            .collect();

        // Each shared copy, with the revisions that use it, oldest first.
        let mut users: BTreeMap<(InputKind, String), Vec<Revision>> = BTreeMap::new();
        for revision in self.uids.keys() {
            let Some(pod_configmap) =
                by_name.get(names.copy(&self.layout.pod_input.name, *revision).as_str())
            else {
                continue;
            };
            for (kind, input, stored_by) in SharedCopies::of(pod_configmap).iter() {
                users
                    .entry((kind, names.copy(input, stored_by)))
                    .or_insert_with(|| vec![stored_by])
                    .push(*revision);
            }
        }

        let mut hand_overs = Vec::new();
        for ((kind, copy), users) in users {
            let may_lose_owner = users
                .iter()
                .any(|revision| self.unwanted.contains(revision));
            if may_lose_owner
                && let Some(heir) = users.into_iter().rfind(|revision| self.is_kept(*revision))
            {
                hand_overs.push(self.hand_over(kind, copy, heir));
            }
        }
        stream::iter(hand_overs)
            .buffer_unordered(CONCURRENCY)
            .try_collect()
            .await
    }

    fn is_kept(&self, revision: Revision) -> bool {
        self.uids.contains_key(&revision) && !self.unwanted.contains(&revision)
    }

    /// etcd stores the whole object again for any change, so a copy whose owner stays is left alone.
    async fn hand_over(
        &self,
        kind: InputKind,
        copy: String,
        heir: Revision,
    ) -> Result<(), ApiError> {
        let objects = self.api.inputs(self.namespace, kind);
        let Some(metadata) = objects.get_metadata(&copy).await? else {
            return Ok(());
        };
        let owners = metadata.owner_references.iter().flatten();
        if owners
            .filter_map(|owner| self.layout.names.parse_revision_status(&owner.name))
            .any(|owner| self.is_kept(owner))
        {
            return Ok(());
        }
        let owner = json!({
            "apiVersion": "v1",
            "kind": "ConfigMap",
            "name": self.layout.names.revision_status(heir),
            "uid": self.uids.get(&heir),
        });
        objects
            .merge(
                &copy,
                &json!({ "metadata": { "ownerReferences": [owner] } }),
            )
            .await?;
        Ok(())
    }
}
