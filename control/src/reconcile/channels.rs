//! Opening, reopening and destroying the channels behind resources.

use std::path::PathBuf;
use std::sync::Arc;

use leat_broker::{Channel, ChannelOptions};
use leat_channel::{Log, LogError, MemoryLog, SledLog};
use leat_platform::files::Disk;
use leat_resources::fields::Backend;
use leat_resources::kinds::{BROKER, WEBHOOK_SOURCE};
use leat_resources::{Key, Kind, Object};

use super::{Cluster, ReconcileContext, Runtime};
use crate::data_folder;
use crate::plan::{entry_of, guard, path_of};

impl Runtime {
    pub(crate) fn channel(&self, endpoint: &Key) -> Option<Arc<Channel>> {
        self.plane.channel(&path_of(endpoint))
    }

    /// Opens the channel of `owner`, unless it is open already. While opening fails, producers are
    /// told why. A channel that is open stays open through an error, with its last good settings.
    pub(super) async fn open_channel(
        &self,
        owner: &Object,
        backend: Result<Backend, String>,
        context: &ReconcileContext,
    ) -> Result<Arc<Channel>, String> {
        let endpoint = owner.key();
        let opened = async {
            let backend = backend?;
            let log = match (backend, self.channel(&endpoint)) {
                (Backend::Kafka, _) => self.kafka_log(owner, context).await?,
                (_, Some(open)) => return Ok(open),
                (Backend::Memory, None) => Arc::new(MemoryLog::new(self.settings.memory_limits)),
                (Backend::Sled, None) => {
                    self.expected_sled_log(&endpoint).await.map_err(|e| e.to_string())?
                }
            };
            match self.channel(&endpoint) {
                Some(open) => Ok(open),
                None => (self.start_channel(owner, log, backend, &*context.cluster).await)
                    .map_err(|error| error.to_string()),
            }
        };
        let opened: Result<_, String> = opened.await;
        match (self.channel(&endpoint), &opened) {
            (Some(open), _) => {
                let guard = guard(owner, context);
                if open.set_guard(guard.clone()).is_some() && guard.is_none() {
                    self.warn_of_open_access(&endpoint);
                }
                open.admit_producers(admits_producers(owner));
                open.set_dedup_window(owner.dedup_window()).await;
            }
            (None, Err(why)) if entry_of(owner).is_some() || owner.kind == &WEBHOOK_SOURCE => {
                self.plane.add_broken(&path_of(&endpoint), why.clone());
            }
            (None, _) => {}
        }
        opened
    }

    pub(super) fn warn_of_open_access(&self, endpoint: &Key) {
        let listen = self.settings.addresses.listen;
        if !listen.ip().is_loopback() {
            tracing::warn!(
                resource = %endpoint,
                %listen,
                "it takes events from anyone who can reach the listener; see leat.dev/token-secret and a webhook's signature"
            );
        }
    }

    /// Deletes a channel's events, even if it has not been opened since the server started.
    pub(super) async fn destroy_channel(&self, endpoint: &Key) -> Result<(), LogError> {
        self.close_kafka(endpoint, "it is being removed").await;
        self.stop_expecting_folder(endpoint).await?;
        let was_open = self.channel(endpoint).is_some();
        self.plane.remove(&path_of(endpoint)).await?;
        if was_open || !self.has_folder(endpoint).await {
            return Ok(());
        }
        let error = match self.sled_log(endpoint).await {
            Ok(log) => return log.destroy().await,
            Err(error) => error,
        };
        // The unreadable folder is moved and not deleted: it may hold dead letters, but must not
        // block a new channel of that name.
        let aside = data_folder::aside(&self.settings.data_dir);
        tracing::warn!(
            resource = %endpoint,
            %error,
            to = %aside.display(),
            "moving its folder aside"
        );
        tokio::fs::rename(self.folder_of(endpoint), aside).await.map_err(|_| error)
    }

    pub(super) async fn has_folder(&self, endpoint: &Key) -> bool {
        tokio::fs::try_exists(self.folder_of(endpoint)).await.unwrap_or(true)
            || self.expects_folder(endpoint).await
    }

    /// Lists the channels of these kinds that have a folder, in the order of `kinds`.
    pub(crate) async fn folders(&self, kinds: &'static [&'static Kind]) -> Vec<Key> {
        let root = self.settings.data_dir.clone();
        let key = move |folder: PathBuf| {
            let mut parts = folder.iter().rev().map(|part| part.to_str());
            let (name, namespace, plural) = (parts.next()??, parts.next()??, parts.next()??);
            Some(Key::new(kinds.iter().find(|kind| kind.plural == plural)?, namespace, name))
        };
        let list = move || data_folder::channels(&root).flatten().filter_map(key).collect();
        let mut keys: Vec<_> = leat_platform::unblock(list).await.unwrap_or_default();
        keys.sort_by_key(|key| kinds.iter().position(|kind| *kind == key.kind));
        keys
    }

    /// Whether a channel that is not open may have stored events.
    pub(super) async fn may_hold_events(&self, endpoint: &Key) -> bool {
        let is_on_kafka = self.kafka.lock().contains_key(endpoint);
        is_on_kafka || self.has_folder(endpoint).await
    }

    /// Starts a channel, and adds its subscribers before the first event can enter. Otherwise the
    /// events that wait for a new step of a flow would pass through before that step's Subscription
    /// is reconciled.
    async fn start_channel(
        &self,
        owner: &Object,
        log: Arc<dyn Log>,
        backend: Backend,
        cluster: &dyn Cluster,
    ) -> Result<Arc<Channel>, LogError> {
        let endpoint = &owner.key();
        let options = ChannelOptions {
            label: endpoint.to_string(),
            is_broker: endpoint.kind == &BROKER,
            volatile: backend == Backend::Memory,
            admits_producers: admits_producers(owner),
            dedup_window: owner.dedup_window(),
            guard: guard(owner, cluster),
        };
        if (options.admits_producers && options.guard.is_none())
            || (owner.kind == &WEBHOOK_SOURCE && owner.get("spec.signature").is_none())
        {
            self.warn_of_open_access(endpoint);
        }
        let channel = Channel::start(log, options);
        let mut editor = channel.editor().await;
        if let Err(error) =
            self.add_initial_subscribers(endpoint, &channel, &mut editor, cluster).await
        {
            channel.abandon().await;
            return Err(error);
        }
        self.plane.expose(&path_of(endpoint), channel.clone());
        // A subscriber that was deleted meanwhile may have found no open channel to unsubscribe
        // from.
        for spec in self.undeclared_subscribers(endpoint, &channel, cluster) {
            editor.delete(&spec).await?;
        }
        drop(editor);
        Ok(channel)
    }

    pub(crate) async fn sled_log(&self, endpoint: &Key) -> Result<Arc<dyn Log>, LogError> {
        Ok(Arc::new(
            SledLog::open(self.folder_of(endpoint), self.settings.sled_limits, Disk).await?,
        ))
    }

    fn folder_of(&self, endpoint: &Key) -> PathBuf {
        data_folder::channel(&self.settings.data_dir, endpoint)
    }
}

fn admits_producers(owner: &Object) -> bool {
    entry_of(owner).is_some() && !owner.is_retiring()
}
