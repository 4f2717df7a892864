use async_trait::async_trait;
use leat_cluster::Writer;
use leat_resources::kinds::eventing::EventTypeSpec;
use leat_resources::{Admitted, ConditionState, Lookup, Status};

use crate::context::Context;
use crate::reconciler::Controller;

pub(crate) struct EventType;

#[async_trait]
impl Controller for EventType {
    type Report = ();

    async fn reconcile(
        &self,
        object: &Admitted,
        (): (),
        context: &Context,
        _: &dyn Writer,
    ) -> Status {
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
