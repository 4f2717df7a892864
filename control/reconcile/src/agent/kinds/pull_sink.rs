use std::sync::Arc;

use async_trait::async_trait;
use leat_broker::processors::Work;
use leat_channel::LogError;
use leat_plan::{consumer_guard, path_of};
use leat_resources::{Admitted, Object, Status};

use crate::agent::Runtime;
use crate::context::Context;
use crate::reconciler::Agent;

pub(crate) struct PullSink(pub Arc<Runtime>);

#[async_trait]
impl Agent for PullSink {
    type Report = Status;

    async fn apply(&self, object: &Admitted, context: &Context) -> Status {
        // The leases that are out stay valid through an edit.
        let sink = match self
            .0
            .plane
            .processor(&path_of(&object.key()))
            .map(|running| running.work.clone())
        {
            Some(Work::Pull(sink, _)) => sink,
            _ => Arc::default(),
        };
        let work = consumer_guard(object, context.resolver()).map(|guard| Work::Pull(sink, guard));
        self.0.run_processor(object, work, context)
    }

    async fn clean_up(&self, deleted: &Object, _: &Context) -> Result<(), LogError> {
        self.0.plane.remove(&path_of(&deleted.key())).await
    }
}
