//! Acknowledges the losses that the doctor reports, and looks for losses in channels that are not
//! open.

use std::sync::Arc;

use leat_channel::{LogError, Loss};
use leat_plan::channel_name;
use leat_resources::Key;
use serde_json::json;

use crate::names::short_name;
use crate::open_channels::Scope;
use crate::{Operations, Outcome, Reporter};

impl Operations {
    /// Reports one item for each loss that it acknowledges. The doctor no longer shows those.
    pub(crate) async fn acknowledge(&self, scope: Scope, reporter: &Reporter) -> Outcome {
        let mut count = 0;
        for key in self.queues(scope.namespace.as_deref()).await {
            let mut losses = match self.runtime.channel(&key) {
                Some(channel) => channel.log().acknowledge_losses().await?,
                None => self.visit_deleted_channel(&key, true).await?,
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

    /// Opens the folder of each deleted channel, which otherwise happens only on request. Opening
    /// it detects missing data, and erases the dead letters whose purge a crash interrupted.
    pub(crate) async fn check_deleted_channels(self: Arc<Self>) {
        for key in self.deleted_channels(None).await {
            if let Err(error) = self.visit_deleted_channel(&key, false).await {
                tracing::warn!(resource = %key, %error, "cannot open its dead letters");
            }
        }
    }

    /// Opens and closes a deleted channel's log, and returns the losses that it acknowledged.
    /// Unlike [`queue`](Self::queue), this never deletes the folder, since the resource may be
    /// missing only until its manifests are applied again.
    async fn visit_deleted_channel(
        &self,
        key: &Key,
        acknowledges: bool,
    ) -> Result<Vec<Loss>, LogError> {
        let _lock = self.deleted_channel_lock.lock().await;
        if !self.deleted_channels(Some(&key.namespace)).await.contains(key) {
            return Ok(Vec::new());
        }
        let log = self.runtime.providers.disk.open_folder(&channel_name(key)).await?;
        let losses = if acknowledges { log.acknowledge_losses().await } else { Ok(Vec::new()) };
        log.close().await;
        losses
    }
}
