//! Requests to the API server, on plain JSON.

use std::collections::HashMap;
use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use futures_util::stream::BoxStream;
use futures_util::{StreamExt, stream};
use http::header::{ACCEPT, AUTHORIZATION, CONTENT_TYPE};
use http::{Method, Request};
use kube::config::KubeConfigOptions;
use kube::core::WatchEvent;
use leat_cluster::WriteError;
use leat_resources::{Key, Kind};
use parking_lot::Mutex;
use serde_json::Value;
use tokio::sync::Semaphore;
use tokio::time::timeout;

use crate::collection::{Collection, items, meta, version_path};

/// This includes the time in which the client repeats a request that was throttled.
const REQUEST_TIMEOUT: Duration = Duration::from_secs(30);
const CONNECT_TIMEOUT: Duration = Duration::from_secs(5);
/// The server ends each watch after this long, so that a dead connection can be told from a quiet one.
const WATCH_TIME: Duration = Duration::from_secs(60);
const CONCURRENT_REQUESTS: usize = 16;
const PAGE_SIZE: &str = "250";
const CONFLICT_RETRIES: usize = 5;
const METADATA: &str = "application/json;as=PartialObjectMetadata;g=meta.k8s.io;v=v1";
const METADATA_LIST: &str = "application/json;as=PartialObjectMetadataList;g=meta.k8s.io;v=v1";

#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
pub enum ApiError {
    #[error("{message}")]
    Status { code: u16, message: String },
    #[error("the API server is out of reach: {0}")]
    Unreachable(String),
    /// A watch cannot go on from its version, so the caller has to list again.
    #[error("{0}")]
    Expired(String),
}

/// Clones share their connections.
#[derive(Clone)]
pub struct Api {
    pub client: kube::Client,
    pub url: String,
    /// This one has no credentials.
    anonymous: kube::Client,
    token: Option<String>,
    slots: Arc<Semaphore>,
    /// The kinds that the cluster has only in another version than Leat's first.
    versions: Arc<Mutex<HashMap<&'static Kind, &'static str>>>,
}

/// Reads a list a page at a time.
pub(crate) struct Pages<'a> {
    api: &'a Api,
    collection: &'a Collection,
    next: Option<String>,
    /// The resource version of the whole list.
    pub version: String,
}

impl ApiError {
    pub fn code(&self) -> u16 {
        if let Self::Status { code, .. } = self { *code } else { 0 }
    }
}

impl From<kube::Error> for ApiError {
    fn from(error: kube::Error) -> Self {
        match error {
            kube::Error::Api(status) => {
                Self::Status { code: status.code, message: status.message.trim().to_owned() }
            }
            other => {
                let causes =
                    std::iter::successors(Some(&other as &dyn std::error::Error), |error| {
                        error.source()
                    });
                Self::Unreachable(causes.last().map(ToString::to_string).unwrap_or_default())
            }
        }
    }
}

impl From<ApiError> for WriteError {
    fn from(error: ApiError) -> Self {
        match error.code() {
            400 | 403 | 404 | 409 | 413 | 422 => Self::Refused(error.to_string()),
            _ => Self::Unavailable(error.to_string()),
        }
    }
}

impl Api {
    /// Finds the cluster as kubectl does: by `KUBECONFIG`, the usual file, or the pod's service account.
    pub async fn infer() -> Result<Self, String> {
        Self::new(find(None).await?)
    }

    pub fn new(mut config: kube::Config) -> Result<Self, String> {
        config.connect_timeout = Some(CONNECT_TIMEOUT);
        let url = config.cluster_url.to_string().trim_end_matches('/').to_owned();
        let connect = |config| {
            kube::Client::try_from(config)
                .map_err(|why| format!("cannot use the kubeconfig for {url}: {why}"))
        };
        let mut anonymous = config.clone();
        anonymous.auth_info = Default::default();
        Ok(Self {
            anonymous: connect(anonymous)?,
            client: connect(config)?,
            token: None,
            slots: Arc::new(Semaphore::new(CONCURRENT_REQUESTS)),
            versions: Arc::default(),
            url,
        })
    }

