use async_trait::async_trait;
use leat_cluster::Writer;
use leat_resources::kinds::sources::ContainerSourceSpec;
use leat_resources::{Admitted, Status};

use crate::context::Context;
use crate::controller::children::make_parts;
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
