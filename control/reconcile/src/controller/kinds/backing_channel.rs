use async_trait::async_trait;
use leat_cluster::{Write, Writer};
use leat_plan::kubernetes::channel_service;
use leat_resources::{Admitted, ConditionState, Role, Status};

use super::EventTypes;
use crate::context::Context;
use crate::reconciler::Controller;

/// In a cluster, also gives a channel the host name that it has on Knative.
pub(crate) struct BackingChannel;

#[async_trait]
impl Controller for BackingChannel {
    type Report = <EventTypes as Controller>::Report;

    async fn reconcile(
        &self,
        channel: &Admitted,
        report: Self::Report,
        context: &Context,
        writer: &dyn Writer,
    ) -> Status {
        let mut status = EventTypes.reconcile(channel, report, context, writer).await;
        if context.host.is_some()
            && channel.kind.has(Role::Channel)
            && let Some(child) = channel_service(channel, &context.addresses)
        {
            let made = writer
                .write(vec![Write::ApplyChild { owner: channel.object().clone(), child }])
                .await;
            if made.is_err() {
                context.retry();
            }
            status.inform("HostNameAssigned", ConditionState::of(&made, "CannotCreate"));
        }
        status
    }
}