    /// Finds the cluster likewise, for a person who would rather hear of a failure than wait.
    pub async fn infer_for_user(context: Option<String>) -> Result<Self, String> {
        let mut config = find(context).await?;
        config.default_retry = false;
        Self::new(config)
    }

    /// The namespace of the pod, or of the kubeconfig's context.
    pub fn namespace(&self) -> &str {
        self.client.default_namespace()
    }

    /// Returns a client that has the rights of that token, and none of Leat's.
    pub(crate) fn with_token(&self, token: String) -> Self {
        Self { client: self.anonymous.clone(), token: Some(token), ..self.clone() }
    }

    /// Returns a client whose requests do not wait behind this one's.
    pub(crate) fn apart(&self) -> Self {
        Self { slots: Arc::new(Semaphore::new(CONCURRENT_REQUESTS)), ..self.clone() }
    }

    pub(crate) fn collection(&self, kind: &'static Kind, namespace: Option<&str>) -> Collection {
        let version = self.versions.lock().get(kind).copied().unwrap_or(kind.versions[0]);
        Collection::new(&kind.api_version_at(version), kind.plural, namespace)
    }

    pub(crate) fn use_version(&self, kind: &'static Kind, version: &'static str) {
        self.versions.lock().insert(kind, version);
    }

    pub(crate) fn path(&self, key: &Key) -> String {
        self.collection(key.kind, Some(&key.namespace)).path_of(&key.name)
    }

    /// Returns `None` if there is no such resource.
    pub(crate) async fn get(&self, path: &str) -> Result<Option<Value>, ApiError> {
        found(self.send(self.request(Method::GET, path), None).await)
    }

    pub(crate) async fn create(&self, path: &str, document: &Value) -> Result<Value, ApiError> {
        self.send(
            self.request(Method::POST, path).header(CONTENT_TYPE, "application/json"),
            Some(document),
        )
        .await
    }

    pub(crate) async fn replace(&self, path: &str, document: &Value) -> Result<Value, ApiError> {
        self.send(
            self.request(Method::PUT, path).header(CONTENT_TYPE, "application/json"),
            Some(document),
        )
        .await
    }

    /// A list is taken as a JSON patch, and a mapping as a merge patch.
    pub(crate) async fn patch(&self, path: &str, patch: &Value) -> Result<Value, ApiError> {
        let format = if patch.is_array() {
            "application/json-patch+json"
        } else {
            "application/merge-patch+json"
        };
        self.send(self.request(Method::PATCH, path).header(CONTENT_TYPE, format), Some(patch)).await
    }

    pub(crate) async fn delete(&self, path: &str, options: &Value) -> Result<(), ApiError> {
        let request = self.request(Method::DELETE, path).header(CONTENT_TYPE, "application/json");
        found(self.send(request, Some(options)).await).map(drop)
    }

    /// Changes a resource as it is now, and writes it if it then differs. Returns the resource, or `None` if there
    /// is none.
    pub(crate) async fn update<E: From<ApiError>>(
        &self,
        path: &str,
        change: impl Fn(&mut Value) -> Result<(), E>,
    ) -> Result<Option<Value>, E> {
        let mut conflicts = 0;
        loop {
            let Some(before) = self.get(path).await? else { return Ok(None) };
            let mut after = before.clone();
            change(&mut after)?;
            if after == before {
                return Ok(Some(after));
            }
            match self.replace(path, &after).await {
                Err(error) if error.code() == 409 && conflicts < CONFLICT_RETRIES => conflicts += 1,
                other => return Ok(found(other)?),
            }
        }
    }

    pub(crate) fn pages<'a>(&'a self, collection: &'a Collection) -> Pages<'a> {
        Pages { api: self, collection, next: Some(String::new()), version: String::new() }
    }

