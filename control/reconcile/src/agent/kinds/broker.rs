use std::sync::Arc;

use async_trait::async_trait;
use leat_broker::EventType;
use leat_channel::LogError;
use leat_plan::Resolver;
use leat_plan::broker_backend;
use leat_resources::kinds::TRIGGER;
use leat_resources::settings::CHANNEL;
use leat_resources::{Admitted, ConditionState, Object, Status};

use crate::agent::Runtime;
use crate::conditions::report_own_dead_letter_sink;
use crate::context::Context;
use crate::reconciler::Agent;

/// The most Triggers that the status lists. It is rewritten whenever a Trigger changes, so it must
/// stay small.
const LISTED_TRIGGERS: usize = 100;

pub(crate) struct Broker(pub Arc<Runtime>);

#[async_trait]
impl Agent for Broker {
    type Report = (Status, Option<Vec<EventType>>);

    async fn apply(&self, broker: &Admitted, context: &Context) -> Self::Report {
        let runtime = &self.0;
        let asked = broker_backend(
            broker,
            Resolver { lookup: context, addresses: &runtime.settings.addresses },
        );
        let wanted = asked.map(|asked| asked.unwrap_or(runtime.settings.default_backend));
        // Once a Broker holds events it keeps its backend, even if the defaults change.
        let backend = broker.backend().map_or(wanted.clone(), Ok);
        let (mut status, is_open) = runtime.open_endpoint(broker, backend.clone(), context).await;
        if let Some(backend) = backend.ok().filter(|_| is_open).or(broker.backend()) {
            status.annotate(CHANNEL.name, backend.name);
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
        report_own_dead_letter_sink(&mut status, broker, context);
        list_triggers(&mut status, broker, context);
        (status, runtime.observe_types(broker, context).await)
    }

    async fn clean_up(&self, deleted: &Object, _: &Context) -> Result<(), LogError> {
        self.0.delete_departed(&deleted.key()).await;
        self.0.destroy_channel(&deleted.key()).await
    }
}

fn list_triggers(status: &mut Status, broker: &Object, context: &Context) {
    let triggers = context.cache.subscribers(&TRIGGER, &broker.key());
    let names = triggers.iter().take(LISTED_TRIGGERS).map(|trigger| trigger.metadata.name.as_str());
    status.set("triggers", names.collect::<Vec<_>>());
    status.set("triggerCount", triggers.len());
}
