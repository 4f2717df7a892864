use std::sync::Arc;

use async_trait::async_trait;
use leat_resources::kinds::EVENT_TYPE;
use leat_resources::kinds::eventing::EventTypeSpec;
use leat_resources::{ConditionState, Kind, Object, Status};

use crate::plan::Lookup;
use crate::reconcile::{ReconcileContext, Reconciler};

pub(super) struct EventType;

#[async_trait]
impl Reconciler for EventType {
    fn kind(&self) -> &'static Kind {
        &EVENT_TYPE
    }

    async fn reconcile(&self, object: &Arc<Object>, context: &ReconcileContext) -> Status {
        let missing = object.spec::<EventTypeSpec>().reference.filter(|reference| {
            reference.key(&object.metadata.namespace).is_none_or(|key| context.get(&key).is_none())
        });
        let state = missing.map_or(ConditionState::TRUE, |reference| {
            ConditionState::failed(
                "ResourceDoesNotExist",
                format!("{:?} {} does not exist", reference.kind, reference.name),
            )
        });
        let mut status = Status::default();
        status.mark("ReferenceExists", state);
        status
    }
}
