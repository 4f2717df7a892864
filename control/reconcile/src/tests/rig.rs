//! What the tests share: a replica's runtime, a sink, and waiting.

use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use leat_broker::{Arrival, DataPlane};
use leat_channel::{Limits, StorageSettings};
use leat_cluster::{Cache, Cluster};
use leat_event::Draft;
use leat_plan::Addresses;
use leat_resources::kinds::{BROKER, MEMORY};
use leat_resources::{Key, Lookup, Truth};
use leat_serving::Serving;
use tokio::net::TcpListener;
use tokio::sync::mpsc;

use crate::{Runtime, Settings};

pub const PATIENCE: Duration = Duration::from_secs(60);

pub async fn runtime(cluster: &Cluster, folder: &Path) -> Arc<Runtime> {
    let limits = Limits { quota: 1 << 20, dead_letter_quota: 1 << 20, retention: Duration::ZERO };
    let serving = leat_serving::Settings {
        snapshots: Default::default(),
        folder: folder.join("instances"),
        server_id: "test".into(),
        engine: None,
        max_instances: 4,
        max_reply_bytes: 1024,
    };
    let settings = Settings {
        addresses: Addresses {
            oidc_issuers: Vec::new(),
            cluster: None,
            plain_listen: None,
            listen: "127.0.0.1:1".parse().unwrap(),
            servers: Default::default(),
            external_url: None,
            overrides: vec![],
        },
        api_url: String::new(),
        installation: None,
        certificates: None,
        external_addresses: Default::default(),
        default_backend: &MEMORY,
        storage: StorageSettings {
            total_disk_quota: None,
            data_dir: folder.into(),
            disk_limits: limits,
            memory_limits: limits,
            max_event_bytes: 1024,
        },
    };
    Runtime::new(cluster, DataPlane::default(), Serving::start(serving).await, settings)
}

/// Returns the sink's URL, and the path and headers of each request that it gets.
pub async fn sink() -> (String, mpsc::Receiver<(String, http::HeaderMap)>) {
    let (received, deliveries) = mpsc::channel(100);
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let url = format!("http://{}", listener.local_addr().unwrap());
    let record = move |uri: http::Uri, headers: http::HeaderMap| async move {
        received.send((uri.to_string(), headers)).await.unwrap()
    };
    let router = axum::Router::new().fallback(record);
    tokio::spawn(leat_platform::http_server::serve(listener, router, None, Default::default()));
    (url, deliveries)
}

/// Posts an event of that type to the Broker `b`.
pub async fn post(runtime: &Runtime, kind: &str) {
    let event = Draft::new("1", "/s", kind).unwrap().finish().unwrap();
    let broker = runtime.channel(&Key::new(&BROKER, "default", "b")).unwrap();
    broker.append(vec![event], Arrival::Posted).await.unwrap();
}

/// Waits for something that becomes true with a change in the cache.
pub async fn until(cache: &Cache, holds: impl Fn() -> bool) {
    let wait = async {
        while let sequence = cache.sequence()
            && !holds()
        {
            let _ = cache.changes_after(sequence).await;
        }
    };
    tokio::time::timeout(PATIENCE, wait).await.unwrap();
}

pub async fn until_condition(cache: &Cache, key: &Key, name: &str, truth: Truth, reason: &str) {
    let holds = || {
        let refused = cache.refusal(key).map(|refusal| refusal.object);
        let object = refused.or_else(|| Some(cache.get(key)?.object().clone()))?;
        let (state, is_current) = (
            object.status.condition_state(name)?,
            object.status.observed_generation == object.metadata.generation,
        );
        Some(is_current && state.status == truth && state.reason == reason)
    };
    until(cache, || holds() == Some(true)).await;
}

pub async fn next<T>(deliveries: &mut mpsc::Receiver<T>) -> T {
    tokio::time::timeout(PATIENCE, deliveries.recv()).await.unwrap().unwrap()
}