    /// Returns the version from which a watch shows all later changes.
    pub(crate) async fn current_version(
        &self,
        collection: &Collection,
    ) -> Result<String, ApiError> {
        let list =
            self.send(self.query(collection, METADATA_LIST, &[("limit", "1")]), None).await?;
        Ok(meta(&list, "resourceVersion").to_owned())
    }

    /// The stream ends after a while, and the caller then watches again from the last version that it has seen.
    pub(crate) async fn watch(
        &self,
        collection: &Collection,
        version: &str,
    ) -> Result<BoxStream<'static, Result<Observed, ApiError>>, ApiError> {
        let seconds = WATCH_TIME.as_secs().to_string();
        let query = [
            ("watch", "true"),
            ("allowWatchBookmarks", "true"),
            ("resourceVersion", version),
            ("timeoutSeconds", &seconds),
        ];
        let request =
            self.query(collection, METADATA, &query).body(Vec::new()).map_err(unsendable)?;
        let opened = timeout(REQUEST_TIMEOUT, self.client.request_events::<Value>(request))
            .await
            .map_err(|_| silent())?;
        let events = opened.map_err(|error| match ApiError::from(error) {
            ApiError::Status { code: 410, message } => ApiError::Expired(message),
            other => other,
        })?;
        let observed = events.map(|event| match event? {
            WatchEvent::Added(document) => Ok(Observed::Added(document)),
            WatchEvent::Modified(document) => Ok(Observed::Modified(document)),
            WatchEvent::Deleted(document) => Ok(Observed::Deleted(document)),
            WatchEvent::Bookmark(bookmark) => {
                Ok(Observed::Nothing(bookmark.metadata.resource_version))
            }
            // A version can also be too new, after the cluster has been restored from a backup.
            WatchEvent::Error(status) if [410, 504].contains(&status.code) => {
                Err(ApiError::Expired(status.message))
            }
            WatchEvent::Error(status) => {
                Err(ApiError::Status { code: status.code, message: status.message })
            }
        });
        let in_time = stream::unfold(observed.boxed(), async |mut events| {
            let next = timeout(WATCH_TIME + CONNECT_TIMEOUT, events.next())
                .await
                .unwrap_or(Some(Err(silent())))?;
            Some((next, events))
        });
        Ok(in_time.boxed())
    }

    /// Finds a kind in the cluster, and says whether it has namespaces. Without a version after the group and its
    /// slash, the group's versions are tried in their order of preference.
    pub(crate) async fn discover(
        &self,
        api_version: &str,
        kind: &str,
    ) -> Result<(Collection, bool), ApiError> {
        let is_word = |word: &str| {
            !word.starts_with('.')
                && word.bytes().all(|byte| byte.is_ascii_alphanumeric() || b".-".contains(&byte))
        };
        let versions = match api_version.split_once('/') {
            _ if !api_version.splitn(2, '/').all(is_word) => Vec::new(),
            Some(("", _)) => vec!["v1".to_owned()],
            Some((group, "")) => {
                let group = self.get(&format!("/apis/{group}")).await?.unwrap_or_default();
                items(&group["versions"])
                    .filter_map(|version| Some(version["groupVersion"].as_str()?.to_owned()))
                    .collect()
            }
            _ => vec![api_version.to_owned()],
        };
        for version in versions {
            let listed = self.get(&version_path(&version)).await?.unwrap_or_default();
            for resource in items(&listed["resources"]).filter(|resource| resource["kind"] == kind)
            {
                if let Some(plural) = resource["name"].as_str().filter(|name| !name.contains('/')) {
                    return Ok((
                        Collection::new(&version, plural, None),
                        resource["namespaced"] == true,
                    ));
                }
            }
        }
        let message =
            format!("the cluster has no kind {kind:?} of {:?}", api_version.trim_end_matches('/'));
        Err(ApiError::Status { code: 404, message })
    }

    fn request(&self, method: Method, path: &str) -> http::request::Builder {
        let request = Request::builder().method(method).uri(path);
        self.token.iter().fold(request, |request, token| {
            request.header(AUTHORIZATION, format!("Bearer {token}"))
        })
    }

    fn query(
        &self,
        collection: &Collection,
        metadata_type: &str,
        pairs: &[(&str, &str)],
    ) -> http::request::Builder {
        let mut query = url::form_urlencoded::Serializer::new(String::new());
        let pairs = pairs.iter().copied().chain([("labelSelector", &*collection.selector)]);
        query.extend_pairs(pairs.filter(|(_, value)| !value.is_empty()));
        let request =
            self.request(Method::GET, &format!("{}?{}", collection.path(), query.finish()));
        if collection.is_metadata_only { request.header(ACCEPT, metadata_type) } else { request }
    }

    async fn send(
        &self,
        request: http::request::Builder,
        body: Option<&Value>,
    ) -> Result<Value, ApiError> {
        let request = request
            .body(body.map(Value::to_string).unwrap_or_default().into_bytes())
            .map_err(unsendable)?;
        let _slot = self.slots.acquire().await;
        Ok(timeout(REQUEST_TIMEOUT, self.client.request(request)).await.map_err(|_| silent())??)
    }
}

