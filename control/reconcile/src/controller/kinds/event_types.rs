use async_trait::async_trait;
use leat_broker::{EventType, MOST_TYPES};
use leat_cluster::{Write, Writer};
use leat_plan::event_type_for;
use leat_resources::kinds::EVENT_TYPE;
use leat_resources::{Admitted, ConditionState, Lookup, Status};

use crate::context::Context;
use crate::reconciler::Controller;

/// Makes an EventType for each type and source that a Broker or a channel has stored.
pub(crate) struct EventTypes;

#[async_trait]
impl Controller for EventTypes {
    type Report = (Status, Option<Vec<EventType>>);

    async fn reconcile(
        &self,
        owner: &Admitted,
        (mut status, seen): Self::Report,
        context: &Context,
        writer: &dyn Writer,
    ) -> Status {
        let Some(seen) = seen else { return status };
        let made =
            context.cache.children(owner).iter().filter(|child| child.kind == &EVENT_TYPE).count();
        let wanted = seen.iter().map(|seen| event_type_for(owner, seen));
        let mut missing = wanted.filter(|child| context.cache.get(&child.key()).is_none());
        let create = |child| Write::CreateChild { owner: owner.object().clone(), child };
        let writes = missing.by_ref().take(MOST_TYPES.saturating_sub(made)).map(create).collect();
        let is_cut = missing.next().is_some();
        let mut state = context.condition_or_retry(&writer.write(writes).await, "CannotCreate");
        if is_cut && state.is_true() {
            let message =
                format!("it has reached the limit of {MOST_TYPES} EventTypes, so no more are made");
            state = ConditionState::failed("TooManyTypes", message);
        }
        status.inform("EventTypesComplete", state);
        status
    }
}
