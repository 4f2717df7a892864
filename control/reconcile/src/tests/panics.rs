//! What a panic in a reconciler does and does not touch.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};

use async_trait::async_trait;
use leat_apiserver::manifests::Manifests;
use leat_apiserver::store::Store;
use leat_channel::LogError;
use leat_cluster::Writer;
use leat_event::Draft;
use leat_resources::kinds::{
    BROKER, CONFIGURATION, KNATIVE_SERVICE, MEMORY, REVISION, ROUTE, TRIGGER,
};
use leat_resources::{Admitted, Key, Kind, Object, Status, Truth};
use tokio::sync::watch;

use super::rig::{self, until_condition as until};
use crate::context::Context;
use crate::reconciler::Reconciler;
use crate::{Reconcilers, Runtime, kinds};

struct Faulty(Arc<dyn Reconciler>, Arc<AtomicBool>);

#[async_trait]
impl Reconciler for Faulty {
    fn kind(&self) -> &'static Kind {
        self.0.kind()
    }

    async fn reconcile(
        &self,
        object: &Admitted,
        context: &Context,
        writer: Option<&dyn Writer>,
    ) -> Option<Status> {
        let failing = self.1.clone();
        assert!(!failing.load(SeqCst), "made to panic");
        context.recheck_when(move || failing.load(SeqCst));
        self.0.reconcile(object, context, writer).await
    }

    async fn clean_up(&self, deleted: &Object, context: &Context) -> Result<(), LogError> {
        self.0.clean_up(deleted, context).await
    }

    fn signal(&self) -> Option<watch::Receiver<()>> {
        self.0.signal()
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
        let store = Store::open(&dir.path().join("resources"), &MEMORY).await.unwrap();
        let cluster = store.cluster();
        let runtime = rig::runtime(&cluster, dir.path()).await;
        let (failing, mut stages) = (Arc::new(AtomicBool::new(false)), kinds::stages(&runtime));
        for reconciler in stages.iter_mut().flatten().filter(|reconciler| reconciler.kind() == kind)
        {
            *reconciler = Arc::new(Faulty(reconciler.clone(), failing.clone()));
        }
        let _running = Reconcilers::start_with(cluster, runtime.clone(), stages).await;
        Self { store, runtime, failing, _running, _dir: dir }
    }
}

async fn events_flow_while_down(kind: &'static Kind, name: &str) {
    let (sink, mut deliveries) = rig::sink().await;
    let Rig { store, runtime, failing, _running, _dir } = Rig::start(kind).await;
    declare(&store, &sink, &["first"], 1).await;
    until(&runtime.cache, &Key::new(&TRIGGER, "default", "first"), "Ready", Truth::True, "").await;

    failing.store(true, SeqCst);
    declare(&store, &sink, &["first", "second"], 2).await;
    let (down, second) = (Key::new(kind, "default", name), Key::new(&TRIGGER, "default", "second"));
    until(&runtime.cache, &down, "Ready", Truth::Unknown, "ReconcilerDown").await;
    let mut expected = vec!["/first"];
    if kind == &BROKER {
        until(&runtime.cache, &second, "SubscriptionReady", Truth::True, "").await;
        expected.push("/second");
    }
    rig::post(&runtime, "t").await;
    let mut reached = Vec::new();
    while reached.len() < expected.len() {
        reached.push(rig::next(&mut deliveries).await.0);
    }
    reached.sort();
    assert_eq!(reached, expected);

    failing.store(false, SeqCst);
    until(&runtime.cache, &down, "Ready", Truth::True, "").await;
    until(&runtime.cache, &second, "Ready", Truth::True, "").await;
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
        until(&runtime.cache, &service, "Ready", Truth::True, "").await;
        failing.store(true, SeqCst);
        declare(&store, 2).await;
        until(
            &runtime.cache,
            &Key::new(kind, "default", name),
            "Ready",
            Truth::Unknown,
            "ReconcilerDown",
        )
        .await;
        let namespace = "default".parse().unwrap();
        let request = leat_dispatcher::Request::for_caller(&event, &namespace);
        let outcome = runtime
            .serving
            .target("s.default", &"http://s.default/".parse().unwrap())
            .deliver(request)
            .await;
        assert!(matches!(outcome, leat_dispatcher::Outcome::Accepted(_)), "{outcome:?}");
        failing.store(false, SeqCst);
        until(&runtime.cache, &Key::new(&REVISION, "default", "s-00002"), "Ready", Truth::True, "")
            .await;
        until(&runtime.cache, &service, "Ready", Truth::True, "").await;
    }
}
