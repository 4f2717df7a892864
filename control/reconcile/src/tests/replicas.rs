//! The agent and the controller on a store that gives no more than Kubernetes does.

use std::sync::Arc;

use leat_resources::kinds::{self, BROKER, SEQUENCE, SUBSCRIPTION, TRIGGER};
use leat_resources::{Key, Lookup, Object, Truth};

use super::minimal_store::{MinimalStore, object};
use super::rig::{self, PATIENCE, post, until, until_condition};
use crate::{Reconcilers, Runtime};

struct Replica {
    runtime: Arc<Runtime>,
    reconcilers: Reconcilers,
    _dir: tempfile::TempDir,
}

async fn start(store: &MinimalStore) -> Replica {
    let (cluster, _dir) = (store.cluster(), tempfile::tempdir().unwrap());
    let runtime = rig::runtime(&cluster, _dir.path()).await;
    Replica { reconcilers: Reconcilers::start(cluster, runtime.clone()).await, runtime, _dir }
}

fn with_broker() -> MinimalStore {
    let store = MinimalStore::default();
    store.put(object("{apiVersion: eventing.knative.dev/v1, kind: Broker, metadata: {name: b}}"));
    store
}

fn trigger(name: &str, sink: &str, filters: &str) -> Object {
    object(&format!(
        "{{apiVersion: eventing.knative.dev/v1, kind: Trigger, metadata: {{name: {name}}},
          spec: {{broker: b, filters: [{filters}], subscriber: {{uri: '{sink}/{name}'}}}}}}"
    ))
}

fn key(name: &str) -> Key {
    Key::new(&TRIGGER, "default", name)
}

#[tokio::test]
async fn each_kind_outside_the_core_group_has_one_reconciler() {
    let replica = start(&MinimalStore::default()).await;
    let stages = crate::kinds::stages(&replica.runtime);
    let mut reconciled =
        Vec::from_iter(stages.iter().flatten().map(|reconciler| reconciler.kind()));
    let mut declared =
        Vec::from_iter(kinds::ALL.iter().copied().filter(|kind| kind.is_reconciled()));
    reconciled.sort();
    declared.sort();
    assert_eq!(reconciled, declared);
}

#[tokio::test]
async fn every_replica_routes_and_only_the_holder_of_the_lease_writes() {
    let (store, (sink, mut deliveries)) = (with_broker(), rig::sink().await);
    store.put(trigger("first", &sink, ""));
    let (leader, standby) = (start(&store).await, start(&store).await);
    let cache = &standby.runtime.cache;
    until_condition(cache, &key("first"), "Ready", Truth::True, "").await;
    post(&standby.runtime, "t").await;
    assert_eq!(rig::next(&mut deliveries).await.0, "/first");
    assert!(store.writers().iter().all(|replica| *replica == 0));

    leader.reconcilers.stop().await;
    store.put(trigger("second", &sink, ""));
    until_condition(cache, &key("second"), "Ready", Truth::True, "").await;
    until_condition(cache, &key("first"), "SubscriberReachable", Truth::True, "").await;
    assert_eq!(store.writers().last(), Some(&1));
}

#[tokio::test]
async fn an_invalid_filter_never_routes_and_an_invalid_edit_changes_nothing() {
    let (store, (sink, mut deliveries)) = (with_broker(), rig::sink().await);
    let invalid = "{not: {cesql: 'type ='}}";
    store.put(trigger("never", &sink, invalid));
    store.put(trigger("edited", &sink, "{exact: {type: wanted}}"));
    let Replica { runtime, reconcilers: _running, _dir } = start(&store).await;
    store.put(trigger("edited", &sink, invalid));
    for (name, consequence) in
        [("never", "it has no effect"), ("edited", "last valid version stays")]
    {
        until_condition(&runtime.cache, &key(name), "Ready", Truth::False, "Invalid").await;
        let refusal = runtime.cache.refusal(&key(name)).unwrap();
        let message = &refusal.object.status.ready().unwrap().message;
        assert!(
            message.contains("spec.filters[0].not.cesql") && message.contains(consequence),
            "{message}"
        );
    }
    let broker = runtime.channel(&Key::new(&BROKER, "default", "b")).unwrap();
    assert_eq!(broker.subscribers(), ["trigger/edited".into()]);
    post(&runtime, "other").await;
    post(&runtime, "wanted").await;
    assert_eq!(rig::next(&mut deliveries).await.1["ce-type"], "wanted");

    store.put(trigger("never", &sink, ""));
    until_condition(&runtime.cache, &key("never"), "Ready", Truth::True, "").await;
}

#[tokio::test]
async fn a_secret_is_rotated_although_it_has_no_generation() {
    let (store, (sink, mut deliveries)) = (with_broker(), rig::sink().await);
    let secret = |base64: &str| {
        object(&format!(
            "{{apiVersion: v1, kind: Secret, metadata: {{name: s}}, data: {{x-key: {base64}}}}}"
        ))
    };
    let mut signed = trigger("t", &sink, "");
    signed.metadata.annotations.insert("leat.dev/headers-secret".into(), "s".into());
    store.put(secret("b2xk"));
    store.put(signed);
    let replica = start(&store).await;
    post(&replica.runtime, "t").await;
    assert_eq!(rig::next(&mut deliveries).await.1["x-key"], "old");

    store.put(secret("bmV3"));
    let rotated = async {
        post(&replica.runtime, "t").await;
        while rig::next(&mut deliveries).await.1["x-key"] != "new" {
            post(&replica.runtime, "t").await;
        }
    };
    tokio::time::timeout(PATIENCE, rotated).await.unwrap();
}

#[tokio::test]
async fn a_flow_is_made_and_edited_one_write_at_a_time() {
    let store = MinimalStore::default();
    let sequence = |steps: &str| {
        object(&format!(
            "{{apiVersion: flows.knative.dev/v1, kind: Sequence, spec: {{steps: [{steps}]}},
              metadata: {{name: s, annotations: {{leat.dev/channel: memory}}}}}}"
        ))
    };
    let (flow, replica) = (Key::new(&SEQUENCE, "default", "s"), start(&store).await);
    let cache = &replica.runtime.cache;
    let steps = || {
        let all = cache.list(&SUBSCRIPTION, None);
        Vec::from_iter(all.iter().map(|step| step.text("spec.subscriber.uri").to_owned()))
    };
    store.put(sequence("{uri: 'http://a'}, {uri: 'http://b'}, {uri: 'http://c'}"));
    until_condition(cache, &flow, "Ready", Truth::True, "").await;
    assert_eq!(steps(), ["http://a", "http://b", "http://c"]);

    store.put(sequence("{uri: 'http://a'}, {uri: 'http://c'}"));
    until(cache, || steps() == ["http://a", "http://c"]).await;
    until_condition(cache, &flow, "Ready", Truth::True, "").await;
    store.delete(&flow);
    until(cache, || steps().is_empty()).await;
}
