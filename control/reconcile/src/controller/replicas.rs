//! What a status says in a cluster, where it speaks for every replica.

use std::sync::Arc;
use std::time::Duration;

use leat_cluster::Host;
use leat_plan::identity_of;
use leat_resources::Key;
use leat_resources::{Admitted, ConditionState, Status};
use serde_json::json;

use crate::conditions::{IDENTITY_CREATED, is_ready_as_declared};
use crate::context::Context;

/// The other replicas usually follow within milliseconds, so the status waits this long before it names one.
const PATIENCE: Duration = Duration::from_secs(1);

pub(crate) async fn complete(
    status: &mut Status,
    object: &Admitted,
    host: &Arc<dyn Host>,
    context: &Context,
) {
    let key = object.key();
    // These name where the events are, also for Knative. They must outlast a pass in which the server was away.
    for (name, value) in object
        .status
        .fields
        .get("annotations")
        .and_then(|all| all.as_object())
        .into_iter()
        .flatten()
    {
        if let Some(value) = value.as_str().filter(|_| status.annotation(name).is_none()) {
            status.annotate(name, value);
        }
    }
    if object.kind.sends() {
        status.set("auth", json!({"serviceAccountName": identity_of(&key).rsplit(':').next()}));
        if status.condition(IDENTITY_CREATED).is_some() {
            status.mark(IDENTITY_CREATED, ConditionState::TRUE);
        }
    }
    // A replica that joins later takes no event before it has caught up, so Ready is not taken back for it.
    let would_be_ready = status
        .conditions
        .iter()
        .all(|condition| !condition.severity.is_empty() || condition.state.is_true());
    if !object.is_draining() && (!would_be_ready || is_ready_as_declared(object)) {
        return;
    }
    if let Some(replica) = laggard(&key, host, context).await {
        let message =
            format!("the replica {replica} has yet to put it in force; see that one's log");
        status.mark("ReplicasCurrent", ConditionState::unknown("AwaitingReplica", message));
    }
}

/// Names a replica that is slow to follow, and has the resource reconciled again once it has.
pub(crate) async fn laggard(key: &Key, host: &Arc<dyn Host>, context: &Context) -> Option<String> {
    let mut changes = host.replicas();
    let caught_up =
        async { while host.laggard(key).is_some() && changes.changed().await.is_ok() {} };
    let _ = tokio::time::timeout(PATIENCE, caught_up).await;
    let (host, key, found) = (host.clone(), key.clone(), host.laggard(key)?);
    let named = found.clone();
    context.recheck_when(move || host.laggard(&key).as_ref() != Some(&named));
    Some(found)
}
