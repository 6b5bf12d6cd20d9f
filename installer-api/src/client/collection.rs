//! The requests for one kind of object.
//!
//! kube builds each request. `kube::Api` would also send it, but with no deadline, with an error that
//! does not name the request, and with a reply that repeats the whole object that was written.

use std::marker::PhantomData;
use std::sync::Arc;

use http::{HeaderValue, header};
use kube::api::{
    DeleteParams, GetParams, ListParams, Patch, PatchParams, PostParams, Preconditions,
};
use kube::core::params::ValidationDirective;
use kube::core::{ObjectMeta, Request, request};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::{Api, ApiError, ApiFailure};

const FIELD_MANAGER: &str = "installer-controller";
const METADATA_ONLY: &str =
    "application/json;as=PartialObjectMetadata;g=meta.k8s.io;v=v1,application/json";

type Built = Result<http::Request<Vec<u8>>, request::Error>;

/// The objects of one kind, in one namespace or in the whole cluster. Writes return only metadata.
pub struct Collection<K> {
    api: Api,
    requests: Request,
    kind: PhantomData<fn() -> K>,
}

#[derive(Deserialize)]
struct List<T> {
    /// The API server sends `null` for an empty list of metadata.
    items: Option<Vec<T>>,
}

#[derive(Deserialize)]
struct MetadataOnly {
    #[serde(default)]
    metadata: ObjectMeta,
}

impl<K> Collection<K> {
    pub(super) fn new(api: Api, path: String) -> Self {
        Self {
            api,
            requests: Request::new(path),
            kind: PhantomData,
        }
    }

    /// Reads an object's metadata. `None` means that the object does not exist.
    pub async fn get_metadata(&self, name: &str) -> Result<Option<ObjectMeta>, ApiError> {
        if_found(
            self.send_for_metadata(self.requests.get(name, &GetParams::default()))
                .await,
        )
    }

    /// Lists the objects' metadata, in one page.
    pub async fn list_metadata(&self, params: &ListParams) -> Result<Vec<ObjectMeta>, ApiError> {
        let list: List<MetadataOnly> = self.send(self.requests.list_metadata(params)).await?;
        Ok(list
            .items
            .into_iter()
            .flatten()
            .map(|item| item.metadata)
            .collect())
    }

    /// Sends a JSON merge patch. A `metadata.resourceVersion` in it is a precondition.
    pub async fn merge(&self, name: &str, patch: &Value) -> Result<ObjectMeta, ApiError> {
        self.send_for_metadata(self.requests.patch(
            name,
            &PatchParams::default(),
            &Patch::Merge(patch),
        ))
        .await
    }

    /// The same for the status subresource.
    pub async fn merge_status(
        &self,
        name: &str,
        params: &PatchParams,
        patch: &Value,
    ) -> Result<ObjectMeta, ApiError> {
        self.send_for_metadata(self.requests.patch_subresource(
            "status",
            name,
            params,
            &Patch::Merge(patch),
        ))
        .await
    }

    /// Deletes an object, only if it has `uid` when that is given. `None` means that it was already gone.
    pub async fn delete(
        &self,
        name: &str,
        uid: Option<&str>,
    ) -> Result<Option<ObjectMeta>, ApiError> {
        let preconditions = Preconditions {
            uid: uid.map(str::to_owned),
            resource_version: None,
        };
        let params = DeleteParams::default().preconditions(preconditions);
        match self
            .send_for_metadata(self.requests.delete(name, &params))
            .await
        {
            Err(error) if error.is_conflict() => Ok(None),
            reply => if_found(reply),
        }
    }

    async fn send<T: DeserializeOwned>(&self, request: Built) -> Result<T, ApiError> {
        let request = request.map_err(|error| ApiError {
            request: self.requests.url_path.clone(),
            source: ApiFailure::InvalidRequest(Arc::new(error)),
        })?;
        self.api.send(request).await
    }

    async fn send_for_metadata(&self, mut request: Built) -> Result<ObjectMeta, ApiError> {
        if let Ok(request) = &mut request {
            request
                .headers_mut()
                .insert(header::ACCEPT, HeaderValue::from_static(METADATA_ONLY));
        }
        let reply: MetadataOnly = self.send(request).await?;
        Ok(ObjectMeta {
            managed_fields: None,
            ..reply.metadata
        })
    }
}

impl<K: DeserializeOwned> Collection<K> {
    /// Reads an object. `None` means that it does not exist.
    pub async fn get(&self, name: &str) -> Result<Option<K>, ApiError> {
        if_found(
            self.send(self.requests.get(name, &GetParams::default()))
                .await,
        )
    }

    /// Lists the objects, in one page.
    pub async fn list(&self, params: &ListParams) -> Result<Vec<K>, ApiError> {
        let list: List<K> = self.send(self.requests.list(params)).await?;
        Ok(list.items.unwrap_or_default())
    }

    /// Sends a JSON merge patch, and returns the whole changed object.
    pub async fn merge_and_get(&self, name: &str, patch: &Value) -> Result<K, ApiError> {
        self.send(
            self.requests
                .patch(name, &PatchParams::default(), &Patch::Merge(patch)),
        )
        .await
    }
}

impl<K: Serialize> Collection<K> {
    /// Creates an object.
    pub async fn create(&self, object: &K) -> Result<ObjectMeta, ApiError> {
        let request =
            to_json(object).and_then(|body| self.requests.create(&PostParams::default(), body));
        self.send_for_metadata(request).await
    }

    /// Has the API server validate and admit an object without storing it.
    pub async fn dry_run(
        &self,
        object: &K,
        validation: ValidationDirective,
    ) -> Result<(), ApiError> {
        // kube's `PostParams` has no field validation.
        let uri = format!(
            "{}?dryRun=All&fieldValidation={}",
            self.requests.url_path,
            validation.as_str()
        );
        let request = http::Request::post(uri).header(header::CONTENT_TYPE, "application/json");
        let request = to_json(object)
            .and_then(|body| request.body(body).map_err(request::Error::BuildRequest));
        match self.send_for_metadata(request).await {
            // The API server finds that a name is taken only after the object has passed validation.
            Err(error) if !error.is_conflict() => Err(error),
            _ => Ok(()),
        }
    }

    /// Replaces an object. Its `metadata.resourceVersion` is a precondition.
    pub async fn replace(&self, name: &str, object: &K) -> Result<ObjectMeta, ApiError> {
        let request = to_json(object)
            .and_then(|body| self.requests.replace(name, &PostParams::default(), body));
        self.send_for_metadata(request).await
    }

    /// Creates or updates an object by a forced server-side apply.
    pub async fn apply(&self, name: &str, object: &K) -> Result<ObjectMeta, ApiError> {
        let params = PatchParams::apply(FIELD_MANAGER).force();
        self.send_for_metadata(self.requests.patch(name, &params, &Patch::Apply(object)))
            .await
    }
}

fn to_json(object: &impl Serialize) -> Result<Vec<u8>, request::Error> {
    serde_json::to_vec(object).map_err(request::Error::SerializeBody)
}

fn if_found<T>(reply: Result<T, ApiError>) -> Result<Option<T>, ApiError> {
    match reply {
        Ok(object) => Ok(Some(object)),
        Err(error) if error.is_not_found() => Ok(None),
        Err(error) => Err(error),
    }
}
