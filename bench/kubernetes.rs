//! How fast a Trigger is Ready in a real cluster, beside many others.

use std::path::Path;
use std::process::Command;
use std::time::Instant;

use anyhow::{Context, Result, ensure};
use futures_util::{StreamExt, TryStreamExt, stream};
use reqwest::{Certificate, RequestBuilder};
use serde_json::{Value, json};

use crate::load::{EXACT, median};
use crate::rig::{LEAT, Process, Rig, answers, free_port};

const ROOT: &str = env!("CARGO_MANIFEST_DIR");
const PORT: u16 = 19_443;
const TRIGGERS: usize = 5000;
const SAMPLES: usize = 51;

struct Cluster {
    http: reqwest::Client,
    token: String,
}

pub async fn run(rig: &Rig) -> Result<()> {
    let folder = Rig::folder()?;
    let script = |action: &str| {
        Command::new(format!("{ROOT}/scripts/kubernetes"))
            .arg(action)
            .arg(folder.path())
            .arg(PORT.to_string())
            .status()
    };
    let measured = async {
        ensure!(script("start")?.success(), "the cluster did not start");
        measure(rig, folder.path()).await
    };
    let measured = measured.await;
    script("stop")?;
    measured
}

async fn measure(rig: &Rig, folder: &Path) -> Result<()> {
    let cluster = Cluster::install(folder)?;
    let (mut command, admin) = (rig.subject(LEAT.as_str()), free_port()?);
    command.args([
        "serve",
        "--kubernetes=brokers",
        "--log-level=error",
        "--listen=127.0.0.1:0",
        "--api-listen=127.0.0.1:0",
    ]);
    command
        .arg(format!("--admin-listen=127.0.0.1:{admin}"))
        .env("KUBECONFIG", folder.join("leat"))
        .current_dir(folder);
    let leat = Process::spawn(&mut command, admin)?;
    answers(&rig.http, &format!("http://127.0.0.1:{admin}/readyz")).await?;

    let class = json!({"eventing.knative.dev/broker.class": "Leat"});
    cluster.create("Broker", json!({"name": "default", "annotations": class}), json!({})).await?;
    let sink = rig.sink.url();
    let create = async |number: usize| {
        let spec =
            json!({"broker": "default", "filters": EXACT(number), "subscriber": {"uri": sink}});
        cluster.create("Trigger", json!({"name": format!("t{number}")}), spec).await
    };
    let (started, version) = (Instant::now(), create(0).await?);
    let creations =
        stream::iter(1..TRIGGERS).map(create).buffer_unordered(4).try_collect::<Vec<_>>();
    tokio::try_join!(creations, cluster.until_ready(&version, TRIGGERS))?;
    let all = started.elapsed();

    let mut delays = Vec::new();
    for number in TRIGGERS..TRIGGERS + SAMPLES {
        let started = Instant::now();
        cluster.until_ready(&create(number).await?, 1).await?;
        delays.push(started.elapsed().as_secs_f64() * 1e3);
    }
    let worst = delays.iter().copied().fold(0.0, f64::max);
    println!(
        "| In a cluster, from a Trigger's creation to Ready, beside 5,000 others | {:.0} ms median, {worst:.0} ms worst of {SAMPLES} |",
        median(delays)
    );
    println!(
        "| Leat's memory then; at its peak | {} MiB; {} MiB |",
        leat.mib("VmRSS")?,
        leat.mib("VmHWM")?
    );
    println!("| Creating those 5,000, until all are Ready | {all:.0?} |");
    Ok(())
}

impl Cluster {
    /// Installs the chart, and writes the kubeconfig `leat` for its service account.
    fn install(folder: &Path) -> Result<Self> {
        let steps = r#"
            set -e
            kubectl=$("$ROOT/scripts/install-tool" kubectl)
            "$LEAT" crds | "$kubectl" apply --server-side -f -
            "$("$ROOT/scripts/install-tool" helm)" install leat "$ROOT/packaging/chart" --set operations.enabled=false
            cp kubeconfig leat
            "$kubectl" --kubeconfig leat config set-credentials test --token "$("$kubectl" create token leat)"
        "#;
        let mut shell = Command::new("sh");
        shell.args(["-c", steps]).envs([
            ("ROOT", ROOT),
            ("LEAT", LEAT.as_str()),
            ("KUBECONFIG", "kubeconfig"),
        ]);
        let output = shell.current_dir(folder).output()?;
        ensure!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
        let authority = Certificate::from_pem(&std::fs::read(folder.join("ca.crt"))?)?;
        let token = std::fs::read_to_string(folder.join("tokens.csv"))?
            .split(',')
            .next()
            .context("no token")?
            .to_owned();
        Ok(Self {
            http: reqwest::Client::builder().no_proxy().tls_certs_only([authority]).build()?,
            token,
        })
    }

    fn request(&self, method: reqwest::Method, plural: &str) -> RequestBuilder {
        let url = format!(
            "https://127.0.0.1:{PORT}/apis/eventing.knative.dev/v1/namespaces/default/{plural}"
        );
        self.http.request(method, url).bearer_auth(&self.token)
    }

    /// Returns the new resource's version.
    async fn create(&self, kind: &str, metadata: Value, spec: Value) -> Result<String> {
        let document = json!({"apiVersion": "eventing.knative.dev/v1", "kind": kind, "metadata": metadata, "spec": spec});
        let request = self
            .request(reqwest::Method::POST, &format!("{}s", kind.to_lowercase()))
            .json(&document);
        let created: Value = request.send().await?.error_for_status()?.json().await?;
        Ok(created["metadata"]["resourceVersion"].as_str().context("no version")?.to_owned())
    }

    /// Watches from that version until so many Triggers have become Ready.
    async fn until_ready(&self, version: &str, count: usize) -> Result<()> {
        let request = self
            .request(reqwest::Method::GET, "triggers")
            .query(&[("watch", "true"), ("resourceVersion", version)]);
        let (mut response, mut unread, mut ready) =
            (request.send().await?, Vec::new(), std::collections::HashSet::new());
        while ready.len() < count {
            unread.extend(response.chunk().await?.context("the watch has ended")?);
            while let Some(end) = unread.iter().position(|byte| *byte == b'\n') {
                let trigger = serde_json::from_slice::<Value>(&Vec::from_iter(
                    unread.drain(..=end),
                ))?["object"]
                    .take();
                let mut conditions =
                    trigger["status"]["conditions"].as_array().into_iter().flatten();
                if conditions
                    .any(|condition| condition["type"] == "Ready" && condition["status"] == "True")
                {
                    ready.insert(trigger["metadata"]["name"].to_string());
                }
            }
        }
        Ok(())
    }
}
