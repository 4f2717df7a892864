//! What a status says in a cluster, where it speaks for every replica.

use std::sync::Arc;
use std::time::Duration;

use leat_cluster::Host;
use leat_plan::identity_of;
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
    let mut changes = host.replicas();
    let caught_up =
        async { while host.laggard(&key).is_some() && changes.changed().await.is_ok() {} };
    let _ = tokio::time::timeout(PATIENCE, caught_up).await;
    let host = host.clone();
    if let Some(replica) = context.observe(move || host.laggard(&key)) {
        let message =
            format!("the replica {replica} has yet to put it in force; see that one's log");
        status.mark("ReplicasCurrent", ConditionState::unknown("AwaitingReplica", message));
    }
}
