use std::sync::Arc;

use async_trait::async_trait;
use leat_broker::Printer;
use leat_resources::kinds::LOG_SINK;
use leat_resources::kinds::leat::{LogFormat, LogSinkSpec};
use leat_resources::{ConditionState, Kind, Object, Status};

use super::addressable;
use crate::plan::path_of;
use crate::reconcile::{ReconcileContext, Reconciler, Runtime};

pub(super) struct LogSink(pub Arc<Runtime>);

#[async_trait]
impl Reconciler for LogSink {
    fn kind(&self) -> &'static Kind {
        &LOG_SINK
    }

    async fn reconcile(&self, sink: &Arc<Object>, _: &ReconcileContext) -> Status {
        let printer = match sink.spec::<LogSinkSpec>().format {
            LogFormat::Text => Printer::Text(format!("Event at {}", sink.key())),
            LogFormat::Json => Printer::JsonLines,
        };
        self.0.plane.add_printer(&path_of(&sink.key()), printer);
        self.0.warn_of_open_access(&sink.key());
        addressable(sink, &self.0, &ConditionState::TRUE)
    }

    async fn clean_up(&self, deleted: &Object, _: &ReconcileContext) -> Result<(), String> {
        self.0.plane.remove(&path_of(&deleted.key())).await.map_err(|error| error.to_string())
    }
}
