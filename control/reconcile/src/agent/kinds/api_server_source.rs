//! The store makes an ApiServerSource's events, so this agent only has them sent to the sink.

use async_trait::async_trait;
use leat_channel::LogError;
use leat_resources::kinds::NAMESPACE;
use leat_resources::kinds::sources::{ApiServerSpec, Mode};
use leat_resources::{Admitted, ConditionState, Lookup, Object, Status};
use leat_sources::api_server::{Action, event_type};
use serde_json::{Value, json};

use crate::agent::Sources;
use crate::context::Context;
use crate::reconciler::Agent;

pub(crate) struct ApiServerSource(pub Sources);

#[async_trait]
impl Agent for ApiServerSource {
    type Report = Status;

    async fn apply(&self, object: &Admitted, context: &Context) -> Status {
        let spec: ApiServerSpec = object.spec();
        let mut status = self.0.connect_spool(object, &spec.source, context).await;
        let source = &self.0.runtime.settings.api_url;
        let types = [Action::Add, Action::Update, Action::Delete]
            .map(|action| event_type(action, spec.mode == Mode::Resource));
        status.set(
            "ceAttributes",
            types.iter().map(|kind| json!({"type": kind, "source": source})).collect::<Value>(),
        );
        let mut namespaces = context.list(&NAMESPACE, None);
        namespaces.retain(|namespace| spec.covers(object, namespace));
        status.set(
            "namespaces",
            namespaces.iter().map(|n| n.metadata.name.as_str()).collect::<Value>(),
        );
        status.mark("SufficientPermissions", ConditionState::TRUE);
        status
    }

    async fn clean_up(&self, deleted: &Object, _: &Context) -> Result<(), LogError> {
        self.0.remove(deleted).await
    }
}
