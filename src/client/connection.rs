//! Finds the server through its kubeconfig, and makes requests.

use std::collections::VecDeque;
use std::io::{self, Write};
use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, anyhow};
use base64::prelude::{BASE64_STANDARD, Engine};
use leat_apiserver::api::KUBECONFIG;
use leat_event::Printable;
use leat_resources::{Key, Kind};
use reqwest::header::WARNING;
use reqwest::{Certificate, Method, RequestBuilder, Response, StatusCode};
use serde_json::Value;
use url::Url;

use super::cluster::Cluster;
use crate::serve::DEFAULT_DATA_DIR;

const CONNECT_TIMEOUT: Duration = Duration::from_secs(10);
const TIMEOUT: Duration = Duration::from_secs(120);

#[derive(Debug, clap::Args)]
pub struct ConnectOptions {
    /// The namespace [default: default]
    #[arg(short, long)]
    pub namespace: Option<String>,
    /// The server's data folder, which holds its kubeconfig
    #[arg(long, env = "LEAT_DATA_DIR", value_name = "PATH", default_value = DEFAULT_DATA_DIR)]
    pub data_dir: PathBuf,
    /// A kubeconfig to use instead. KUBECONFIG is not read, since it may name a real cluster
    #[arg(long, env = "LEAT_KUBECONFIG", value_name = "PATH")]
    kubeconfig: Option<PathBuf>,

    /// Talk to the Leat in the Kubernetes cluster that kubectl talks to, with your rights there
    #[arg(long, env = "LEAT_CLUSTER", conflicts_with = "kubeconfig", value_parser = clap::builder::BoolishValueParser::new())]
    cluster: bool,

    /// The same, for this context of your kubeconfig
    #[arg(long, value_name = "NAME", conflicts_with = "kubeconfig")]
    context: Option<String>,
}

/// An error response from the API.
#[derive(Debug)]
pub struct Refusal {
    pub code: StatusCode,
    message: String,
}

impl std::fmt::Display for Refusal {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str(&self.message)
    }
}

impl std::error::Error for Refusal {}

pub struct Client {
    pub namespace: String,
    http: reqwest::Client,
    server: Url,
    token: String,
    /// Where this is set, it makes the requests, and signs in by itself.
    cluster: Option<Cluster>,
}

impl ConnectOptions {
    pub async fn connect(&self) -> anyhow::Result<Client> {
        if self.cluster || self.context.is_some() {
            let cluster = Cluster::find(self.context.clone(), self.namespace.clone()).await?;
            return Ok(Client {
                namespace: cluster.namespace.clone(),
                http: reqwest::Client::builder().tls_certs_only([]).build()?,
                server: "https://cluster".parse()?,
                token: String::new(),
                cluster: Some(cluster),
            });
        }
        let path = self.kubeconfig.clone().unwrap_or_else(|| self.data_dir.join(KUBECONFIG));
        let text = std::fs::read_to_string(&path).map_err(|cause| {
            anyhow!(
                "no server found: cannot read {} ({cause}); start one with `leat serve`, or pass its --data-dir",
                path.display()
            )
        })?;
        self.client(&text).with_context(|| format!("cannot use {} as a kubeconfig", path.display()))
    }

    fn client(&self, kubeconfig: &str) -> anyhow::Result<Client> {
        let config =
            leat_apiserver::manifests::parse_one(kubeconfig).map_err(|why| anyhow!("it {why}"))?;
        let named = |section: &str, name: &Value| {
            let entries = config[format!("{section}s")].as_array();
            let entry =
                entries.and_then(|entries| entries.iter().find(|entry| entry["name"] == *name));
            entry
                .map(|entry| &entry[section])
                .with_context(|| format!("it has no {section} named {name}"))
        };
        let text = |entry: &Value, field: &str| {
            entry[field].as_str().map(str::to_owned).with_context(|| format!("it has no {field}"))
        };
        let context = named("context", &config["current-context"])?;
        let cluster = named("cluster", &context["cluster"])?;
        let authority = Certificate::from_pem(
            &BASE64_STANDARD.decode(text(cluster, "certificate-authority-data")?)?,
        )?;
        let http = reqwest::Client::builder()
            .tls_certs_only([authority])
            .no_proxy()
            .connect_timeout(CONNECT_TIMEOUT);
        Ok(Client {
            namespace: self
                .namespace
                .clone()
                .or(text(context, "namespace").ok())
                .unwrap_or("default".into()),
            http: http.build()?,
            server: text(cluster, "server")?.parse()?,
            token: text(named("user", &context["user"])?, "token")?,
            cluster: None,
        })
    }
}

