//! A SinkBinding's reconciler only reports status. The binding takes effect when its subjects are
//! planned, since they look it up.

use std::sync::Arc;

use async_trait::async_trait;
use leat_resources::kinds::SINK_BINDING;
use leat_resources::kinds::sources::SinkBindingSpec;
use leat_resources::{ConditionState, Kind, Object, Status};

use crate::plan::Lookup;
use crate::reconcile::kinds::source::sink_status;
use crate::reconcile::{ReconcileContext, Reconciler, Runtime};

pub(in super::super) struct SinkBinding(pub Arc<Runtime>);

#[async_trait]
impl Reconciler for SinkBinding {
    fn kind(&self) -> &'static Kind {
        &SINK_BINDING
    }

    async fn reconcile(&self, binding: &Arc<Object>, context: &ReconcileContext) -> Status {
        let SinkBindingSpec { subject, source } = binding.spec();
        let mut status = sink_status(&self.0.resolver(context).resolve(&source.sink, binding));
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
