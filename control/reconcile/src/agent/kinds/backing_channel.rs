//! The channels and sinks of one particular backend. Such a sink is a channel that nothing
//! subscribes to.

use std::sync::Arc;

use async_trait::async_trait;
use leat_broker::EventType;
use leat_channel::LogError;
use leat_resources::settings::CHANNEL;
use leat_resources::{Admitted, Backend, Object, Role, Status};

use crate::agent::Runtime;
use crate::conditions::report_own_dead_letter_sink;
use crate::context::Context;
use crate::reconciler::Agent;

pub(crate) struct BackingChannel {
    pub backend: &'static Backend,
    pub runtime: Arc<Runtime>,
}

#[async_trait]
impl Agent for BackingChannel {
    type Report = (Status, Option<Vec<EventType>>);

    async fn apply(&self, object: &Admitted, context: &Context) -> Self::Report {
        // Knative writes InMemoryChannel into whatever names no channel, so in a cluster nobody need have chosen to lose events.
        let backend = match self.backend.is_volatile && context.host.is_some() {
            true => object
                .backend()
                .filter(|used| !used.is_volatile)
                .unwrap_or(self.runtime.settings.default_backend),
            false => self.backend,
        };
        let (mut status, _) = self.runtime.open_endpoint(object, Ok(backend), context).await;
        if backend != self.backend {
            status.annotate(CHANNEL.name, backend.name);
        }
        if object.kind.has(Role::Channel) {
            report_own_dead_letter_sink(&mut status, object, context);
        }
        (status, self.runtime.observe_types(object, context).await)
    }

    async fn clean_up(&self, deleted: &Object, _: &Context) -> Result<(), LogError> {
        self.runtime.delete_departed(&deleted.key()).await;
        self.runtime.destroy_channel(&deleted.key()).await
    }
}
