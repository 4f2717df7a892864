use std::sync::Arc;

use async_trait::async_trait;
use leat_resources::kinds::CONTAINER_SOURCE;
use leat_resources::kinds::sources::ContainerSourceSpec;
use leat_resources::{Kind, Object, Status};

use crate::reconcile::kinds::flow::make_parts;
use crate::reconcile::{ReconcileContext, Reconciler, Runtime};

pub(in super::super) struct ContainerSource(pub Arc<Runtime>);

#[async_trait]
impl Reconciler for ContainerSource {
    fn kind(&self) -> &'static Kind {
        &CONTAINER_SOURCE
    }

    async fn reconcile(&self, source: &Arc<Object>, context: &ReconcileContext) -> Status {
        let mut status = Status::default();
        for (condition, part) in ["SinkBindingReady", "ReceiveAdapterReady"]
            .into_iter()
            .zip(make_parts(source, context).await)
        {
            status.mark(condition, part.ready);
        }
        if let Ok(address) = self
            .0
            .resolver(context)
            .resolve(&source.spec::<ContainerSourceSpec>().source.sink, source)
        {
            status.set("sinkUri", address.shown());
        }
        status
    }
}
