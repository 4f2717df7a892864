use std::sync::Arc;

use async_trait::async_trait;
use leat_broker::Printer;
use leat_broker::processors::Work;
use leat_channel::LogError;
use leat_plan::path_of;
use leat_resources::kinds::leat::{LogFormat, LogSinkSpec};
use leat_resources::{Admitted, Object, Status};

use crate::agent::Runtime;

use crate::context::Context;
use crate::reconciler::Agent;

pub(crate) struct LogSink(pub Arc<Runtime>);

#[async_trait]
impl Agent for LogSink {
    type Report = Status;

    async fn apply(&self, sink: &Admitted, context: &Context) -> Status {
        let printer = match sink.spec::<LogSinkSpec>().format {
            LogFormat::Text => Printer::Text(format!("Event at {}", sink.key())),
            LogFormat::Json => Printer::JsonLines,
        };
        self.0.run_processor(sink, Ok(Work::Events(Arc::new(printer))), context)
    }

    async fn clean_up(&self, deleted: &Object, _: &Context) -> Result<(), LogError> {
        self.0.plane.remove(&path_of(&deleted.key())).await
    }
}