impl Client {
    /// A request for all of a kind, in one namespace or in every one.
    pub fn collection(&self, kind: &Kind, namespace: Option<&str>) -> RequestBuilder {
        self.request(Method::GET, kind, namespace, &[])
    }

    pub fn resource(&self, method: Method, key: &Key) -> RequestBuilder {
        self.request(method, key.kind, Some(&key.namespace), &[&key.name])
    }

    /// A request for a subresource, such as `log`.
    pub fn part_of(&self, method: Method, key: &Key, part: &str) -> RequestBuilder {
        self.request(method, key.kind, Some(&key.namespace), &[&key.name, part])
    }

    pub fn is_for_cluster(&self) -> bool {
        self.cluster.is_some()
    }

    pub fn operation(&self, name: &str) -> anyhow::Result<RequestBuilder> {
        Ok(self.http.post(self.server.join(&format!("leat/v1/{name}"))?).bearer_auth(&self.token))
    }

    fn request(
        &self,
        method: Method,
        kind: &Kind,
        namespace: Option<&str>,
        rest: &[&str],
    ) -> RequestBuilder {
        let mut url = self.server.clone();
        if let Ok(mut path) = url.path_segments_mut() {
            path.pop_if_empty().push(if kind.group.is_empty() { "api" } else { "apis" });
            path.extend(kind.api_version().split('/'));
            path.extend(
                namespace
                    .filter(|_| kind.namespaced)
                    .into_iter()
                    .flat_map(|namespace| ["namespaces", namespace]),
            );
            path.push(kind.plural).extend(rest);
        }
        self.http.request(method, url).bearer_auth(&self.token).timeout(TIMEOUT)
    }

    /// Prints the server's warnings, and turns a failure into a [`Refusal`].
    pub async fn send(&self, request: RequestBuilder) -> anyhow::Result<Response> {
        let response = self.send_quietly(request).await?;
        for warning in response.headers().get_all(WARNING) {
            let quoted = warning.as_bytes().strip_prefix(b"299 - ").unwrap_or_default();
            let text: String = serde_json::from_slice(quoted).unwrap_or_default();
            let _ = writeln!(io::stderr(), "warning: {}", Printable(&text));
        }
        Ok(response)
    }

    pub async fn send_quietly(&self, request: RequestBuilder) -> anyhow::Result<Response> {
        let response = match &self.cluster {
            Some(cluster) => cluster.send(request.build()?).await?,
            None => request.send().await.map_err(|error| {
                let failed = anyhow::Error::new(error);
                anyhow!(
                    "no server answers at {} ({}); start one with `leat serve`",
                    self.server,
                    failed.root_cause()
                )
            })?,
        };
        let code = response.status();
        if code.is_success() {
            return Ok(response);
        }
        let status: Value = response.json().await.unwrap_or_default();
        Err(Refusal {
            code,
            message: status["message"].as_str().map_or(code.to_string(), str::to_owned),
        }
        .into())
    }

    pub async fn json(&self, request: RequestBuilder) -> anyhow::Result<Value> {
        Ok(self.send(request).await?.json().await?)
    }

    /// Returns the response's JSON, or `None` if the resource does not exist.
    pub async fn json_if_found(&self, request: RequestBuilder) -> anyhow::Result<Option<Value>> {
        match self.json(request).await {
            Err(error)
                if error
                    .downcast_ref()
                    .is_some_and(|r: &Refusal| r.code == StatusCode::NOT_FOUND) =>
            {
                Ok(None)
            }
            other => other.map(Some),
        }
    }
}

/// A response that is read a line at a time, for as long as it goes on.
pub struct Lines {
    response: Response,
    unread: VecDeque<u8>,
}

impl Lines {
    pub async fn of(client: &Client, request: RequestBuilder) -> anyhow::Result<Self> {
        let response = client.send(request.timeout(Duration::from_secs(u32::MAX.into()))).await?;
        Ok(Self { response, unread: VecDeque::new() })
    }

    pub async fn next(&mut self) -> anyhow::Result<Option<String>> {
        let mut searched = 0;
        loop {
            if let Some(length) = self.unread.range(searched..).position(|&byte| byte == b'\n') {
                let line: Vec<_> = self.unread.drain(..=searched + length).collect();
                return Ok(Some(String::from_utf8_lossy(&line[..line.len() - 1]).into_owned()));
            }
            searched = self.unread.len();
            let Some(chunk) = self.response.chunk().await? else { return Ok(None) };
            self.unread.extend(chunk);
        }
    }
}
