use std::sync::Arc;

use async_trait::async_trait;
use leat_broker::processors::{ReplyRule, Transform, TransformSink, Work};
use leat_channel::LogError;
use leat_plan::identity_of;
use leat_plan::{PlanError, SinkAccess, path_of};
use leat_resources::kinds::event_transform::{EventTransformSpec, ReplySpec};
use leat_resources::{Admitted, ConditionState, Object, Status};

use crate::agent::Runtime;
use crate::context::Context;
use crate::reconciler::Agent;

pub(crate) struct EventTransform(pub Arc<Runtime>);

#[async_trait]
impl Agent for EventTransform {
    type Report = Status;

    async fn apply(&self, object: &Admitted, context: &Context) -> Status {
        let (runtime, spec): (_, EventTransformSpec) = (&self.0, object.spec());
        // The sink would refuse events for good without its credentials, so they wait for those too.
        let access = SinkAccess::of(object, context);
        let sink = spec
            .sink
            .as_ref()
            .map(|sink| access.clone().and(context.resolver().resolve(sink, object)));
        let access = access.unwrap_or_default();
        let plan = || {
            let reply = match &spec.reply {
                Some(ReplySpec { jsonata: Some(jsonata), .. }) => {
                    ReplyRule::Transform(jsonata.compile()?)
                }
                Some(ReplySpec { discard: true, .. }) => ReplyRule::Discard,
                _ => ReplyRule::PassBack,
            };
            let sink = sink.as_ref().map(|sink| TransformSink {
                target: runtime.target_with(sink, &identity_of(&object.key()), &access),
                credentials: access.credentials.clone(),
            });
            let transform = Transform::new(
                spec.jsonata.compile()?,
                sink,
                reply,
                runtime.settings.storage.max_event_bytes,
            );
            Ok::<_, PlanError>(Work::EventsOrJson(Arc::new(transform)))
        };
        let work = plan();
        let compiled = ConditionState::of(&work, "NoExpression");
        let mut status = runtime.run_processor(object, work, context);
        status.mark("TransformationReady", compiled);
        if let Some(sink) = &sink {
            status.mark("SinkResolved", ConditionState::of(sink, "NotFound"));
            sink.iter().for_each(|address| status.set("sinkUri", address.shown()));
        }
        status
    }

    async fn clean_up(&self, deleted: &Object, _: &Context) -> Result<(), LogError> {
        self.0.plane.remove(&path_of(&deleted.key())).await
    }
}
