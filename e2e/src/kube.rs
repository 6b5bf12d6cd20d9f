//! A blocking client for scenarios, which read best as straight-line code.

use std::path::Path;
use std::sync::{Arc, LazyLock, Mutex};

use futures::StreamExt;
use installer_api::client::watch::follow;
use installer_api::client::{self, Api, ApiError};
use kube::core::{ApiResource, DynamicObject, GroupVersionKind};
use kube::runtime::watcher::{Config, Event};
use serde_json::{Value, json};
use tokio::runtime::Runtime;

use crate::json_api::JsonApi;

pub static RUNTIME: LazyLock<Runtime> = LazyLock::new(|| Runtime::new().unwrap());

#[derive(Clone)]
pub struct Kube(pub JsonApi);

fn kind_of(api_version: &str, kind: &str) -> ApiResource {
    let (group, version) = api_version.rsplit_once('/').unwrap_or(("", api_version));
    ApiResource::from_gvk(&GroupVersionKind::gvk(group, version, kind))
}

/// The API path of an object, from its own fields.
pub fn path_of(object: &Value) -> String {
    let kind = kind_of(
        object["apiVersion"].as_str().unwrap(),
        object["kind"].as_str().unwrap(),
    );
    let collection = <DynamicObject as kube::Resource>::url_path(
        &kind,
        object["metadata"]["namespace"].as_str(),
    );
    format!("{collection}/{}", name_of(object))
}

pub fn name_of(object: &Value) -> &str {
    object["metadata"]["name"].as_str().unwrap()
}

impl Kube {
    pub fn new(kubeconfig: &Path) -> Self {
        Self(RUNTIME.block_on(async {
            JsonApi(Api::new(client::config(Some(kubeconfig)).await.unwrap(), "e2e").unwrap())
        }))
    }

    pub fn try_get(&self, path: &str) -> Result<Option<Value>, ApiError> {
        RUNTIME.block_on(self.0.get(path))
    }

    /// Null if it does not exist. It waits out an API server that is away.
    #[track_caller]
    pub fn get(&self, path: &str) -> Value {
        let answer = crate::wait_for(path, || {
            Some(self.try_get(path))
                .filter(|answer| !answer.as_ref().is_err_and(ApiError::is_transient))
        });
        answer.unwrap().unwrap_or_default()
    }

    #[track_caller]
    pub fn list(&self, path: &str) -> Vec<Value> {
        installer_api::manifest::items(&self.get(path)["items"]).to_vec()
    }

    pub fn try_apply(&self, object: &Value) -> Result<(), ApiError> {
        RUNTIME
            .block_on(self.0.apply(&path_of(object), object))
            .map(drop)
    }

    #[track_caller]
    pub fn apply(&self, object: &Value) {
        self.try_apply(object).unwrap();
    }

    #[track_caller]
    pub fn create(&self, path: &str, object: &Value) -> Value {
        RUNTIME.block_on(self.0.create(path, object)).unwrap()
    }

    pub fn try_merge(&self, path: &str, patch: &Value) -> Result<Value, ApiError> {
        RUNTIME.block_on(self.0.merge(path, patch))
    }

    #[track_caller]
    pub fn merge(&self, path: &str, patch: &Value) -> Value {
        self.try_merge(path, patch).unwrap()
    }

    #[track_caller]
    pub fn delete(&self, path: &str) {
        RUNTIME.block_on(self.0.delete(path)).unwrap();
    }

    /// Applies a CRD, and waits until it is served.
    pub fn install_crd(&self, crd: &Value) {
        self.apply(crd);
        let spec = &crd["spec"];
        let [group, version, plural] = [
            &spec["group"],
            &spec["versions"][0]["name"],
            &spec["names"]["plural"],
        ]
        .map(|part| part.as_str().unwrap());
        crate::wait_until("a CRD", || {
            self.try_get(&format!("/apis/{group}/{version}/{plural}"))
                .is_ok_and(|list| list.is_some())
        });
    }

    /// Starts recording every version of some objects.
    pub fn record(&self, api_version: &str, kind: &str, namespace: Option<&str>) -> History {
        let (kind, client) = (kind_of(api_version, kind), self.0.client());
        let collection: kube::Api<DynamicObject> = match namespace {
            Some(namespace) => kube::Api::namespaced_with(client, namespace, &kind),
            None => kube::Api::all_with(client, &kind),
        };
        let (versions, (listed, is_listed)) =
            (Arc::new(Mutex::new(Vec::new())), std::sync::mpsc::channel());
        let recorded = versions.clone();
        let task = RUNTIME.spawn(
            follow(collection, Config::default()).for_each(move |event| {
                match event {
                    Ok(Event::InitApply(object) | Event::Apply(object)) => recorded
                        .lock()
                        .unwrap()
                        .push((std::time::Instant::now(), json!(object))),
                    Ok(Event::InitDone) => _ = listed.send(()),
                    _ => {}
                }
                async {}
            }),
        );
        is_listed.recv_timeout(crate::PATIENCE).unwrap();
        History { versions, task }
    }
}

pub struct History {
    versions: Arc<Mutex<Vec<(std::time::Instant, Value)>>>,
    task: tokio::task::JoinHandle<()>,
}

impl History {
    /// When the first version arrived of which `holds` is true.
    pub fn first(&self, holds: impl Fn(&Value) -> bool) -> Option<std::time::Instant> {
        self.versions
            .lock()
            .unwrap()
            .iter()
            .find(|(_, object)| holds(object))
            .map(|(at, _)| *at)
    }

    pub fn versions(&self) -> Vec<Value> {
        self.versions
            .lock()
            .unwrap()
            .iter()
            .map(|(_, object)| object.clone())
            .collect()
    }
}

impl Drop for History {
    fn drop(&mut self) {
        self.task.abort();
    }
}
