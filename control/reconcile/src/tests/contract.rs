//! What every store promises the agent and the controller. Each case runs on each store.

use std::sync::Arc;
use std::time::Duration;

use leat_apiserver::store::{Expect, Store};
use leat_cluster::{Change, Cluster, Extent, Write, WriteError};
use leat_platform::{LeaseError, LeaseState};
use leat_resources::kinds::{BROKER, MEMORY, POD};
use leat_resources::{ConditionState, Key, Lookup, Object, Status, now};
use serde_json::json;

use super::minimal_store::{MinimalStore, object};
use super::real_cluster::RealCluster;
use super::rig::PATIENCE;
use super::rig::until;
use super::subject::Subject;

struct Own(Store, tempfile::TempDir);

impl Own {
    async fn open(dir: tempfile::TempDir) -> Self {
        Self(Store::open(&dir.path().join("store"), &MEMORY).await.unwrap(), dir)
    }
}

impl Subject for Own {
    async fn new() -> Self {
        Self::open(tempfile::tempdir().unwrap()).await
    }

    fn connect(&self) -> Cluster {
        self.0.cluster()
    }

    async fn put(&self, object: Object) {
        self.0
            .write(move |tx| tx.put(&object.key(), object.to_json(), Expect::Either))
            .await
            .unwrap();
    }

    async fn delete(&self, key: &Key) {
        let key = key.clone();
        self.0.write(move |tx| tx.delete(&key, false)).await.unwrap();
    }

    async fn restart(self) -> Self {
        self.0.close().await;
        Self::open(self.1).await
    }
}

impl Subject for MinimalStore {
    async fn new() -> Self {
        Self::default()
    }

    fn connect(&self) -> Cluster {
        self.cluster()
    }

    async fn put(&self, object: Object) {
        Self::put(self, object);
    }

    async fn delete(&self, key: &Key) {
        Self::delete(self, key);
    }

    async fn restart(self) -> Self {
        self
    }
}

