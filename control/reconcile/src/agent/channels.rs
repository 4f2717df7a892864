//! Opening, reopening and destroying the channels behind resources.

use std::sync::Arc;

use leat_broker::{Channel, ChannelOptions, Place};
use leat_channel::{Log, LogError};
use leat_plan::{PlanError, channel_name, dedup_window, entry_of, guard, path_of, plan_for};
use leat_resources::kinds::BROKER;
use leat_resources::{Admitted, Backend, Key, Object, Role};

use super::Runtime;
use super::error::ApplyError;
use super::outdated::has_subscribers;
use crate::context::Context;

impl Runtime {
    /// Opens the channel of `owner`, unless it is open already. While opening fails, producers are
    /// told why. A channel that is open stays open through an error, with its last good settings.
    pub(super) async fn open_channel(
        &self,
        owner: &Admitted,
        backend: Result<&'static Backend, PlanError>,
        context: &Context,
    ) -> Result<Arc<Channel>, ApplyError> {
        let endpoint = owner.key();
        self.leave_if_outdated(&endpoint, context).await;
        let opened = async {
            let backend = backend?;
            self.check_disk(backend)?;
            let log = match self.channel(&endpoint) {
                Some(open) if !backend.is_shared => return Ok(open),
                _ => self.open_log(owner, backend, context).await?,
            };
            match self.channel(&endpoint) {
                Some(open) => Ok(open),
                None => Ok(self.start_channel(owner, log, backend).await?),
            }
        };
        let opened: Result<_, ApplyError> = opened.await;
        match (self.channel(&endpoint), &opened) {
            (Some(open), _) => {
                let guard = guard(owner, context.resolver());
                if open.set_guard(guard.clone()).is_some() && guard.is_none() {
                    self.warn_of_open_access(&endpoint);
                }
                open.admit_producers(admits_producers(owner));
                open.set_dedup_window(dedup_window(owner)).await;
            }
            (None, Err(why)) if entry_of(owner).is_some() || owner.kind.has(Role::Webhook) => {
                self.plane.add_broken(&path_of(&endpoint), why.to_string());
            }
            (None, _) => {}
        }
        opened
    }

    fn check_disk(&self, backend: &Backend) -> Result<(), PlanError> {
        let is_replicated =
            self.settings.addresses.cluster.as_ref().is_some_and(|cluster| cluster.is_replicated);
        if is_replicated && !backend.is_shared && !backend.is_volatile {
            let usual = self.settings.default_backend;
            return Err(format!("on {backend} its events would go with a pod's disk; delete it, and make it again on {usual}").into());
        }
        Ok(())
    }

    pub(super) fn warn_of_open_access(&self, endpoint: &Key) {
        // In a cluster every endpoint is open to other pods until a policy covers it, as on Knative.
        let listen = self.settings.addresses.listen;
        if !listen.ip().is_loopback() && self.host.is_none() {
            tracing::warn!(
                resource = %endpoint,
                %listen,
                "it takes events from anyone who can reach the listener; see leat.dev/token-secret and a webhook's signature"
            );
        }
    }

    /// Deletes a channel's events, even if it has not been opened since the server started.
    pub(super) async fn destroy_channel(&self, endpoint: &Key) -> Result<(), LogError> {
        let name = channel_name(endpoint);
        self.disconnect(endpoint, "it is being removed").await;
        self.providers.disk.stop_expecting(&name).await?;
        let was_open = self.channel(endpoint).is_some();
        self.plane.remove(&path_of(endpoint)).await?;
        if has_subscribers(endpoint) {
            self.providers.destroy_history(&name).await?;
        }
        if was_open { Ok(()) } else { self.providers.destroy(&name).await }
    }

    /// The backend for a JobSink's channel, or for an outbox that is not shared. A channel that is on
    /// disk stays there.
    pub(super) async fn private_backend(&self, owner: &Key) -> &'static Backend {
        let default = self.settings.default_backend;
        if default.is_volatile && !self.is_on_disk(owner).await {
            default
        } else {
            Backend::usual()
        }
    }

    pub(super) async fn is_on_disk(&self, endpoint: &Key) -> bool {
        self.providers.disk.knows(&channel_name(endpoint)).await
    }

    /// Starts a channel, and adds its subscribers before the first event can enter. Otherwise the
    /// events that wait for a new step of a flow would pass through before that step's Subscription
    /// is reconciled.
    async fn start_channel(
        &self,
        owner: &Admitted,
        log: Arc<dyn Log>,
        backend: &Backend,
    ) -> Result<Arc<Channel>, LogError> {
        let endpoint = &owner.key();
        let spec = match self.shared_logs.lock().get(endpoint) {
            Some(open) => Some(open.spec.clone()),
            None => plan_for(backend).channel(owner, self.resolver()).ok(),
        };
        let options = ChannelOptions {
            label: endpoint.to_string(),
            is_broker: endpoint.kind == &BROKER,
            volatile: backend.is_volatile,
            has_common_rules: self.host.is_some(),
            place: spec.filter(|_| has_subscribers(endpoint)).map(|spec| Place {
                providers: self.providers.clone(),
                name: channel_name(endpoint),
                spec,
            }),
            admits_producers: admits_producers(owner),
            dedup_window: dedup_window(owner),
            guard: guard(owner, self.resolver()),
        };
        if (options.admits_producers && options.guard.is_none())
            || (owner.kind.has(Role::Webhook) && owner.get("spec.signature").is_none())
        {
            self.warn_of_open_access(endpoint);
        }
        let channel = Channel::start(log, options);
        let mut editor = channel.editor().await;
        if let Err(error) = self.add_initial_subscribers(endpoint, &channel, &mut editor).await {
            channel.abandon().await;
            return Err(error);
        }
        self.plane.expose(&path_of(endpoint), channel.clone());
        // A subscriber that was deleted meanwhile may have found no open channel to unsubscribe
        // from.
        for spec in self.undeclared_subscribers(endpoint, &channel) {
            editor.delete(&spec).await?;
        }
        drop(editor);
        Ok(channel)
    }
}

fn admits_producers(owner: &Object) -> bool {
    entry_of(owner).is_some() && !owner.is_draining()
}
