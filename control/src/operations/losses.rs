//! Acknowledges the losses that the doctor reports, and looks for them where no channel is open.

use std::sync::Arc;

use leat_channel::{LogError, Loss, SledLog};
use leat_platform::unblock;
use leat_resources::Key;
use serde_json::json;

use super::open_channels::{Scope, short_name};
use super::{Operations, Outcome, Reporter};
use crate::data_folder;

impl Operations {
    /// Each item is a loss that is no longer reported.
    pub(super) async fn acknowledge(&self, scope: Scope, reporter: &Reporter) -> Outcome {
        let mut count = 0;
        for key in self.queues(scope.namespace.as_deref()).await {
            let mut losses = match self.runtime.channel(&key) {
                Some(channel) => channel.log().acknowledge_losses().await?,
                None => self.visit_remains(&key, true).await?,
            };
            if let Some(outbox) = self.runtime.outbox(&key) {
                losses.extend(outbox.spool.acknowledge().await?);
            }
            for Loss { cause, noticed_at, .. } in losses {
                tracing::info!(resource = %key, cause, "a loss was acknowledged");
                let item = json!({
                    "namespace": key.namespace,
                    "resource": short_name(&key),
                    "cause": cause,
                    "noticedAt": noticed_at,
                });
                reporter.item(item).await;
                count += 1;
            }
        }
        Ok(json!({"acknowledged": count}))
    }

    /// For a channel that is not open.
    pub(super) async fn losses_in_folder(&self, key: &Key) -> Vec<Loss> {
        let folder = data_folder::channel(&self.runtime.settings.data_dir, key);
        unblock(move || SledLog::losses_in(&folder)).await.unwrap_or_default()
    }

    /// Opens what deleted channels have left, which nothing else does unasked. That notices what is
    /// missing there, and erases the letters whose purge a crash has cut short.
    pub(super) async fn check_remains(self: Arc<Self>) {
        for key in self.remains(None).await {
            if let Err(error) = self.visit_remains(&key, false).await {
                tracing::warn!(resource = %key, %error, "cannot open its dead letters");
            }
        }
    }

    /// Returns the losses that it has acknowledged. Unlike a [`queue`](Self::queue) it deletes no
    /// folder, since the resource may be missing only until its manifests are applied again.
    async fn visit_remains(&self, key: &Key, acknowledges: bool) -> Result<Vec<Loss>, LogError> {
        let _turn = self.remains.lock().await;
        if !self.remains(Some(&key.namespace)).await.contains(key) {
            return Ok(Vec::new());
        }
        let log = self.runtime.sled_log(key).await?;
        let losses = if acknowledges { log.acknowledge_losses().await } else { Ok(Vec::new()) };
        log.close().await;
        losses
    }
}
