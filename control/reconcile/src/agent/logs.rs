//! Opens logs through the providers. A log on a shared backend stays open while its server is
//! unavailable, and is reopened when its settings change.

use std::sync::Arc;

use leat_channel::{Health, Log};
use leat_plan::{PlanError, SharedOutbox, channel_name, path_of, plan_for, shared_outbox};
use leat_resources::kinds::JOB_SINK;
use leat_resources::{Admitted, Backend, Key, Role};

use super::error::ApplyError;
use super::runtime::{Runtime, SharedLog};
use crate::context::Context;

impl Runtime {
    /// Returns the log of `owner`, or an error while its server is unavailable. A change of
    /// settings, such as a new password, opens a new log.
    pub(super) async fn open_log(
        &self,
        owner: &Admitted,
        backend: &'static Backend,
        context: &Context,
    ) -> Result<Arc<dyn Log>, ApplyError> {
        let (endpoint, plan) = (owner.key(), plan_for(backend));
        let has_outbox = backend.is_shared
            && (owner.kind.has(Role::Source) || owner.kind == &JOB_SINK)
            && owner.kind.backend.is_none();
        let spec = match has_outbox.then(|| self.shared_outbox(owner, context)).flatten() {
            Some(outbox) => plan.outbox(&outbox.name, owner, context.resolver())?,
            None if has_outbox => return Err(PlanError::from("its sink has just changed").into()),
            None => plan.channel(owner, context.resolver())?,
        };
        if let Some(open) = self.shared_log(&endpoint) {
            let why = match open.log.health() {
                Health::NeedsReopen(why) => why.to_string(),
                _ if open.spec == spec => return if_healthy(open.log),
                _ => "its settings have changed".to_owned(),
            };
            tracing::info!(resource = %endpoint, backend = backend.name, why, "connecting anew");
            self.disconnect(&endpoint, &format!("it is connecting anew, since {why}")).await;
        }
        let log = self.providers.open(&channel_name(&endpoint), &spec).await?;
        if backend.is_shared {
            self.shared_logs.lock().insert(endpoint, SharedLog { backend, spec, log: log.clone() });
        }
        if_healthy(log)
    }

    pub(super) fn shared_outbox(
        &self,
        source: &Admitted,
        context: &Context,
    ) -> Option<SharedOutbox> {
        let installation = self.settings.installation.as_deref();
        shared_outbox(source, self.settings.default_backend, installation, context.resolver())
    }

    /// Has the resource reconciled again when the health of its shared log no longer matches
    /// `is_open`.
    pub(super) fn watch_health(&self, endpoint: &Key, is_open: bool, context: &Context) {
        let Some(SharedLog { log, .. }) = self.shared_log(endpoint) else { return };
        let log = Arc::downgrade(&log);
        context.recheck_when(move || match log.upgrade().map(|log| log.health()) {
            None => false,
            Some(Health::Good) => !is_open,
            Some(Health::Unavailable(_)) => is_open,
            Some(Health::NeedsReopen(_)) => true,
        });
    }

    /// Stops using the shared log of `endpoint`, if it has one. What the server holds stays as it is.
    pub(super) async fn disconnect(&self, endpoint: &Key, why: &str) {
        let Some(open) = self.shared_log(endpoint) else { return };
        if let Err(error) = self.plane.close(&path_of(endpoint), why.to_owned()).await {
            tracing::warn!(resource = %endpoint, %error, "cannot save progress");
        }
        open.log.close().await;
        self.shared_logs.lock().remove(endpoint);
    }

    /// The backend that names the subscribers of an open channel. The local ones all name them
    /// alike.
    pub(super) fn backend_of(&self, endpoint: &Key) -> &'static Backend {
        self.shared_logs.lock().get(endpoint).map_or(Backend::usual(), |open| open.backend)
    }

    fn shared_log(&self, endpoint: &Key) -> Option<SharedLog> {
        self.shared_logs.lock().get(endpoint).cloned()
    }
}

fn if_healthy(log: Arc<dyn Log>) -> Result<Arc<dyn Log>, ApplyError> {
    log.health().into_result()?;
    Ok(log)
}
