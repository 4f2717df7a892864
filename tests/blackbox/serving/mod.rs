//! Leat runs `tests/app.rs`, which `cargo test` builds as an example.

mod code;
mod containers;
mod domains;
mod engine;
mod events;
mod jobs;
mod lifecycle;
mod names;
mod pods;
mod ports;
mod proxy;
mod rollbacks;
mod scaling;
mod traffic;

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

use reqwest::RequestBuilder;
use serde_json::Value;

use crate::harness::*;

const SERVING: &str = "serving.knative.dev";

fn app() -> PathBuf {
    let path = Path::new(env!("CARGO_BIN_EXE_leat")).with_file_name("examples/test-app");
    assert!(path.exists(), "run `cargo build --example test-app`");
    path
}

/// The parts of the Service `app`, each the inside of a flow mapping.
#[derive(Default, Clone, Copy)]
struct App<'a> {
    /// Environment variables, as `NAME=VALUE`.
    env: &'a [&'a str],
    container: &'a str,
    revision: &'a str,
    /// Autoscaling annotations, as `NAME=VALUE`.
    scaling: &'a [&'a str],
    traffic: &'a str,
}

impl App<'_> {
    fn container(self) -> String {
        let env: Vec<_> = pairs(self.env)
            .map(|(name, value)| format!("{{name: {name}, value: '{value}'}}"))
            .collect();
        let program = if self.container.contains("image:") {
            String::new()
        } else {
            format!("command: [{:?}],", app())
        };
        format!("{{{program} env: [{}], {}}}", env.join(", "), self.container)
    }

    fn template(self) -> String {
        let annotations: String = pairs(self.scaling)
            .map(|(name, value)| format!("autoscaling.knative.dev/{name}: '{value}', "))
            .collect();
        format!(
            "template: {{metadata: {{annotations: {{{annotations}}}}}, spec: {{containers: [{}], {}}}}}",
            self.container(),
            self.revision
        )
    }

    fn service(self) -> String {
        resource(
            SERVING,
            "Service",
            "app",
            &format!("{}, traffic: [{}]", self.template(), self.traffic),
        )
    }

    /// Starts a server with this Service, and returns once the Service is ready.
    async fn start(self) -> Server {
        let server = Server::start(&self.service()).await;
        server.ready("ksvc/app").await;
        server
    }

    async fn deploy(self, server: &Server) {
        server.apply(&self.service()).await.ok();
        server.ready("ksvc/app").await;
    }
}

fn pairs<'a>(items: &'a [&str]) -> impl Iterator<Item = (&'a str, &'a str)> {
    items.iter().map(|item| item.split_once('=').unwrap())
}

/// A Deployment and a core Service of one name. `ports` is the inside of the Service's list.
fn deployment_with_service(name: &str, app: App<'_>, ports: &str) -> String {
    let template = format!(
        "template: {{metadata: {{labels: {{app: {name}}}}}, spec: {{containers: [{}]}}}}",
        app.container()
    );
    resource("apps", "Deployment", name, &template)
        + &format!(
            "---\n{{apiVersion: v1, kind: Service, metadata: {{name: {name}}}, spec: {{selector: {{app: {name}}}, ports: [{ports}]}}}}\n"
        )
}

/// A Trigger that takes the events whose type is its name.
fn trigger_by_type(name: &str, uri: &str) -> String {
    trigger(name, uri, &format!("filter: {{attributes: {{type: {name}}}}}"))
}

/// Adds annotations to the Service itself, not to its template.
fn with_annotations(service: &str, annotations: &str) -> String {
    service.replacen("metadata: {", &format!("metadata: {{annotations: {{{annotations}}}, "), 1)
}

impl Server {
    fn request(&self, name: &str, path: &str) -> RequestBuilder {
        self.http
            .get(format!("http://{}{path}", self.address("events")))
            .header("host", format!("{name}.default.localhost"))
    }

    async fn status_of(&self, name: &str, path: &str) -> u16 {
        self.request(name, path).send().await.unwrap().status().as_u16()
    }

    /// What the program says of itself and of the request.
    async fn ask(&self, name: &str) -> Value {
        self.request(name, "/")
            .send()
            .await
            .unwrap()
            .error_for_status()
            .unwrap()
            .json()
            .await
            .unwrap()
    }

    async fn revision_at(&self, name: &str) -> String {
        self.ask(name).await["env"]["K_REVISION"].as_str().unwrap().to_owned()
    }

    /// Sends `requests` requests, and returns how many of them reach `revision`.
    async fn share_of(&self, revision: &str, requests: usize) -> usize {
        let mut share = 0;
        for _ in 0..requests {
            share += usize::from(self.revision_at("app").await == revision);
        }
        share
    }

    async fn scales_to(&self, revision: &str, replicas: u64) {
        let what = format!("{replicas} of {revision}");
        until(&what, async || {
            (self.get(&format!("rev/{revision}")).await["status"]["actualReplicas"] == replicas)
                .then_some(())
        })
        .await;
    }

    async fn logs(&self, resource: &str, text: &str) -> String {
        until(text, async || {
            Some(self.leat(&format!("logs {resource}")).await.ok())
                .filter(|logs| logs.contains(text))
        })
        .await
    }

    async fn names(&self, kind: &str) -> BTreeSet<String> {
        let names = self.leat(&format!("get {kind} -o name")).await.ok();
        names.lines().map(|line| line.split_once('/').unwrap().1.to_owned()).collect()
    }
}

async fn ends(pid: &Value) {
    let is_gone = || std::fs::read(format!("/proc/{pid}/cmdline")).unwrap_or_default().is_empty();
    until("a process to end", async || is_gone().then_some(())).await;
}