macro_rules! on_each_store {
    ($($case:ident),* ; where_leat_runs_programs: $($local:ident),*) => {
        mod own {
            $(#[tokio::test] async fn $case() { super::$case::<super::Own>().await })*
            $(#[tokio::test] async fn $local() { super::$local::<super::Own>().await })*
        }
        mod minimal {
            $(#[tokio::test] async fn $case() { super::$case::<super::MinimalStore>().await })*
            $(#[tokio::test] async fn $local() { super::$local::<super::MinimalStore>().await })*
        }
        mod kubernetes {
            $(
                #[tokio::test]
                #[ignore = "needs Kubernetes"]
                async fn $case() { super::$case::<super::RealCluster>().await }
            )*
        }
    };
}

on_each_store!(
    the_cache_gives_defaults_and_lists_in_order,
    a_change_says_how_much_has_changed,
    a_write_for_a_replaced_resource_does_nothing,
    a_deletion_is_listed_until_it_is_cleaned_up_after,
    a_child_is_written_only_for_its_living_owner,
    a_drained_child_goes_only_while_it_is_draining,
    the_lease_has_one_holder_and_passes_its_note_on;
    where_leat_runs_programs: a_pod_is_stored_with_its_status
);

fn broker(name: &str) -> Object {
    object(&format!(
        "{{apiVersion: eventing.knative.dev/v1, kind: Broker, metadata: {{name: {name}}}}}"
    ))
}

fn secret(value: &str) -> Object {
    object(&format!(
        "{{apiVersion: v1, kind: Secret, metadata: {{name: s}}, data: {{k: {value}}}}}"
    ))
}

fn child_of(owner: &Object, name: &str) -> Object {
    let mut child = broker(name);
    child.metadata.owner_references.push(owner.as_owner());
    child
}

async fn create(store: &impl Subject, cluster: &Cluster, object: Object) -> Arc<Object> {
    let key = object.key();
    store.put(object).await;
    cluster.cache.get(&key).unwrap().object().clone()
}

async fn write(cluster: &Cluster, write: Write) -> Result<(), WriteError> {
    cluster.writer.write(vec![write]).await
}

fn ready(note: &str) -> Status {
    let mut status = Status::default();
    status.set("note", note);
    status.finalize(Some(1), &Status::default(), now());
    status
}

async fn the_cache_gives_defaults_and_lists_in_order<S: Subject>() {
    let store = S::new().await;
    let cluster = store.connect();
    let mut elsewhere = broker("a");
    elsewhere.metadata.namespace = "shop".into();
    for object in [elsewhere, broker("c"), broker("b")] {
        store.put(object).await;
    }
    let names = |namespace| {
        Vec::from_iter(
            cluster.cache.list(&BROKER, namespace).iter().map(|b| b.metadata.name.clone()),
        )
    };
    assert_eq!(names(None), ["b", "c", "a"]);
    assert_eq!(names(Some("shop")), ["a"]);
    let found = cluster.cache.get(&broker("b").key()).unwrap();
    assert_eq!(found.get("spec.delivery.retry"), Some(&json!(10)));
}

async fn a_change_says_how_much_has_changed<S: Subject>() {
    let store = S::new().await;
    let cluster = store.connect();
    let object = create(&store, &cluster, broker("b")).await;
    store.put(secret("YQ==")).await;
    let start = cluster.cache.sequence();
    for note in ["first", "second"] {
        write(&cluster, Write::Status { object: object.clone(), status: ready(note) })
            .await
            .unwrap();
    }
    let labels = vec![("tier", "web".to_owned())];
    write(&cluster, Write::Metadata { object: object.clone(), labels, annotations: vec![] })
        .await
        .unwrap();
    store.put(secret("Yg==")).await;
    let expected = [
        (object.key(), Extent::Readiness),
        (object.key(), Extent::Status),
        (object.key(), Extent::Declaration),
        (secret("").key(), Extent::Declaration),
    ];
    let changes = cluster.cache.changes_after(start).await.unwrap();
    assert_eq!(changes, expected.map(|(key, extent)| Change { key, extent }));
    let now = cluster.cache.get(&object.key()).unwrap();
    assert_eq!((now.status.text("note"), now.label("tier")), ("second", "web"));
}

async fn a_write_for_a_replaced_resource_does_nothing<S: Subject>() {
    let store = S::new().await;
    let cluster = store.connect();
    let old = create(&store, &cluster, broker("b")).await;
    store.delete(&old.key()).await;
    let new = create(&store, &cluster, broker("b")).await;
    let writes = vec![
        Write::Status { object: old.clone(), status: ready("old") },
        Write::ApplyChild { owner: old.clone(), child: child_of(&old, "c") },
        Write::Delete(old.clone()),
    ];
    cluster.writer.write(writes).await.unwrap();
    assert_eq!(
        Vec::from_iter(cluster.cache.list(&BROKER, None).iter().map(|b| b.object())),
        [&new]
    );
    assert_eq!(cluster.cache.deleted(&BROKER, None)[0].metadata.uid, old.metadata.uid);
}

async fn a_deletion_is_listed_until_it_is_cleaned_up_after<S: Subject>() {
    let store = S::new().await;
    let cluster = store.connect();
    let object = create(&store, &cluster, broker("b")).await;
    write(&cluster, Write::AddFinalizer(object.clone())).await.unwrap();
    store.delete(&object.key()).await;

    let store = store.restart().await;
    let cluster = store.connect();
    assert_eq!(cluster.cache.get(&object.key()), None);
    let deleted = cluster.cache.deleted(&BROKER, Some(&object.key())).pop().unwrap();

    cluster.local.forget(&deleted).await.unwrap();
    assert_eq!(cluster.cache.deleted(&BROKER, None), []);
    assert_eq!(store.restart().await.connect().cache.deleted(&BROKER, None), []);
}

async fn a_child_is_written_only_for_its_living_owner<S: Subject>() {
    let store = S::new().await;
    let cluster = store.connect();
    let owner = create(&store, &cluster, broker("owner")).await;
    let stranger = create(&store, &cluster, broker("stranger")).await;
    let apply = |name| Write::ApplyChild { owner: owner.clone(), child: child_of(&owner, name) };
    write(&cluster, apply("child")).await.unwrap();
    let sequence = cluster.cache.sequence();
    write(&cluster, apply("child")).await.unwrap();
    assert_eq!(cluster.cache.sequence(), sequence, "writing the same again is no change");
    assert_eq!(write(&cluster, apply("stranger")).await, Err(WriteError::NotOwned(stranger.key())));
    let again = Write::CreateChild { owner: owner.clone(), child: child_of(&owner, "child") };
    assert!(matches!(write(&cluster, again).await, Err(WriteError::Refused(_))));

    let [child] = &cluster.cache.children(&owner)[..] else { panic!("expected one child") };
    let spec = json!({"delivery": {"retry": 3}});
    write(&cluster, Write::Spec { object: child.object().clone(), spec }).await.unwrap();
    assert_eq!(cluster.cache.children(&owner)[0].get("spec.delivery.retry"), Some(&json!(3)));
    write(&cluster, Write::Delete(owner.clone())).await.unwrap();
    assert_eq!(cluster.cache.get(&owner.key()), None);
    until(&cluster.cache, || cluster.cache.get(&child.key()).is_none()).await;
}

async fn a_drained_child_goes_only_while_it_is_draining<S: Subject>() {
    let store = S::new().await;
    let cluster = store.connect();
    let owner = create(&store, &cluster, broker("owner")).await;
    let apply = |owner: &Arc<Object>, name| Write::ApplyChild {
        owner: owner.clone(),
        child: child_of(owner, name),
    };
    write(&cluster, apply(&owner, "child")).await.unwrap();
    let child = cluster.cache.children(&owner)[0].object().clone();
    let drain = || Write::DrainChild { owner: owner.clone(), child: child.key() };
    let draining =
        || Vec::from_iter(cluster.cache.draining().iter().map(|b| b.metadata.name.clone()));

    cluster.writer.write(vec![drain(), apply(&owner, "child")]).await.unwrap();
    assert_eq!(draining(), [""; 0]);
    let refused = write(&cluster, Write::DeleteDrained(child.clone())).await;
    assert_eq!(refused, Err(WriteError::Conflict(child.key())));

    let writes = vec![apply(&child, "grandchild"), drain(), apply(&child, "late")];
    cluster.writer.write(writes).await.unwrap();
    assert_eq!(draining(), ["child", "grandchild"]);
    assert_eq!(cluster.cache.children(&child).len(), 1);
    write(&cluster, Write::DeleteDrained(child.clone())).await.unwrap();
    assert_eq!(draining(), ["grandchild"]);
}

async fn a_pod_is_stored_with_its_status<S: Subject>() {
    let store = S::new().await;
    let cluster = store.connect();
    let (owner, key) =
        (create(&store, &cluster, broker("b")).await, Key::new(&POD, "default", "p"));
    for state in [ConditionState::failed("Starting", ""), ConditionState::TRUE] {
        let mut pod = Object::new(&key);
        pod.metadata.owner_references.push(owner.as_owner());
        pod.status.mark("Ready", state.clone());
        write(&cluster, Write::Pod { owner: owner.clone(), pod }).await.unwrap();
        assert_eq!(cluster.cache.get(&key).unwrap().status.ready(), Some(&state));
    }
}

async fn the_lease_has_one_holder_and_passes_its_note_on<S: Subject>() {
    let store = S::new().await;
    let (mut first, mut second) = (store.connect().lease, store.connect().lease);
    assert_eq!(first.renew(PATIENCE).await, LeaseState::Held { note: None });
    assert_eq!(second.renew(Duration::ZERO).await, LeaseState::Standby);
    assert_eq!(second.save_note("mine".into()).await, Err(LeaseError::NotHeld));
    first.save_note("so far".into()).await.unwrap();
    drop(first);
    assert_eq!(second.renew(PATIENCE).await, LeaseState::Held { note: Some("so far".into()) });
}
