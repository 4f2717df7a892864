//! The store makes an ApiServerSource's events, so this reconciler only has them sent to the sink.

use std::sync::Arc;

use async_trait::async_trait;
use leat_resources::kinds::sources::{ApiServerSpec, Mode};
use leat_resources::kinds::{API_SERVER_SOURCE, NAMESPACE};
use leat_resources::{ConditionState, Kind, Object, Status};
use leat_sources::api_server::{Action, event_type};
use serde_json::{Value, json};

use super::source::Sources;
use crate::plan::Lookup;
use crate::reconcile::{Cluster, ReconcileContext, Reconciler, Runtime};

pub(super) struct ApiServerSource(Sources);

impl ApiServerSource {
    pub fn new(runtime: Arc<Runtime>) -> Self {
        Self(Sources::new(runtime))
    }
}

#[async_trait]
impl Reconciler for ApiServerSource {
    fn kind(&self) -> &'static Kind {
        &API_SERVER_SOURCE
    }

    async fn reconcile(&self, object: &Arc<Object>, context: &ReconcileContext) -> Status {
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

    fn is_stale(&self, object: &Object, _: &dyn Cluster) -> bool {
        self.0.is_stale(object)
    }

    async fn clean_up(&self, deleted: &Object, _: &ReconcileContext) -> Result<(), String> {
        self.0.remove(deleted).await
    }
}
