//! Where Leat runs the subjects, a SinkBinding takes effect when those are planned, since they look it up. In a
//! cluster its controller patches them.

use async_trait::async_trait;
use leat_cluster::Write;
use leat_cluster::Writer;
use leat_plan::kubernetes::sink_variables;
use leat_resources::kinds::foreign::{self, Summary};
use leat_resources::kinds::sources::SinkBindingSpec;
use leat_resources::kinds::sources::TypeName;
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
        writer: &dyn Writer,
    ) -> Status {
        let SinkBindingSpec { subject, source } = binding.spec();
        let sink = context.resolver().resolve(&source.sink, binding);
        let (mut status, namespace) = (sink_status(&sink), &binding.metadata.namespace);
        let TypeName { api_version, kind } = &subject.type_name;
        let (is_named, bound) = if context.host.is_some() {
            let all = Summary::find(&foreign::key(api_version, kind, namespace, ""), context)
                .unwrap_or_default();
            let bound = match (all.error, &sink) {
                (Some(why), _) => Err(why),
                (None, Ok(sink)) => {
                    let bind = Write::Bind {
                        binding: binding.object().clone(),
                        variables: sink_variables(&source, sink),
                    };
                    writer.write(vec![bind]).await.map_err(|error| error.to_string())
                }
                (None, Err(_)) => Ok(()),
            };
            (all.items.iter().any(|item| item.name == subject.name), bound)
        } else {
            let candidates =
                subject.type_name.find().map(|kind| context.list(kind, Some(namespace)));
            (candidates.iter().flatten().any(|candidate| subject.selects(candidate)), Ok(()))
        };
        // It is not an error if a selector matches nothing yet.
        let available = match bound.is_ok() && subject.selector.is_none() && !is_named {
            true => ConditionState::failed(
                "SubjectMissing",
                format!("{kind} {} does not exist", subject.name),
            ),
            false => context.condition_or_retry(&bound, "BindingFailed"),
        };
        status.mark("SinkBindingAvailable", available);
        status
    }
}
