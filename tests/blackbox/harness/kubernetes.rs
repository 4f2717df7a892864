//! A real control plane with Leat's chart installed. No pod can start there, so the replicas are processes that get
//! the chart's arguments and the token of its service account.

use std::net::TcpListener;
use std::path::PathBuf;

use base64::prelude::{BASE64_STANDARD, Engine};
use reqwest::{Certificate, Method};
use serde_json::{Value, json};
use tempfile::TempDir;
use tokio::process::Command;

use super::{Api, Output, Server, client, leat, run, until};

const SCRIPT: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/scripts/kubernetes");
const CHART: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/packaging/chart");

pub struct Kubernetes {
    /// With an administrator's token.
    pub api: Api,
    folder: Folder,
}

/// Dropping it stops the servers, also if they have only half started.
struct Folder(TempDir);

impl Kubernetes {
    /// `values` are the chart's, such as `serves=eventing`.
    pub async fn start(values: &[&str]) -> Self {
        let cluster = Self::bare().await;
        let definitions = run(&mut leat(&["crds"]), "").await.ok();
        cluster.kubectl_with("apply --server-side -f -", &definitions).await.ok();
        cluster.kubectl("wait --for=condition=Established crds --all").await.ok();
        cluster.install("install", values).await.ok();
        cluster
    }

    pub async fn bare() -> Self {
        let (folder, port) = (Folder(tempfile::tempdir().unwrap()), free_ports(3));
        let path = folder.0.path();
        run(Command::new(SCRIPT).arg("start").arg(path).arg(port.to_string()), "").await.ok();
        let authority =
            Certificate::from_pem(&std::fs::read(path.join("ca.crt")).unwrap()).unwrap();
        let token = std::fs::read_to_string(path.join("tokens.csv"))
            .unwrap()
            .split(',')
            .next()
            .unwrap()
            .to_owned();
        let http = client().tls_certs_only([authority]).build().unwrap();
        Self { api: Api { http, base: format!("https://127.0.0.1:{port}"), token }, folder }
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.folder.0.path().join(name)
    }

    /// `kill` or `resume`.
    pub async fn api_server(&self, action: &str) {
        run(Command::new(SCRIPT).arg(action).arg(self.folder.0.path()), "").await.ok();
    }

    pub fn helm(&self, words: &str) -> Command {
        let mut command = Command::new(std::env::var("HELM").unwrap_or("helm".into()));
        command.args(words.replace("CHART", CHART).split(' ')).args(["-n", "leat"]);
        command.env("KUBECONFIG", self.path("kubeconfig")).env("HOME", self.folder.0.path());
        command
    }

    /// `verb` is `install` or `upgrade`.
    pub async fn install(&self, verb: &str, values: &[&str]) -> Output {
        let mut helm =
            self.helm(&format!("{verb} leat CHART --create-namespace --set shutdownDelay=0"));
        run(helm.args(values.iter().flat_map(|value| ["--set", value])), "").await
    }

    pub async fn kubectl(&self, words: &str) -> Output {
        self.kubectl_with(words, "").await
    }

    pub async fn kubectl_with(&self, words: &str, stdin: &str) -> Output {
        let mut command = Command::new(std::env::var("KUBECTL").unwrap_or("kubectl".into()));
        command
            .args(words.split(' '))
            .env("KUBECONFIG", self.path("kubeconfig"))
            .env("HOME", self.folder.0.path());
        run(&mut command, stdin).await
    }

    pub async fn apply(&self, manifests: &str) {
        self.kubectl_with("apply -f -", manifests).await.ok();
    }

    /// Returns null if there is no such resource.
    pub async fn get(&self, words: &str) -> Value {
        serde_json::from_str(
            &self.kubectl(&format!("get {words} -o json --ignore-not-found")).await.ok(),
        )
        .unwrap_or_default()
    }

    /// Waits until the value at that JSON pointer is there, and returns it.
    pub async fn field(&self, words: &str, pointer: &str) -> Value {
        until(&format!("{pointer} of {words}"), async || {
            self.get(words).await.pointer(pointer).cloned()
        })
        .await
    }

    /// Waits until Ready has that status for the latest spec, with this text in it.
    pub async fn readiness(&self, words: &str, status: &str, text: &str) -> Value {
        let mut last = Value::Null;
        until(&format!("{words} to be Ready={status} with {text:?}"), async || {
            let object = self.get(words).await;
            if object["status"] != last["status"] {
                eprintln!("{words}: {}", object["status"]);
                last = object.clone();
            }
            let ready = object["status"]["conditions"]
                .as_array()?
                .iter()
                .find(|condition| condition["type"] == "Ready")?;
            let is_current =
                object["status"]["observedGeneration"] == object["metadata"]["generation"];
            (is_current && ready["status"] == status && ready.to_string().contains(text))
                .then(|| object.clone())
        })
        .await
    }

    pub async fn ready(&self, words: &str) -> Value {
        self.readiness(words, "True", "").await
    }

    pub async fn gone(&self, words: &str) {
        until(&format!("{words} to go"), async || self.get(words).await.is_null().then_some(()))
            .await;
    }

    pub async fn merge(&self, path: &str, patch: Value) {
        let request = self
            .api
            .request(Method::PATCH, path)
            .header("content-type", "application/merge-patch+json");
        let response = request.body(patch.to_string()).send().await.unwrap();
        assert!(response.status().is_success(), "{}", response.text().await.unwrap());
    }

