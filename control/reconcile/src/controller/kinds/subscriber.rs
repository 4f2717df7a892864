use async_trait::async_trait;
use leat_cluster::Writer;
use leat_resources::{Admitted, Status};

use crate::conditions::{ENDPOINT_PRESENT, pause};
use crate::context::Context;
use crate::reconciler::Controller;

/// Stores the pause of a subscriber whose outside endpoint has answered 410, as `leat pause` would.
pub(crate) struct Subscriber;

#[async_trait]
impl Controller for Subscriber {
    type Report = Status;

    async fn reconcile(
        &self,
        object: &Admitted,
        status: Status,
        context: &Context,
        writer: &dyn Writer,
    ) -> Status {
        if status.condition(ENDPOINT_PRESENT).is_some()
            && writer.write(vec![pause(object)]).await.is_err()
        {
            context.retry();
        }
        status
    }
}
