//! Leat's own store makes an ApiServerSource's events itself, so they only have to be sent to the sink. In a cluster
//! the agent also starts the watches.

use async_trait::async_trait;
use leat_channel::LogError;
use leat_cluster::Host;
use leat_resources::Key;
use leat_resources::kinds::NAMESPACE;
use leat_resources::kinds::foreign::{self, Summary};
use leat_resources::kinds::sources::{ApiServerSpec, Mode};
use leat_resources::{Admitted, ConditionState, Lookup, Object, Status};
use leat_sources::api_server::{Action, event_type};
use parking_lot::Mutex;
use serde_json::{Value, json};
use std::collections::HashMap;
use std::sync::Arc;

use crate::agent::Sources;
use crate::agent::resource_watch::{ResourceWatch, Running};
use crate::context::Context;
use crate::reconciler::Agent;

pub(crate) struct ApiServerSource {
    sources: Sources,
    watches: Mutex<HashMap<Key, Running>>,
}

impl ApiServerSource {
    pub fn new(sources: Sources) -> Self {
        Self { sources, watches: Mutex::default() }
    }

    /// Returns the namespaces that are watched, and whether that works.
    fn watch_cluster(
        &self,
        host: &Arc<dyn Host>,
        source: &Admitted,
        spec: &ApiServerSpec,
        context: &Context,
    ) -> (Vec<String>, ConditionState) {
        let (runtime, key) = (&self.sources.runtime, source.key());
        let namespaces = match &spec.namespace_selector {
            None => vec![key.namespace.clone()],
            Some(selector) => {
                match Summary::find(&foreign::key("v1", NAMESPACE.name, "", ""), context) {
                    Some(Summary { error: None, items, .. }) => items
                        .into_iter()
                        .filter(|item| selector.matches(&item.labels))
                        .map(|item| item.name)
                        .collect(),
                    other => {
                        let why = other
                            .unwrap_or_default()
                            .error
                            .unwrap_or("the namespaces are not known yet".into());
                        return (Vec::new(), ConditionState::failed("CannotWatch", why));
                    }
                }
            }
        };
        let mut watches = self.watches.lock();
        let Some(outbox) = runtime.channel(&key).filter(|_| !source.is_draining()) else {
            watches.remove(&key);
            return (namespaces, ConditionState::unknown("Stopped", "it watches nothing"));
        };
        let spool = runtime.local.spool(source.object());
        let wanted = ResourceWatch {
            host: host.clone(),
            source: source.clone(),
            namespaces: namespaces.clone(),
            outbox,
            spool,
        };
        if watches.get(&key).is_some_and(|running| !running.is(&wanted)) {
            watches.remove(&key);
        }
        let state = watches.entry(key).or_insert_with(|| wanted.start()).state.clone();
        (namespaces, context.observe(move || state.borrow().clone()))
    }
}

#[async_trait]
impl Agent for ApiServerSource {
    type Report = Status;

    async fn apply(&self, object: &Admitted, context: &Context) -> Status {
        let spec: ApiServerSpec = object.spec();
        let mut status = self.sources.connect_spool(object, &spec.source, context).await;
        let source = &self.sources.runtime.settings.api_url;
        let types = [Action::Add, Action::Update, Action::Delete]
            .map(|action| event_type(action, spec.mode == Mode::Resource));
        status.set(
            "ceAttributes",
            types.iter().map(|kind| json!({"type": kind, "source": source})).collect::<Value>(),
        );
        let (namespaces, watching) = match &context.host {
            Some(host) => self.watch_cluster(host, object, &spec, context),
            None => {
                let covered = context
                    .list(&NAMESPACE, None)
                    .into_iter()
                    .filter(|namespace| spec.covers(object, namespace));
                (
                    covered.map(|namespace| namespace.metadata.name.clone()).collect(),
                    ConditionState::TRUE,
                )
            }
        };
        status.set("namespaces", namespaces);
        status.mark("SufficientPermissions", watching);
        status
    }

    async fn clean_up(&self, deleted: &Object, _: &Context) -> Result<(), LogError> {
        self.watches.lock().remove(&deleted.key());
        self.sources.remove(deleted).await
    }
}
