//! Lists one subscriber's attempts. The answer names no other subscriber, so that it can be shown to that one's owner.

use jiff::Timestamp;
use leat_broker::inspect::AttemptScan;
use leat_channel::SubscriberId;
use leat_dispatcher::AttemptOutcome;
use serde::Deserialize;
use serde_json::json;

use crate::open_channels::OpenChannel;
use crate::operations::Operations;
use crate::outcome::Outcome;
use crate::reporter::Reporter;
use crate::views::{self, merged};

const USUAL_LIMIT: u64 = 100;

#[derive(Debug, Deserialize)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
pub(crate) struct Request {
    namespace: Option<String>,
    subscriber: String,
    #[serde(default)]
    ids: Vec<String>,
    #[serde(default)]
    only_failed: bool,
    #[serde(default, deserialize_with = "leat_platform::time::optional_moment")]
    since: Option<Timestamp>,
    #[serde(default, deserialize_with = "leat_platform::time::optional_moment")]
    until: Option<Timestamp>,
    limit: Option<u64>,
}

impl Operations {
    pub(crate) async fn history(&self, request: Request, reporter: &Reporter) -> Outcome {
        let (namespace, id) = (
            request.namespace.as_deref().unwrap_or("default"),
            SubscriberId::from(&*request.subscriber),
        );
        if let Some(parts) = self.flow_channels(namespace, &id) {
            let names = Vec::from_iter(
                parts.iter().flat_map(|part| part.channel.subscribers()).map(|id| id.to_string()),
            );
            return Err(format!(
                "each part of {id} has a history of its own; name one of {}",
                names.join(", ")
            )
            .into());
        }
        let present = self.subscriber(namespace, &id);
        // A subscriber that has been deleted may have been on any channel.
        let open_channels = present
            .as_ref()
            .map_or_else(|_| self.open_channels(Some(namespace)), |(own, _)| vec![own.clone()]);
        let last_holder = match present {
            Ok(_) => None,
            Err(_) => last_created(&open_channels, &id).await?,
        };
        let (limit, mut found, mut is_cut, mut gap) =
            (request.limit.unwrap_or(USUAL_LIMIT), 0, false, None);
        'channels: for open_channel in open_channels {
            let channel = &open_channel.channel;
            gap = gap.or(channel.history().and_then(|history| history.failure()));
            let Some(mut scan) = AttemptScan::new(channel, request.since, request.until).await?
            else {
                continue;
            };
            let (total, incarnation) =
                (scan.left(), self.incarnation(&open_channel.key, &id).await?);
            while let Some(page) = scan
                .next(|entry| {
                    request.ids.is_empty() || request.ids.iter().any(|id| *id == entry.event.id())
                })
                .await?
            {
                reporter.progress(total - scan.left(), total);
                for (attempt, entry) in page {
                    // An earlier subscriber of this name may have been someone else's.
                    let is_own = attempt.subscriber == id
                        && last_holder.is_none_or(|created| {
                            attempt.created == Some(created)
                                || attempt.at.as_second() > created.as_second()
                        })
                        && !incarnation.as_ref().is_some_and(|present| {
                            present.began_after(attempt.position, attempt.at)
                        });
                    if !is_own
                        || !attempt.is_in_history
                        || (request.only_failed && attempt.outcome != AttemptOutcome::Failed)
                    {
                        continue;
                    }
                    is_cut = found == limit;
                    if is_cut {
                        break 'channels;
                    }
                    found += 1;
                    let event = merged(
                        views::identity(&entry.event),
                        json!({"subject": entry.event.text("subject")}),
                    );
                    reporter.item(merged(event, views::attempt(&attempt))).await;
                }
            }
        }
        let is_on = match present {
            Ok((_, subscriber)) => subscriber.route().controls.keeps_history,
            Err(missing) if last_holder.is_none() => return Err(missing),
            Err(_) => false,
        };
        let unknown = Vec::from_iter(gap.map(|why| format!("its latest attempts: {why}")));
        Ok(json!({"found": found, "more": is_cut, "on": is_on, "unknown": unknown}))
    }
}

/// When the last subscriber of this name that has made an attempt was created.
async fn last_created(
    open_channels: &[OpenChannel],
    id: &SubscriberId,
) -> Outcome<Option<Timestamp>> {
    let mut last = None;
    for OpenChannel { channel, .. } in open_channels {
        let Some(mut scan) = AttemptScan::new(channel, None, None).await? else { continue };
        while let Some(page) = scan.next(|_| true).await? {
            if let Some((newest, _)) = page.iter().find(|(attempt, _)| attempt.subscriber == *id) {
                last = last.max(newest.created);
                break;
            }
        }
    }
    Ok(last)
}
