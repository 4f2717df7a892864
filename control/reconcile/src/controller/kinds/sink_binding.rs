//! A SinkBinding's controller only reports status. The binding takes effect when its subjects are
//! planned, since they look it up.

use async_trait::async_trait;
use leat_cluster::Writer;
use leat_resources::kinds::sources::SinkBindingSpec;
use leat_resources::{Admitted, ConditionState, Lookup, Status};

use crate::conditions::sink_status;
use crate::context::Context;
use crate::reconciler::Controller;

pub(crate) struct SinkBinding;

#[async_trait]
impl Controller for SinkBinding {
    type Report = ();

    async fn reconcile(
        &self,
        binding: &Admitted,
        (): (),
        context: &Context,
        _: &dyn Writer,
    ) -> Status {
        let SinkBindingSpec { subject, source } = binding.spec();
        let mut status = sink_status(&context.resolver().resolve(&source.sink, binding));
        let candidates = subject
            .type_name
            .find()
            .map(|kind| context.list(kind, Some(&binding.metadata.namespace)));
        // It is not an error if a selector matches nothing yet.
        let is_there = subject.selector.is_some()
            || candidates.iter().flatten().any(|candidate| subject.selects(candidate));
        let missing = ConditionState::failed(
            "SubjectMissing",
            format!("{} {} does not exist", subject.type_name.kind, subject.name),
        );
        status.mark("SinkBindingAvailable", if is_there { ConditionState::TRUE } else { missing });
        status
    }
}
