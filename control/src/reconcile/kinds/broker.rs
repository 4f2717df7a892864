use std::sync::Arc;

use async_trait::async_trait;
use leat_resources::fields::Backend;
use leat_resources::fields::settings::CHANNEL;
use leat_resources::kinds::{BROKER, TRIGGER};
use leat_resources::{ConditionState, Kind, Object, Status};

use super::{
    ADDRESSABLE, addressable, failure_of, report_kafka, report_own_dead_letter_sink, report_tokens,
};
use crate::plan::{Lookup, broker_backend};
use crate::reconcile::{Cluster, ReconcileContext, Reconciler, Runtime};

/// The most Triggers that the status lists. It is rewritten whenever a Trigger changes, so it must
/// stay small.
const LISTED_TRIGGERS: usize = 100;

pub(super) struct Broker(pub Arc<Runtime>);

#[async_trait]
impl Reconciler for Broker {
    fn kind(&self) -> &'static Kind {
        &BROKER
    }

    async fn reconcile(&self, broker: &Arc<Object>, context: &ReconcileContext) -> Status {
        let runtime = &self.0;
        let asked = broker_backend(broker, context);
        let wanted = asked.clone().map(|asked| asked.unwrap_or(runtime.settings.default_backend));
        // Once a Broker holds events it keeps its backend, even if the defaults change.
        let backend = broker.backend_in_use().map_or(wanted.clone(), Ok);
        let channel = runtime.open_channel(broker, backend.clone(), context).await;
        let open = context.condition_or_retry(
            &channel,
            backend.clone().map_or("ChannelTemplateFailed", failure_of),
        );

        let mut status = addressable(broker, runtime, &open);
        report_tokens(&mut status, broker, context);
        if backend == Ok(Backend::Kafka) {
            report_kafka(&mut status, broker, &open, runtime, context);
        } else {
            for condition in ["TriggerChannelReady", "IngressReady", "FilterReady"] {
                status.mark(condition, open.clone());
            }
        }
        if let Some(backend) = backend.ok().filter(|_| open.is_true()).or(broker.backend_in_use()) {
            status.annotate(CHANNEL, backend.to_string());
            if let Some(wanted) = wanted.ok().filter(|wanted| *wanted != backend) {
                let message = format!(
                    "it stays on {backend}; to move it to {wanted}, delete it and make it again"
                );
                status.inform(
                    "ChannelAsConfigured",
                    ConditionState::failed("BackendIsFixed", message),
                );
            }
        }
        report_own_dead_letter_sink(&mut status, broker, runtime, context);
        list_triggers(&mut status, broker, context);
        status
    }

    fn is_stale(&self, object: &Object, _: &dyn Cluster) -> bool {
        self.0.kafka_health_changed(object, ADDRESSABLE)
    }

    async fn clean_up(&self, deleted: &Object, context: &ReconcileContext) -> Result<(), String> {
        self.0.delete_departed(&deleted.key(), &*context.cluster).await;
        self.0.destroy_channel(&deleted.key()).await.map_err(|error| error.to_string())
    }
}

fn list_triggers(status: &mut Status, broker: &Object, context: &ReconcileContext) {
    let mut triggers = context.list(&TRIGGER, Some(&broker.metadata.namespace));
    triggers.retain(|trigger| trigger.text("spec.broker") == broker.metadata.name);
    let names = triggers.iter().take(LISTED_TRIGGERS).map(|trigger| trigger.metadata.name.as_str());
    status.set("triggers", names.collect::<Vec<_>>());
    status.set("triggerCount", triggers.len());
}
