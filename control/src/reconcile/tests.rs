//! What a panic in a reconciler does and does not touch.

use std::sync::atomic::{AtomicBool, Ordering::SeqCst};

use leat_broker::DataPlane;
use leat_channel::{Limits, Origin};
use leat_event::Draft;
use leat_resources::fields::Backend;
use leat_resources::kinds::{BROKER, TRIGGER};
use leat_resources::{Key, Truth};
use tokio::net::TcpListener;
use tokio::sync::mpsc;

use super::*;
use crate::manifests::Manifests;
use crate::plan::Addresses;
use crate::store::Store;

struct Faulty(Arc<dyn Reconciler>, Arc<AtomicBool>);

#[async_trait]
impl Reconciler for Faulty {
    fn kind(&self) -> &'static Kind {
        self.0.kind()
    }

    async fn reconcile(&self, object: &Arc<Object>, pass: &Pass) -> Status {
        assert!(!self.1.load(SeqCst), "made to panic");
        self.0.reconcile(object, pass).await
    }
}

async fn declare(store: &Store, sink: &str, triggers: &[&str], retry: u32) {
    let head = "apiVersion: eventing.knative.dev/v1";
    let delivery = format!("delivery: {{retry: {retry}}}");
    let mut manifests = Manifests::default();
    manifests.add(
        "b",
        &format!("{{{head}, kind: Broker, metadata: {{name: b}}, spec: {{{delivery}}}}}"),
    );
    for name in triggers {
        let spec = format!("{{broker: b, subscriber: {{uri: '{sink}/{name}'}}, {delivery}}}");
        manifests.add(
            name,
            &format!("{{{head}, kind: Trigger, metadata: {{name: {name}}}, spec: {spec}}}"),
        );
    }
    manifests.sync(store).await.unwrap();
}

async fn until(store: &Store, key: &Key, condition: &str, truth: Truth, reason: &str) {
    let holds = |object: Arc<Object>| {
        let found = object.status.condition(condition);
        found.is_some_and(|found| found.verdict.status == truth && found.verdict.reason == reason)
    };
    let wait = async {
        while let revision = store.revision()
            && !store.get(key).is_some_and(holds)
        {
            let _ = store.changes_after(revision).await;
        }
    };
    tokio::time::timeout(Duration::from_secs(60), wait).await.unwrap();
}

async fn events_flow_while_down(kind: &'static Kind, name: &str) {
    let (received, mut deliveries) = mpsc::channel(100);
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let sink = format!("http://{}", listener.local_addr().unwrap());
    let record =
        move |uri: axum::http::Uri| async move { received.send(uri.to_string()).await.unwrap() };
    let router = axum::Router::new().fallback(record);
    tokio::spawn(leat_platform::http_server::serve(listener, router, None, Default::default()));

    let dir = tempfile::tempdir().unwrap();
    let limits = Limits { quota: 1 << 20, dead_letter_quota: 1 << 20, retention: Duration::ZERO };
    let addresses = Addresses {
        listen: "127.0.0.1:1".parse().unwrap(),
        kafka_bootstrap: None,
        external_url: None,
        overrides: vec![],
    };
    let runtime = Runtime::new(
        DataPlane::default(),
        Settings {
            data_dir: dir.path().into(),
            addresses,
            api_url: String::new(),
            default_backend: Backend::Memory,
            sled_limits: limits,
            memory_limits: limits,
            max_body_bytes: 1024,
        },
    );
    let store = Store::open(&dir.path().join("resources"), Backend::Memory).await.unwrap();
    declare(&store, &sink, &["first"], 1).await;
    let (failing, mut stages) = (Arc::new(AtomicBool::new(false)), kinds::stages(&runtime));
    for reconciler in stages.iter_mut().flatten().filter(|reconciler| reconciler.kind() == kind) {
        *reconciler = Arc::new(Faulty(reconciler.clone(), failing.clone()));
    }
    let _running = Reconcilers::start_with(Arc::new(store.clone()), runtime.clone(), stages).await;

    failing.store(true, SeqCst);
    declare(&store, &sink, &["first", "second"], 2).await;
    let (down, second) = (Key::new(kind, "default", name), Key::new(&TRIGGER, "default", "second"));
    until(&store, &down, "Ready", Truth::Unknown, "ReconcilerDown").await;
    let mut expected = vec!["/first"];
    if kind == &BROKER {
        until(&store, &second, "SubscriptionReady", Truth::True, "").await;
        expected.push("/second");
    }
    let event = Draft::new("1", "/s", "t").unwrap().finish().unwrap();
    let broker = runtime.channel(&Key::new(&BROKER, "default", "b")).unwrap();
    broker.append(vec![event], Origin::Producer).await.unwrap();
    let mut reached = Vec::new();
    while reached.len() < expected.len() {
        reached.push(deliveries.recv().await.unwrap());
    }
    reached.sort();
    assert_eq!(reached, expected);

    failing.store(false, SeqCst);
    until(&store, &down, "Ready", Truth::True, "").await;
    until(&store, &second, "Ready", Truth::True, "").await;
}

#[tokio::test]
async fn with_the_broker_reconciler_down_events_flow_and_triggers_are_added() {
    events_flow_while_down(&BROKER, "b").await;
}

#[tokio::test]
async fn with_the_trigger_reconciler_down_events_follow_the_last_good_rules() {
    events_flow_while_down(&TRIGGER, "first").await;
}
