//! Writes Kubernetes Events in the background, so that no status waits for one.

use std::hash::{DefaultHasher, Hash, Hasher};

use leat_resources::kinds::EVENT;
use leat_resources::{Object, now};
use serde_json::{Value, json};
use tokio::sync::mpsc;

use crate::api::{Api, ApiError};
use crate::collection::{Collection, meta};

/// As with any controller, Events that come faster than they can be written are left out.
pub(crate) const QUEUED_EVENTS: usize = 1024;

pub(crate) fn event(about: &Object, is_warning: bool, reason: &str, message: &str) -> Value {
    let (metadata, mut hasher) = (&about.metadata, DefaultHasher::new());
    (&metadata.uid, reason, message).hash(&mut hasher);
    let start = format!("{:.200}", metadata.name);
    json!({
        "metadata": {"namespace": metadata.namespace, "name": format!("{}.{:016x}", start.trim_end_matches(['.', '-']), hasher.finish())},
        "involvedObject": {
            "apiVersion": about.kind.api_version(),
            "kind": about.kind.name,
            "namespace": metadata.namespace,
            "name": metadata.name,
            "uid": metadata.uid,
        },
        "type": if is_warning { "Warning" } else { "Normal" },
        "reason": format!("{reason:.128}"),
        "message": format!("{message:.1024}"),
        "count": 1,
        "firstTimestamp": now(),
        "lastTimestamp": now(),
        "source": {"component": "leat"},
    })
}

pub(crate) async fn keep_recording(api: Api, mut events: mpsc::Receiver<Value>) {
    while let Some(event) = events.recv().await {
        let collection = Collection::of(&EVENT, Some(meta(&event, "namespace")));
        let repeat = |earlier: &mut Value| {
            (earlier["count"], earlier["lastTimestamp"]) =
                ((earlier["count"].as_u64().unwrap_or(1) + 1).into(), json!(now()));
            Ok::<_, ApiError>(())
        };
        let written = match api.create(&collection.path(), &event).await {
            Err(error) if error.code() == 409 => {
                api.update(&collection.path_of(meta(&event, "name")), repeat).await.map(drop)
            }
            other => other.map(drop),
        };
        if let Err(error) = written {
            tracing::debug!(%error, "cannot record an Event");
        }
    }
}
