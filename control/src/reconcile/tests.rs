//! What a panic in a reconciler does and does not touch.

use std::sync::atomic::{AtomicBool, Ordering::SeqCst};

use leat_broker::DataPlane;
use leat_channel::Limits;
use leat_event::Draft;
use leat_resources::fields::Backend;
use leat_resources::kinds::{BROKER, CONFIGURATION, KNATIVE_SERVICE, REVISION, ROUTE, TRIGGER};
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
    fn is_stale(&self, object: &Object, cluster: &dyn Cluster) -> bool {
        self.1.load(SeqCst) || self.0.is_stale(object, cluster)
    }

    fn kind(&self) -> &'static Kind {
        self.0.kind()
    }

    async fn reconcile(&self, object: &Arc<Object>, context: &ReconcileContext) -> Status {
        assert!(!self.1.load(SeqCst), "made to panic");
        self.0.reconcile(object, context).await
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
        found.is_some_and(|found| found.state.status == truth && found.state.reason == reason)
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

/// Runs every reconciler. The reconciler of one kind panics while `failing` is set.
struct Rig {
    store: Store,
    runtime: Arc<Runtime>,
    failing: Arc<AtomicBool>,
    _running: Reconcilers,
    _dir: tempfile::TempDir,
}

impl Rig {
    async fn start(kind: &'static Kind) -> Self {
        let dir = tempfile::tempdir().unwrap();
        let limits =
            Limits { quota: 1 << 20, dead_letter_quota: 1 << 20, retention: Duration::ZERO };
        let addresses = Addresses {
            plain_listen: None,
            listen: "127.0.0.1:1".parse().unwrap(),
            kafka_bootstrap: None,
            external_url: None,
            overrides: vec![],
        };
        let serving = leat_serving::Settings {
            folder: dir.path().join("instances"),
            server_id: "test".into(),
            engine: None,
            max_instances: 4,
            max_reply_bytes: 1024,
        };
        let runtime = Runtime::new(
            DataPlane::default(),
            leat_serving::Serving::start(serving).await,
            Settings {
                data_dir: dir.path().into(),
                addresses,
                api_url: String::new(),
                installation: None,
                default_backend: Backend::Memory,
                sled_limits: limits,
                memory_limits: limits,
                max_body_bytes: 1024,
            },
        );
        let store = Store::open(&dir.path().join("resources"), Backend::Memory).await.unwrap();
        let (failing, mut stages) = (Arc::new(AtomicBool::new(false)), kinds::stages(&runtime));
        for reconciler in stages.iter_mut().flatten().filter(|reconciler| reconciler.kind() == kind)
        {
            *reconciler = Arc::new(Faulty(reconciler.clone(), failing.clone()));
        }
        let _running =
            Reconcilers::start_with(Arc::new(store.clone()), runtime.clone(), stages).await;
        Self { store, runtime, failing, _running, _dir: dir }
    }
}

async fn events_flow_while_down(kind: &'static Kind, name: &str) {
    let (received, mut deliveries) = mpsc::channel(100);
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let sink = format!("http://{}", listener.local_addr().unwrap());
    let record =
        move |uri: axum::http::Uri| async move { received.send(uri.to_string()).await.unwrap() };
    let router = axum::Router::new().fallback(record);
    tokio::spawn(leat_platform::http_server::serve(listener, router, None, Default::default()));

    let Rig { store, runtime, failing, _running, _dir } = Rig::start(kind).await;
    declare(&store, &sink, &["first"], 1).await;
    until(&store, &Key::new(&TRIGGER, "default", "first"), "Ready", Truth::True, "").await;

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
    broker.append(vec![event], leat_broker::Arrival::Posted).await.unwrap();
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
async fn with_the_trigger_reconciler_down_events_follow_the_last_good_routing() {
    events_flow_while_down(&TRIGGER, "first").await;
}

/// A tiny HTTP server. It is in perl, which building Leat needs anyway.
const SERVER: &str = r#"$SIG{PIPE} = "IGNORE"; $s = IO::Socket::INET->new(LocalAddr => "127.0.0.1:$ENV{PORT}", Listen => 9);
    while ($c = $s->accept) { sysread $c, $_, 9999; print $c "HTTP/1.0 202 OK\r\n\r\n"; close $c }"#;

#[tokio::test]
async fn with_any_serving_reconciler_down_the_last_routes_serve() {
    let declare = async |store: &Store, version: u32| {
        let mut manifests = Manifests::default();
        let container =
            format!("{{command: [perl, -MIO::Socket::INET, -e, '{SERVER}'], name: v{version}}}");
        let spec = format!(
            "{{template: {{spec: {{containers: [{container}]}}}}, traffic: [{{percent: 100, tag: v{version}}}]}}"
        );
        manifests.add("s", &format!("{{apiVersion: serving.knative.dev/v1, kind: Service, metadata: {{name: s}}, spec: {spec}}}"));
        manifests.sync(store).await.unwrap();
    };
    let event = Draft::new("1", "/s", "t").unwrap().finish().unwrap();
    for (kind, name) in
        [(&KNATIVE_SERVICE, "s"), (&CONFIGURATION, "s"), (&ROUTE, "s"), (&REVISION, "s-00001")]
    {
        let Rig { store, runtime, failing, _running, _dir } = Rig::start(kind).await;
        let service = Key::new(&KNATIVE_SERVICE, "default", "s");
        declare(&store, 1).await;
        until(&store, &service, "Ready", Truth::True, "").await;
        failing.store(true, SeqCst);
        declare(&store, 2).await;
        until(&store, &Key::new(kind, "default", name), "Ready", Truth::Unknown, "ReconcilerDown")
            .await;
        let request = leat_dispatcher::Request {
            event: &event,
            format: Default::default(),
            is_for_subscriber: true,
            wants_reply: false,
            credentials: None,
            namespace: &"default".parse().unwrap(),
            timeout: Duration::from_secs(60),
            stopping: &Default::default(),
        };
        let outcome = runtime
            .serving
            .target("s.default", &"http://s.default/".parse().unwrap())
            .deliver(request)
            .await;
        assert!(matches!(outcome, leat_dispatcher::Outcome::Accepted(_)), "{outcome:?}");
        failing.store(false, SeqCst);
        until(&store, &Key::new(&REVISION, "default", "s-00002"), "Ready", Truth::True, "").await;
        until(&store, &service, "Ready", Truth::True, "").await;
    }
}
