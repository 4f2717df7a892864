//! A durable peer: NATS JetStream, behind a bridge that takes HTTP in and delivers it out. The bridge
//! validates nothing, and has no filters, retry policy or dead letters.

use std::process::{Command, Stdio};
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use async_nats::jetstream::{self, consumer, stream};
use axum::body::{Body, Bytes};
use axum::http::{Request, StatusCode};
use axum::response::{IntoResponse, Response};
use futures_util::StreamExt;
use http_body_util::{BodyExt, Full};
use hyper::body::Incoming;
use hyper_util::client::legacy::Client;
use hyper_util::rt::TokioExecutor;
use leat_platform::http_server::{Handler, Peer, serve};
use tokio::sync::Semaphore;

use crate::load::{EXACT, Load, ROUNDS, manifests, median};
use crate::rig::{Process, Rig, answers, free_port};

const INSTALLER: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/scripts/install-tool");
/// The argument that makes this program act as the bridge.
pub const BRIDGE: &str = "--nats-bridge";
const SUBJECT: &str = "events";
/// The bridge has as many deliveries in flight as a Trigger does.
const CONCURRENCY: usize = 64;

pub async fn run(rig: &Rig) -> Result<()> {
    let installed = Command::new(INSTALLER).arg("nats-server").stderr(Stdio::inherit()).output()?;
    ensure!(installed.status.success(), "cannot install nats-server");
    let program = String::from_utf8(installed.stdout)?;
    let (folder, manifests) = (Rig::folder()?, manifests(1, EXACT, &rig.sink.url()));
    let subjects = [
        ("nginx", rig.proxy().await?, None),
        ("Leat, synced", rig.leat(&folder, &manifests, &[]).await?.0, None),
        start(rig, program.trim(), "NATS JetStream, not synced", "").await?,
        start(rig, program.trim(), "NATS JetStream, synced", "sync_interval: always").await?,
    ];
    let mut costs = [const { Vec::new() }; 4];
    for _ in 0..ROUNDS {
        for ((_, front, server), costs) in subjects.iter().zip(&mut costs) {
            let cpu = || {
                Ok::<_, anyhow::Error>(
                    front.cpu()? + server.as_ref().map_or(Ok(Duration::ZERO), Process::cpu)?,
                )
            };
            let (before, count) = (cpu()?, rig.count().await?);
            Load::USUAL.run(rig, front)?;
            let delivered = rig.delivered_since(count).await?;
            costs.push((cpu()? - before).as_secs_f64() * 1e6 / delivered as f64);
        }
    }
    let costs = costs.map(median);
    for ((name, ..), cost) in subjects.iter().zip(costs) {
        println!("| CPU per event: {name} | {cost:.1} µs, {:.2}× nginx |", cost / costs[0]);
    }
    println!("| Leat, synced, beside NATS JetStream, not synced | {:.2}× |", costs[1] / costs[2]);
    Ok(())
}

/// Returns the name, the bridge and the server.
async fn start(
    rig: &Rig,
    program: &str,
    name: &'static str,
    setting: &str,
) -> Result<(&'static str, Process, Option<Process>)> {
    let (port, monitor, front) = (free_port()?, free_port()?, free_port()?);
    let (config, store) =
        (rig.dir.path().join(format!("{port}.conf")), rig.dir.path().join(port.to_string()));
    let text = format!(
        "listen: 127.0.0.1:{port}\nhttp: 127.0.0.1:{monitor}\njetstream {{\nstore_dir: {store:?}\n{setting}\n}}\n"
    );
    std::fs::write(&config, text)?;
    let server =
        Process::spawn(rig.subject(program).arg("-c").arg(config).stderr(Stdio::null()), port)?;
    answers(&rig.http, &format!("http://127.0.0.1:{monitor}/healthz")).await?;
    let mut command = rig.subject(std::env::current_exe()?.to_str().context("no path")?);
    command.args([BRIDGE, &port.to_string(), &front.to_string(), &rig.sink.url()]);
    let bridge = Process::spawn(&mut command, front)?;
    answers(&rig.http, &bridge.url()).await?;
    Ok((name, bridge, Some(server)))
}

struct Publisher(jetstream::Context);

impl Publisher {
    /// Returns once JetStream has acknowledged the event.
    async fn publish(&self, request: Request<Incoming>) -> Result<()> {
        let ((head, body), mut headers) = (request.into_parts(), async_nats::HeaderMap::new());
        for (name, value) in &head.headers {
            if name.as_str().starts_with("ce-") || name == "content-type" {
                headers.insert(name.as_str(), value.to_str()?);
            }
        }
        let data = body.collect().await?.to_bytes();
        self.0.publish_with_headers(SUBJECT, headers, data).await?.await?;
        Ok(())
    }
}

impl Handler for Publisher {
    async fn handle(&self, request: Request<Incoming>, _: &Peer) -> Response {
        match self.publish(request).await {
            Ok(()) => (StatusCode::ACCEPTED, Body::empty()).into_response(),
            Err(_) => StatusCode::SERVICE_UNAVAILABLE.into_response(),
        }
    }
}

pub async fn bridge(nats_port: &str, port: &str, sink: &str) -> Result<()> {
    let context = jetstream::new(async_nats::connect(format!("127.0.0.1:{nats_port}")).await?);
    let stream = context
        .create_stream(stream::Config { name: SUBJECT.into(), ..Default::default() })
        .await?;
    let config = consumer::pull::Config { durable_name: Some("sink".into()), ..Default::default() };
    let mut messages = stream.create_consumer(config).await?.messages().await?;
    let listener = tokio::net::TcpListener::bind(format!("127.0.0.1:{port}")).await?;
    tokio::spawn(serve(listener, Publisher(context), None, Default::default()));
    let client = Client::builder(TokioExecutor::new()).build_http::<Full<Bytes>>();
    let (slots, sink) = (Arc::new(Semaphore::new(CONCURRENCY)), sink.parse::<axum::http::Uri>()?);
    while let Some(message) = messages.next().await {
        let (Ok(message), slot) = (message, slots.clone().acquire_owned().await?) else { continue };
        let mut request = Request::post(&sink);
        for (name, values) in message.headers.iter().flat_map(async_nats::HeaderMap::iter) {
            request = values.iter().fold(request, |request, value| {
                request.header(AsRef::<str>::as_ref(name), value.as_str())
            });
        }
        let answer = client.request(request.body(Full::new(message.payload.clone()))?);
        tokio::spawn(async move {
            if answer.await.is_ok_and(|answer| answer.status().is_success()) {
                let _ = message.ack().await;
            }
            drop(slot);
        });
    }
    Ok(())
}
