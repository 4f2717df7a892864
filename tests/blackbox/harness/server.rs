use std::cell::Cell;
use std::path::PathBuf;

use reqwest::RequestBuilder;
use rustix::process::Signal;
use serde_json::{Value, json};
use tempfile::TempDir;
use tokio::process::Command;

use super::{Output, Process, client, event, leat, run, until};

/// `leat serve` on free ports, in a folder of its own.
pub struct Server {
    pub process: Process,
    pub http: reqwest::Client,
    pub flags: Vec<String>,
    /// The variables of the server, and of its client commands.
    pub env: [Vec<(&'static str, String)>; 2],
    /// The namespace of the server's manifests and client commands.
    namespace: String,
    dir: TempDir,
    addresses: Value,
}

impl Server {
    pub async fn start(manifests: &str) -> Self {
        Self::start_with(manifests, &[]).await
    }

    pub async fn start_with(manifests: &str, flags: &[&str]) -> Self {
        Self::start_in("default", manifests, flags).await
    }

    pub async fn start_in(namespace: &str, manifests: &str, flags: &[&str]) -> Self {
        let (dir, namespace) = (tempfile::tempdir().unwrap(), namespace.to_owned());
        std::fs::write(dir.path().join("manifests.yaml"), moved(manifests, &namespace)).unwrap();
        let flags: Vec<_> = flags.iter().map(ToString::to_string).collect();
        Self::start_at(dir, namespace, flags, Default::default()).await
    }

    pub async fn start_at(
        dir: TempDir,
        namespace: String,
        flags: Vec<String>,
        env: [Vec<(&'static str, String)>; 2],
    ) -> Self {
        let (process, addresses) = launch(serve(&dir, &flags, &env[0])).await;
        Self { process, http: client().build().unwrap(), flags, env, namespace, dir, addresses }
    }

    /// The command that starts this server.
    pub fn command(&self) -> Command {
        serve(&self.dir, &self.flags, &self.env[0])
    }

    pub async fn stop(&mut self, signal: Signal) -> Output {
        self.process.signal(signal);
        self.process.wait().await
    }

    pub async fn start_again(&mut self) {
        self.start_as(self.command()).await;
    }

    pub async fn start_as(&mut self, command: Command) {
        (self.process, self.addresses) = launch(command).await;
    }

    /// Stops the server, and starts it with these environment variables.
    pub async fn restart_with(&mut self, variables: &[(&str, &str)]) {
        self.stop(Signal::TERM).await.ok();
        let mut command = self.command();
        command.envs(variables.iter().copied());
        self.start_as(command).await;
    }

    /// Sets the offset of the wall clock, such as `+2h`, for a server that runs [`on_a_false_clock`](Self::on_a_false_clock).
    pub fn set_clock(&self, offset: &str) {
        leat_platform::files::replace_private(&self.path("clock"), offset.as_bytes()).unwrap();
    }

    /// Kills the server, and starts it under libfaketime.
    pub async fn on_a_false_clock(&mut self, offset: &str) {
        self.stop(Signal::KILL).await;
        self.set_clock(offset);
        let mut command = self.command();
        command
            .env("LD_PRELOAD", "/usr/$LIB/faketime/libfaketimeMT.so.1")
            .env("FAKETIME_TIMESTAMP_FILE", self.path("clock"));
        command.env("FAKETIME_NO_CACHE", "1").env("FAKETIME_DONT_FAKE_MONOTONIC", "1");
        self.start_as(command).await;
    }

    /// Waits until `leat doctor` says this, and returns all that it says.
    pub async fn diagnosed(&self, text: &str) -> String {
        until(text, async || {
            Some(self.leat("doctor").await.stdout).filter(|said| said.contains(text))
        })
        .await
    }

    pub async fn dead_lettered(&self, count: usize) -> Vec<Value> {
        until("dead letters", async || {
            Some(self.dead_letters().await).filter(|all| all.len() >= count)
        })
        .await
    }

    pub async fn crash_and_restart(&mut self) {
        self.stop(Signal::KILL).await;
        self.start_again().await;
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.dir.path().join(name)
    }

    pub fn write_manifests(&self, manifests: &str) {
        std::fs::write(self.path("manifests.yaml"), moved(manifests, &self.namespace)).unwrap();
    }

    pub async fn reload(&self, manifests: &str) {
        let reloads = || self.process.stderr().matches("reloaded the manifests").count();
        let before = reloads();
        self.write_manifests(manifests);
        self.process.signal(Signal::HUP);
        until("a reload", async || (reloads() > before).then_some(())).await;
    }

    /// The address of the `events`, `admin` or `api` listener.
    pub fn address(&self, listener: &str) -> &str {
        self.addresses[listener].as_str().unwrap()
    }

    pub fn broker_url(&self) -> String {
        format!("http://{}/{}/default", self.address("events"), self.namespace)
    }

    pub fn url_of(&self, plural: &str, name: &str) -> String {
        format!("http://{}/{plural}/{}/{name}", self.address("events"), self.namespace)
    }

    pub fn event(&self, id: impl ToString, kind: &str) -> RequestBuilder {
        event(&self.http, &self.broker_url(), id, kind)
    }

    pub async fn post(&self, ids: impl IntoIterator<Item = u32>, kind: &str) {
        for id in ids {
            assert_eq!(self.event(id, kind).send().await.unwrap().status(), 202);
        }
    }

    pub async fn post_batch(&self, numbers: std::ops::Range<u32>, kind: &str) {
        let event = |id: u32| json!({"specversion": "1.0", "id": id.to_string(), "source": "/", "type": kind});
        let request =
            self.http.post(self.broker_url()).header("content-type", leat_event::http::BATCH);
        let answer = request.json(&Vec::from_iter(numbers.map(event))).send().await.unwrap();
        assert_eq!(answer.status(), 202);
    }

    /// Posts events numbered from zero for as long as `work` takes, and says how many.
    pub async fn post_during(&self, work: impl Future<Output = ()>) -> u32 {
        let done = Cell::new(false);
        let load = async {
            let mut posted = 0;
            while !done.get() {
                self.post([posted], "t").await;
                posted += 1;
            }
            posted
        };
        tokio::join!(load, async { (work.await, done.set(true)) }).0
    }

    /// A client command, run where it finds this server's data folder.
    pub fn client_command(&self, words: &str) -> Command {
        let mut command = leat(&words.split(' ').collect::<Vec<_>>());
        if self.namespace != "default" {
            command.args(["-n", &self.namespace]);
        }
        command.envs(self.env[1].clone()).current_dir(self.dir.path());
        command
    }

    pub async fn leat(&self, words: &str) -> Output {
        run(&mut self.client_command(words), "").await
    }

    pub async fn apply(&self, manifests: &str) -> Output {
        run(&mut self.client_command("apply -f -"), manifests).await
    }

    pub async fn get(&self, resource: &str) -> Value {
        serde_json::from_str(&self.leat(&format!("get {resource} -o json")).await.ok()).unwrap()
    }

    /// Waits until the resource's latest spec has the condition, and returns that.
    pub async fn condition(&self, resource: &str, name: &str, status: &str) -> Value {
        until(&format!("{resource} to have {name}={status}"), async || {
            let object = self.get(resource).await;
            let is_current =
                object["status"]["observedGeneration"] == object["metadata"]["generation"];
            let mut conditions = object["status"]["conditions"].as_array()?.iter();
            conditions.find(|c| is_current && c["type"] == name && c["status"] == status).cloned()
        })
        .await
    }

    pub async fn ready(&self, resource: &str) {
        self.condition(resource, "Ready", "True").await;
    }

    /// Waits until the resource is Ready, and returns its address.
    pub async fn address_of(&self, resource: &str) -> String {
        self.ready(resource).await;
        self.get(resource).await["status"]["address"]["url"].as_str().unwrap().to_owned()
    }

    pub async fn gone(&self, resource: &str) {
        let get = format!("get {resource}");
        until(&get, async || self.leat(&get).await.stderr.contains("not found").then_some(()))
            .await;
    }

    pub async fn json(&self, words: &str) -> Value {
        let output = self.leat(&format!("{words} -o json")).await;
        serde_json::from_str(&output.stdout).unwrap_or_else(|_| panic!("leat {words}: {output:?}"))
    }

    /// Returns the dead letters as `leat dlq show` prints them.
    pub async fn dead_letters(&self) -> Vec<Value> {
        serde_json::from_value(self.json("dlq show").await["items"].take()).unwrap()
    }

    pub async fn drained(&self) {
        self.leat("status --wait-drained --timeout 80s").await.ok();
    }

    pub async fn metrics(&self) -> String {
        let url = format!("http://{}/metrics", self.address("admin"));
        self.http.get(url).send().await.unwrap().text().await.unwrap()
    }

    /// The sum of the samples of that name which have all these parts.
    pub async fn metric(&self, name: &str, parts: &[&str]) -> f64 {
        let (text, start) = (self.metrics().await, format!("leat_{name}{{"));
        let samples = text.lines().filter(|line| {
            line.starts_with(&start) && parts.iter().all(|part| line.contains(part))
        });
        samples.map(|line| line.rsplit(' ').next().unwrap().parse::<f64>().unwrap()).sum()
    }
}

fn moved(manifests: &str, namespace: &str) -> String {
    match namespace {
        "default" => manifests.to_owned(),
        _ => manifests.replace("metadata: {", &format!("metadata: {{namespace: {namespace}, ")),
    }
}

fn serve(dir: &TempDir, flags: &[String], env: &[(&str, String)]) -> Command {
    let mut command = leat(&["serve"]);
    if !flags.iter().any(|flag| flag.starts_with("--kubernetes")) {
        command.args(["-f", "manifests.yaml", "--log-format", "json"]);
    }
    for listener in ["LEAT_LISTEN", "LEAT_ADMIN_LISTEN", "LEAT_API_LISTEN"] {
        command.env(listener, "127.0.0.1:0");
    }
    command.args(flags).envs(env.to_vec()).current_dir(dir.path());
    command
}

async fn launch(mut command: Command) -> (Process, Value) {
    let process = Process::spawn(&mut command);
    let line = tokio::select! {
        ready = process.logged(r#""message":"ready""#) => ready,
        _ = until("an error", async || process.stderr().lines().any(|line| line.starts_with("error: ")).then_some(())) => panic!("it has not started"),
    };
    let addresses = serde_json::from_str(&line).unwrap();
    (process, addresses)
}
