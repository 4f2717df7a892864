use leat_resources::kinds::{BROKER, CONFIG_MAP, NAMESPACE};
use serde_json::{Value, json};

use super::*;

fn key(name: &str) -> Key {
    Key::new(&CONFIG_MAP, "shop", name)
}

fn config_map(name: &str, value: &str) -> Value {
    json!({"metadata": {"name": name, "namespace": "shop"}, "data": {"value": value}})
}

async fn open(dir: &tempfile::TempDir) -> Store {
    Store::open(&dir.path().join("store"), Backend::usual()).await.unwrap()
}

async fn put(store: &Store, document: Value) -> Result<Arc<Object>, StoreError> {
    let key = key(document["metadata"]["name"].as_str().unwrap());
    store.write(move |tx| Ok(tx.put(&key, document, Expect::Either)?.object)).await
}

#[tokio::test]
async fn versions_move_only_with_what_they_count() {
    let dir = tempfile::tempdir().unwrap();
    let store = open(&dir).await;
    let first = put(&store, config_map("a", "1")).await.unwrap();
    assert_eq!(put(&store, config_map("a", "1")).await.unwrap(), first);

    let mut labelled = first.to_json();
    labelled["metadata"]["labels"] = json!({"tier": "web"});
    let second = put(&store, labelled).await.unwrap();
    assert_ne!(second.metadata.resource_version, first.metadata.resource_version);
    assert_eq!(second.metadata.generation, Some(1));
    assert!(matches!(put(&store, first.to_json()).await, Err(StoreError::Conflict(_))));

    let third = put(&store, config_map("a", "2")).await.unwrap();
    assert_eq!((third.metadata.generation, &third.metadata.uid), (Some(2), &first.metadata.uid));
    store.close().await;
    assert_eq!(open(&dir).await.get(&key("a")), Some(third));
}

#[tokio::test]
async fn a_failed_transaction_leaves_nothing() {
    let dir = tempfile::tempdir().unwrap();
    let store = open(&dir).await;
    let both = store.write(|tx| {
        tx.put(&key("good"), config_map("good", "1"), Expect::New)?;
        tx.put(&key("Bad"), config_map("Bad", "1"), Expect::New)
    });
    assert!(matches!(both.await, Err(StoreError::Invalid { .. })));
    assert_eq!((store.list(&NAMESPACE, None).0.len(), store.revision()), (0, 0));
    put(&store, config_map("other", "1")).await.unwrap();
    assert_eq!(store.list(&CONFIG_MAP, None).0.len(), 1);
}

#[tokio::test]
async fn watches_replay_until_their_history_is_gone() {
    let dir = tempfile::tempdir().unwrap();
    let store = open(&dir).await;
    put(&store, config_map("a", "1")).await.unwrap();
    let start = store.revision();
    put(&store, config_map("a", "2")).await.unwrap();
    store.write(|tx| tx.delete(&key("a"), false)).await.unwrap();
    let changes = store.changes_after(start).await.unwrap();
    let values: Vec<_> =
        changes.iter().map(|c| c.after.as_ref().map(|o| o.text("data.value"))).collect();
    assert_eq!(values, [Some("2"), None]);
    store.close().await;
    assert_eq!(open(&dir).await.changes_after(start).await.unwrap_err(), Expired);
}

#[tokio::test]
async fn deletion_cascades_to_what_has_no_other_owner() {
    let dir = tempfile::tempdir().unwrap();
    let store = open(&dir).await;
    let owned = |name: &str, owners: &[&Object]| {
        let mut document = config_map(name, "");
        document["metadata"]["ownerReferences"] =
            owners.iter().map(|o| json!(o.as_owner())).collect();
        document
    };
    let a = put(&store, owned("a", &[])).await.unwrap();
    let b = put(&store, owned("b", &[])).await.unwrap();
    let child = put(&store, owned("child", &[&a])).await.unwrap();
    put(&store, owned("grandchild", &[&child])).await.unwrap();
    put(&store, owned("shared", &[&a, &b])).await.unwrap();
    store.write(|tx| tx.delete(&key("a"), false)).await.unwrap();
    let left: Vec<_> =
        store.list(&CONFIG_MAP, None).0.iter().map(|o| o.metadata.name.clone()).collect();
    assert_eq!(left, ["b", "shared"]);
}

#[tokio::test]
async fn a_deleted_resource_is_remembered_until_it_is_cleaned_up_after() {
    let dir = tempfile::tempdir().unwrap();
    let store = open(&dir).await;
    let broker = Key::new(&BROKER, "shop", "b");
    store
        .write(move |tx| tx.put(&broker, Object::new(&broker).to_json(), Expect::New))
        .await
        .unwrap();
    store.write(|tx| tx.delete(&Key::new(&NAMESPACE, "", "shop"), false)).await.unwrap();
    store.close().await;
    let store = open(&dir).await;
    let deleted = store.cache.deleted(&BROKER, None).pop().unwrap();
    let forgotten = store.write(move |tx| {
        tx.forget(&deleted);
        Ok::<_, StoreError>(())
    });
    forgotten.await.unwrap();
    store.close().await;
    assert_eq!(open(&dir).await.cache.deleted(&BROKER, None), []);
}

#[tokio::test]
async fn an_applier_withdraws_only_its_own_fields() {
    let dir = tempfile::tempdir().unwrap();
    let store = open(&dir).await;
    for (applier, labels, data, expected) in [
        (
            Applier::Client("one"),
            json!({"a": "1"}),
            json!({"x": "1"}),
            json!([{"a": "1"}, {"x": "1"}]),
        ),
        (
            Applier::Client("two"),
            json!({"b": "2"}),
            json!({"y": "2"}),
            json!([{"a": "1", "b": "2"}, {"x": "1", "y": "2"}]),
        ),
        (
            Applier::Client("one"),
            json!({}),
            json!({"z": "3"}),
            json!([{"b": "2"}, {"y": "2", "z": "3"}]),
        ),
        (
            Applier::Files,
            json!({"c": "3"}),
            json!({"x": "4"}),
            json!([{"b": "2", "c": "3"}, {"x": "4"}]),
        ),
    ] {
        let wanted =
            json!({"metadata": {"name": "a", "namespace": "shop", "labels": labels}, "data": data});
        let object =
            store.write(move |tx| tx.apply(&key("a"), wanted, applier)).await.unwrap().object;
        assert_eq!(json!([object.metadata.labels, object.get("data")]), expected);
    }
}

#[tokio::test]
async fn a_file_whose_fields_have_only_moved_undoes_no_edit() {
    let dir = tempfile::tempdir().unwrap();
    let store = open(&dir).await;
    store.write(|tx| tx.apply(&key("a"), config_map("a", "1"), Applier::Files)).await.unwrap();
    let edited = put(&store, config_map("a", "2")).await.unwrap();
    let moved = json!({"data": {"value": "1"}, "metadata": {"namespace": "shop", "name": "a"}});
    let written = store.write(|tx| tx.apply(&key("a"), moved, Applier::Files)).await.unwrap();
    assert_eq!(written.object, edited);
}
