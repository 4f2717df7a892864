use std::sync::Arc;

use async_trait::async_trait;
use leat_broker::processors::{self, CurrentWatch, Work};
use leat_channel::LogError;
use leat_plan::identity_of;
use leat_plan::path_of;
use leat_resources::fields::IsoDuration;
use leat_resources::kinds::BROKER;
use leat_resources::kinds::request_reply::RequestReplySpec;
use leat_resources::{Admitted, Key, Object, Status};

use crate::agent::Runtime;
use crate::context::Context;
use crate::reconciler::Agent;

pub(crate) struct RequestReply(pub Arc<Runtime>);

#[async_trait]
impl Agent for RequestReply {
    type Report = Status;

    async fn apply(&self, object: &Admitted, context: &Context) -> Status {
        let spec: RequestReplySpec = object.spec();
        let broker =
            Key::new(&BROKER, &object.metadata.namespace, object.text("spec.brokerRef.name"));
        let (ready, runtime) =
            (context.readiness(&broker, "BrokerDoesNotExist"), Arc::downgrade(&self.0));
        let work = processors::RequestReply {
            broker: self.0.target(
                &context.resolver().resolve(&spec.broker(), object),
                &identity_of(&object.key()),
            ),
            log: Box::new(move || Some(runtime.upgrade()?.channel(&broker)?.log().clone())),
            correlation_attribute: spec.correlation_attribute,
            reply_attribute: spec.reply_attribute,
            timeout: spec.timeout.as_ref().and_then(IsoDuration::get).unwrap_or_default(),
            watch: CurrentWatch::default(),
        };
        let mut status = self.0.run_processor(object, Ok(Work::Events(Arc::new(work))), context);
        status.mark("BrokerReady", ready);
        status
    }

    async fn clean_up(&self, deleted: &Object, _: &Context) -> Result<(), LogError> {
        self.0.plane.remove(&path_of(&deleted.key())).await
    }
}
