use async_trait::async_trait;
use leat_cluster::Writer;
use leat_plan::kubernetes::{sink_variables, source_deployment};
use leat_resources::ConditionState;
use leat_resources::kinds::sources::ContainerSourceSpec;
use leat_resources::kinds::sources::SourceSpec;
use leat_resources::{Admitted, Status};

use crate::context::Context;
use crate::controller::children::make_parts;
use crate::controller::children::{inspect_parts, set_children};
use crate::reconciler::Controller;

pub(crate) struct ContainerSource;

#[async_trait]
impl Controller for ContainerSource {
    type Report = ();

    async fn reconcile(
        &self,
        source: &Admitted,
        (): (),
        context: &Context,
        writer: &dyn Writer,
    ) -> Status {
        if context.host.is_some() {
            return deploy(source, context, writer).await;
        }
        let mut status = Status::default();
        for (condition, part) in ["SinkBindingReady", "ReceiveAdapterReady"]
            .into_iter()
            .zip(make_parts(source, context, writer).await)
        {
            status.mark(condition, part.ready);
        }
        if let Ok(address) =
            context.resolver().resolve(&source.spec::<ContainerSourceSpec>().source.sink, source)
        {
            status.set("sinkUri", address.shown());
        }
        status
    }
}

/// In a cluster the Deployment is made with its variables, so that no pod starts without them.
async fn deploy(source: &Admitted, context: &Context, writer: &dyn Writer) -> Status {
    let (spec, mut status): (SourceSpec, _) = (source.spec(), Status::default());
    let sink = context.resolver().resolve(&spec.sink, source);
    status.mark("SinkBindingReady", ConditionState::of(&sink, "NotFound"));
    if let Ok(address) = &sink {
        status.set("sinkUri", address.shown());
        let deployment = source_deployment(source, &sink_variables(&spec, address));
        let key = deployment.key();
        let made =
            set_children(source, (vec![deployment], Vec::new()), &context.cache, writer).await;
        for part in inspect_parts(vec![key], &made, context) {
            status.mark("ReceiveAdapterReady", part.ready);
        }
    }
    status
}
