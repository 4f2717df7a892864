//! Writes a resource's status, and the Events for the conditions that change.

use std::sync::Arc;

use leat_cluster::{Write, WriteError, Writer};
use leat_resources::{Admitted, ConditionState, Object, Refusal, Status, Truth, now};

const RECONCILER_DOWN: &str = "ReconcilerDown";

pub(crate) async fn publish(
    object: &Admitted,
    mut status: Status,
    writer: &dyn Writer,
) -> Result<(), WriteError> {
    if object.is_draining() {
        let message = "it is being removed, and goes once its backlog and those of what was removed \
             with it are delivered; deleting it discards its own";
        mark_first(&mut status, "Declared", ConditionState::failed("Draining", message));
    }
    write(object.object(), status, writer).await
}

/// `last_good` is the status of the resource's last valid version, which is still in force.
pub(crate) async fn publish_refusal(
    Refusal { object, message }: &Refusal,
    last_good: Option<Status>,
    writer: &dyn Writer,
) -> Result<(), WriteError> {
    let consequence = match last_good {
        Some(_) => "its last valid version stays in force",
        None => "it has no effect",
    };
    // The fields are kept, since they may say where the resource's events are.
    let kept = || Status { fields: object.status.fields.clone(), ..Status::default() };
    let mut status = last_good.unwrap_or_else(kept);
    let message = format!("{message}; {consequence} until that is corrected");
    mark_first(&mut status, "Valid", ConditionState::failed("Invalid", message));
    write(object, status, writer).await
}

/// Says that nothing is known about the resource, since its reconciler has panicked.
pub(crate) async fn publish_down(object: &Admitted, writer: &dyn Writer) -> Result<(), WriteError> {
    let message = format!("the {} reconciler is restarting; see the log", object.kind.name);
    let (down, mut status) =
        (ConditionState::unknown(RECONCILER_DOWN, message), object.status.clone());
    status.conditions.iter_mut().for_each(|condition| condition.state = down.clone());
    status.mark("Reconciling", down);
    write(object.object(), status, writer).await
}

/// Puts a condition in front, so that Ready gives its reason.
fn mark_first(status: &mut Status, name: &str, state: ConditionState) {
    status.mark(name, state);
    status.conditions.rotate_right(1);
}

async fn write(
    object: &Arc<Object>,
    mut status: Status,
    writer: &dyn Writer,
) -> Result<(), WriteError> {
    status.finalize(object.metadata.generation, &object.status, now());
    if status == object.status {
        return Ok(());
    }
    if let Some(ready) = status.ready()
        && ready.status == Truth::False
        && Some(ready) != object.status.ready()
    {
        tracing::warn!(resource = %object.key(), reason = ready.reason, why = ready.message, "not ready");
    }
    let mut writes = vec![Write::AddFinalizer(object.clone())];
    writes.extend(events(object, &status));
    writes.push(Write::Status { object: object.clone(), status });
    writer.write(writes).await
}

/// There is an Event when Ready becomes true or false, and when an informational condition becomes
/// false. A change to Unknown is usually brief, so it gets one only if the reconciler is down.
fn events(object: &Arc<Object>, status: &Status) -> impl Iterator<Item = Write> {
    status.conditions.iter().filter_map(|condition| {
        let (now, name) = (&condition.state, condition.name.as_str());
        let before = object.status.condition_state(name);
        if before.is_some_and(|before| (before.status, &before.reason) == (now.status, &now.reason))
        {
            return None;
        }
        // Scaling to zero is normal, so Active gets no warning.
        let is_warning = name != "Active"
            && (name == "Ready" || !condition.severity.is_empty())
            && (now.status == Truth::False || now.reason == RECONCILER_DOWN);
        let (reason, message) = match is_warning {
            true => (now.reason.clone(), now.message.clone()),
            false if name == "Ready" && now.is_true() => {
                (name.to_owned(), format!("{} is ready", object.key()))
            }
            false => return None,
        };
        Some(Write::Event { about: object.clone(), is_warning, reason, message })
    })
}
