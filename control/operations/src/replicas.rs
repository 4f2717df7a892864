//! Finds replicas that share a channel but not its rules, as after a `leat pause` or a `leat apply` through one of them.
//!
//! Each replica looks at a digest in the channel's metadata, and replaces it if it is not its own. While they agree,
//! nothing is written. One whose digest has been replaced knows that another differs just now, so a replica that has
//! died leaves no false finding. The digest is a stored format.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use leat_resources::{Key, Role};
use serde_json::json;
use tokio::time::sleep;
use uuid::Uuid;

use crate::open_channels::OpenChannel;
use crate::operations::Operations;

const KEY: &str = "declared";
const INTERVAL: Duration = Duration::from_secs(5);

impl Operations {
    /// Whether other replicas, with resources of their own, may serve some of the channels.
    pub fn may_have_other_replicas(&self) -> bool {
        self.runtime.host.is_none()
            && self.open_channels(None).iter().any(|open| open.channel.log().is_shared())
    }

    pub(crate) async fn compare_replicas(self: Arc<Self>) {
        let mut published = HashMap::new();
        while self.runtime.host.is_none()
            && self.stop.run_until_cancelled(sleep(INTERVAL)).await.is_some()
        {
            let earlier = std::mem::take(&mut published);
            for OpenChannel { key, channel } in self.open_channels(None) {
                if !channel.log().is_shared() || key.kind.has(Role::Source) {
                    continue;
                }
                let (own, Ok(stored)) = (
                    self.digest_of(&key, channel.subscribers()),
                    channel.log().metadata(KEY).await,
                ) else {
                    continue;
                };
                let was_published = earlier.get(&key) == Some(&own);
                if !was_published {
                    self.disputes.lock().remove(&key);
                } else if stored.as_ref().is_some_and(|stored| *stored != own) {
                    self.disputes.lock().insert(key.clone(), Instant::now());
                }
                let is_there = stored.as_ref() == Some(&own)
                    || ((stored.is_some() || channel.is_served_elsewhere().await)
                        && channel.log().save_metadata(KEY, Some(own.clone())).await.is_ok());
                published.extend(is_there.then_some((key, own)));
            }
            self.disputes.lock().retain(|_, seen| seen.elapsed() < 3 * INTERVAL);
        }
    }

    fn digest_of(&self, channel: &Key, mut subscribers: Vec<leat_channel::SubscriberId>) -> String {
        subscribers.sort();
        let declared = subscribers
            .iter()
            .filter_map(|id| self.named(Role::Subscriber, &channel.namespace, id));
        let rules = declared.filter(|object| !object.is_draining()).map(|object| {
            let settings = Vec::from_iter(
                object
                    .metadata
                    .annotations
                    .iter()
                    .filter(|(name, _)| name.starts_with("leat.dev/")),
            );
            let live = self
                .runtime
                .channel(channel)
                .and_then(|open| open.subscriber(&leat_plan::subscriber_id(&object)));
            json!([
                object.metadata.name,
                object.get("spec"),
                settings,
                live.map(|live| live.route().controls.is_paused)
            ])
        });
        Uuid::new_v5(&Uuid::nil(), serde_json::Value::from_iter(rules).to_string().as_bytes())
            .to_string()
    }
}
