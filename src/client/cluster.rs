//! Sends the client's requests to a Kubernetes API server, which passes the operations on to Leat.

use anyhow::{anyhow, bail};
use hyper::StatusCode;
use hyper::header::AUTHORIZATION;
use leat_kubernetes::{Api, ApiError, operation_path, operations_group};
use leat_operations::Operations;
use serde::Deserialize;
use serde_json::Value;
use tokio::sync::OnceCell;

/// What only a server with its own store does.
const STANDALONE: [&str; 3] = ["backup", "apply", "rotate-tokens"];

pub struct Cluster {
    api: Api,
    pub namespace: String,
    group: OnceCell<String>,
}

/// What every operation's request has. Without a namespace it is about all.
#[derive(Deserialize)]
struct Scope {
    namespace: Option<String>,
}

impl Cluster {
    pub async fn find(context: Option<String>, namespace: Option<String>) -> anyhow::Result<Self> {
        let api = Api::infer_for_user(context).await.map_err(|why| anyhow!(why))?;
        Ok(Self {
            namespace: namespace.unwrap_or(api.namespace().into()),
            api,
            group: OnceCell::new(),
        })
    }

    pub async fn send(&self, request: reqwest::Request) -> anyhow::Result<reqwest::Response> {
        let body = request.body().and_then(reqwest::Body::as_bytes).unwrap_or_default().to_vec();
        let operation = request.url().path().strip_prefix("/leat/v1/");
        let target = match operation {
            Some(name) if STANDALONE.contains(&name) => {
                bail!("that is for a server with its own store; in a cluster, use kubectl")
            }
            Some(name) => {
                let Scope { namespace } = serde_json::from_slice(&body)?;
                let group = self.group.get_or_try_init(|| self.find_group()).await?;
                operation_path(
                    group,
                    namespace.as_deref(),
                    name,
                    Operations::READING.contains(&name),
                )
            }
            None => request.url()[url::Position::BeforePath..].to_owned(),
        };
        let mut forwarded =
            hyper::Request::builder().method(request.method()).uri(target).body(body.into())?;
        forwarded.headers_mut().clone_from(request.headers());
        forwarded.headers_mut().remove(AUTHORIZATION);
        let response =
            self.api.client.send(forwarded).await.map_err(|error| self.failure(error.into()))?;
        if operation.is_some() && response.status() == StatusCode::SERVICE_UNAVAILABLE {
            bail!(
                "the API server cannot reach Leat; see `kubectl get apiservices`, and Leat's pods"
            );
        }
        Ok(response
            .map(|body| reqwest::Body::wrap_stream(axum::body::Body::new(body).into_data_stream()))
            .into())
    }

    /// Prefers an installation that runs in the namespace to one for the whole cluster.
    async fn find_group(&self) -> anyhow::Result<String> {
        let request = hyper::Request::get("/apis").body(Vec::new())?;
        let listed: Value =
            self.api.client.request(request).await.map_err(|error| self.failure(error.into()))?;
        let (own, general) = (operations_group(Some(&self.namespace)), operations_group(None));
        let names = listed["groups"]
            .as_array()
            .into_iter()
            .flatten()
            .filter_map(|group| group["name"].as_str());
        let groups = Vec::from_iter(names.filter(|name| name.ends_with(&general)));
        match ([own, general].into_iter().find(|name| groups.contains(&&**name)), &groups[..]) {
            (Some(group), _) => Ok(group),
            (None, [only]) => Ok((*only).to_owned()),
            (None, []) => bail!(
                "no Leat offers its operations at {}; install its chart, with operations.enabled",
                self.api.url
            ),
            (None, _) => bail!(
                "several Leats are in the cluster, and none in the namespace {}; pass -n",
                self.namespace
            ),
        }
    }

    fn failure(&self, error: ApiError) -> anyhow::Error {
        anyhow!("{}: {error}", self.api.url)
    }
}
