//! The kinds of channel that hold events themselves. A KafkaSink is one that nothing subscribes to.

use std::sync::Arc;

use async_trait::async_trait;
use leat_resources::fields::Backend;
use leat_resources::kinds::KAFKA_SINK;
use leat_resources::{Kind, Object, Status};

use super::{
    ADDRESSABLE, addressable, failure_of, report_kafka, report_own_dead_letter_sink, report_tokens,
};
use crate::reconcile::{Cluster, ReconcileContext, Reconciler, Runtime};

pub(super) struct BackingChannel {
    pub kind: &'static Kind,
    pub backend: Backend,
    pub runtime: Arc<Runtime>,
}

#[async_trait]
impl Reconciler for BackingChannel {
    fn kind(&self) -> &'static Kind {
        self.kind
    }

    async fn reconcile(&self, object: &Arc<Object>, context: &ReconcileContext) -> Status {
        let channel = self.runtime.open_channel(object, Ok(self.backend), context).await;
        let open = context.condition_or_retry(&channel, failure_of(self.backend));
        let mut status = addressable(object, &self.runtime, &open);
        report_tokens(&mut status, object, context);
        if self.backend == Backend::Kafka {
            report_kafka(&mut status, object, &open, &self.runtime, context);
        } else {
            for condition in ["ServiceReady", "EndpointsReady", "ChannelServiceReady"] {
                status.mark(condition, open.clone());
            }
        }
        if self.kind != &KAFKA_SINK {
            report_own_dead_letter_sink(&mut status, object, &self.runtime, context);
        }
        status
    }

    fn is_stale(&self, object: &Object, _: &dyn Cluster) -> bool {
        self.runtime.kafka_health_changed(object, ADDRESSABLE)
    }

    async fn clean_up(&self, deleted: &Object, context: &ReconcileContext) -> Result<(), String> {
        self.runtime.delete_departed(&deleted.key(), &*context.cluster).await;
        self.runtime.destroy_channel(&deleted.key()).await.map_err(|error| error.to_string())
    }
}