    pub async fn token(&self, namespace: &str, account: &str, audience: Option<&str>) -> String {
        let path = format!("/api/v1/namespaces/{namespace}/serviceaccounts/{account}/token");
        let request = json!({"spec": {"audiences": audience.map(|audience| [audience])}});
        until("a token", async || {
            Some(
                self.api.call(Method::POST, &path, request.clone()).await.1["status"]["token"]
                    .as_str()?
                    .to_owned(),
            )
        })
        .await
    }

    /// Writes a kubeconfig for a service account, and returns its path.
    pub async fn kubeconfig(&self, namespace: &str, account: &str) -> String {
        let (path, token) = (
            self.path(&format!("kubeconfig-{:x}", fastrand::u64(..))),
            self.token(namespace, account, None).await,
        );
        let text = std::fs::read_to_string(self.path("kubeconfig"))
            .unwrap()
            .replace(&self.api.token, &token);
        std::fs::write(
            &path,
            text.replace("user: test}", &format!("user: test, namespace: {namespace}}}")),
        )
        .unwrap();
        path.to_str().unwrap().to_owned()
    }

    pub async fn replica(&self, flags: &[&str]) -> Server {
        self.replica_for("default", flags).await
    }

    /// Starts a replica, whose client commands go through the API server and are about that namespace.
    pub async fn replica_for(&self, namespace: &str, flags: &[&str]) -> Server {
        let (dir, flags, env) = self.pod(flags).await;
        let admin = vec![
            ("KUBECONFIG", self.path("kubeconfig").to_str().unwrap().to_owned()),
            ("LEAT_CLUSTER", "true".into()),
        ];
        Server::start_at(dir, namespace.to_owned(), flags, [env, admin]).await
    }

    /// Returns what a kubelet would give Leat's container: a folder, its arguments and its variables.
    pub async fn pod(&self, flags: &[&str]) -> (TempDir, Vec<String>, Vec<(&'static str, String)>) {
        let (dir, deployment) =
            (tempfile::tempdir().unwrap(), self.get("deployment/leat -n leat").await);
        let arguments: Vec<String> = serde_json::from_value(
            deployment["spec"]["template"]["spec"]["containers"][0]["args"].clone(),
        )
        .unwrap();
        let secret = self.get("secret/leat-operations -n leat").await;
        for name in ["tls.crt", "tls.key"] {
            std::fs::write(
                dir.path().join(name),
                BASE64_STANDARD.decode(secret["data"][name].as_str().unwrap()).unwrap(),
            )
            .unwrap();
        }
        let env = vec![
            ("KUBECONFIG", self.kubeconfig("leat", "leat").await),
            ("LEAT_API_LISTEN", format!("127.0.0.1:{}", free_ports(1))),
            ("LEAT_API_TLS_CERT", "tls.crt".into()),
            ("LEAT_API_TLS_KEY", "tls.key".into()),
        ];
        (
            dir,
            arguments.into_iter().skip(1).chain(flags.iter().map(ToString::to_string)).collect(),
            env,
        )
    }

    /// Has the API server pass the operations on to that replica, as the Service would.
    pub async fn route_operations(&self, replica: &Server) {
        let port: u16 = replica.address("api").rsplit(':').next().unwrap().parse().unwrap();
        let spec = json!({"type": "ExternalName", "externalName": "localhost"});
        self.merge("/api/v1/namespaces/leat/services/leat-operations", json!({"spec": spec})).await;
        let all = self.api.list("/apis/apiregistration.k8s.io/v1/apiservices").await;
        let name = all
            .iter()
            .filter_map(|service| service["metadata"]["name"].as_str())
            .find(|name| name.ends_with("operations.leat.dev"));
        self.merge(
            &format!("/apis/apiregistration.k8s.io/v1/apiservices/{}", name.unwrap()),
            json!({"spec": {"service": {"port": port}}}),
        )
        .await;
        until("the operations", async || {
            replica.leat("status").await.status.success().then_some(())
        })
        .await;
    }

    /// How many requests to change something the API server has had for those resources, by its own metrics.
    pub async fn writes(&self, is_counted: impl Fn(&str) -> bool) -> u64 {
        let metrics =
            self.api.request(Method::GET, "/metrics").send().await.unwrap().text().await.unwrap();
        let is_write = |line: &&str| {
            ["POST", "PUT", "PATCH", "DELETE", "APPLY"]
                .iter()
                .any(|verb| line.contains(&format!("verb=\"{verb}\"")))
        };
        let lines = metrics
            .lines()
            .filter(|line| line.starts_with("apiserver_request_total{") && is_counted(line))
            .filter(is_write);
        lines.map(|line| line.rsplit(' ').next().unwrap().parse::<u64>().unwrap()).sum()
    }
}

impl Drop for Folder {
    fn drop(&mut self) {
        let _ = std::process::Command::new(SCRIPT).arg("stop").arg(self.0.path()).status();
    }
}

/// The ports lie below the system's ephemeral range, so that none is taken before its server binds it.
fn free_ports(count: u16) -> u16 {
    let are_free = |first: &u16| {
        (*first..first + count).all(|port| TcpListener::bind(("127.0.0.1", port)).is_ok())
    };
    std::iter::repeat_with(|| fastrand::u16(20_000..32_000)).find(are_free).unwrap()
}