impl Pages<'_> {
    pub async fn next(&mut self) -> Result<Option<Vec<Value>>, ApiError> {
        let Some(token) = self.next.take() else { return Ok(None) };
        let request = self.api.query(
            self.collection,
            METADATA_LIST,
            &[("limit", PAGE_SIZE), ("continue", &token)],
        );
        let mut list = self.api.send(request, None).await?;
        self.next = Some(meta(&list, "continue").to_owned()).filter(|token| !token.is_empty());
        self.version = meta(&list, "resourceVersion").to_owned();
        Ok(Some(if let Value::Array(items) = list["items"].take() { items } else { Vec::new() }))
    }
}

/// What a watch tells.
#[derive(Debug)]
pub(crate) enum Observed {
    Added(Value),
    Modified(Value),
    Deleted(Value),
    /// Nothing has changed up to this version.
    Nothing(String),
}

impl Observed {
    pub fn document(&self) -> Option<&Value> {
        match self {
            Self::Added(document) | Self::Modified(document) | Self::Deleted(document) => {
                Some(document)
            }
            Self::Nothing(_) => None,
        }
    }

    pub fn version(&self) -> &str {
        match self {
            Self::Added(document) | Self::Modified(document) | Self::Deleted(document) => {
                meta(document, "resourceVersion")
            }
            Self::Nothing(version) => version,
        }
    }
}

/// The delays between attempts to reach the API server. A request that it has refused is repeated less often.
#[derive(Debug)]
pub(crate) struct Retries {
    unreachable: leat_platform::Backoff,
    refused: leat_platform::Backoff,
}

impl Default for Retries {
    fn default() -> Self {
        let up_to = |seconds| {
            leat_platform::Backoff::new(Duration::from_millis(100), Duration::from_secs(seconds))
        };
        Self { unreachable: up_to(2), refused: up_to(10) }
    }
}

impl Retries {
    pub async fn wait_after(&mut self, error: &ApiError) {
        if error.code() == 0 { &mut self.unreachable } else { &mut self.refused }.wait().await;
    }
}

fn found(result: Result<Value, ApiError>) -> Result<Option<Value>, ApiError> {
    match result {
        Err(error) if error.code() == 404 => Ok(None),
        other => other.map(Some),
    }
}

fn silent() -> ApiError {
    ApiError::Unreachable("it does not answer".into())
}

fn unsendable(error: http::Error) -> ApiError {
    ApiError::Status { code: 400, message: error.to_string() }
}

impl fmt::Debug for Api {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.url)
    }
}

async fn find(context: Option<String>) -> Result<kube::Config, String> {
    let config = match context {
        None => kube::Config::infer().await.map_err(|error| error.to_string()),
        context => {
            let options = KubeConfigOptions { context, ..KubeConfigOptions::default() };
            kube::Config::from_kubeconfig(&options).await.map_err(|error| error.to_string())
        }
    };
    config.map_err(|why| format!("cannot find a cluster; set KUBECONFIG ({why})"))
}
