use std::pin::pin;
use std::time::Duration;

use futures_util::TryStreamExt;
use leat_broker::inspect::follow;
use leat_filter::{Comparison, Filter};
use leat_platform::unblock;
use serde::Deserialize;
use serde_json::json;
use tokio::time::timeout;

use crate::{Operations, Outcome, Reporter, terms, views};

/// How soon a follower notices that its channel has gone.
const POLL_INTERVAL: Duration = Duration::from_secs(1);

#[derive(Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct Request {
    namespace: Option<String>,
    channel: String,
    #[serde(default)]
    types: Vec<String>,
    cesql: Option<String>,
}

impl Operations {
    /// Streams a channel's new events. The first item has no event, and tells the client that every
    /// event from then on will be seen.
    pub(crate) async fn tail(&self, request: Request, reporter: &Reporter) -> Outcome {
        let open_channel =
            self.find_channel(request.namespace.as_deref().unwrap_or("default"), &request.channel)?;
        let of_type = |value: String| Filter::Compare {
            attribute: "type".into(),
            how: Comparison::Exact,
            value,
        };
        let types = (!request.types.is_empty())
            .then(|| Filter::Any(request.types.into_iter().map(of_type).collect()));
        let cesql = request.cesql.as_deref().map(terms::cesql).transpose()?;
        let filter = Filter::All(types.into_iter().chain(cesql).collect());
        let mut pages = pin!(follow(open_channel.channel.log().clone()).await?);
        reporter.item(json!({"following": request.channel})).await;
        while self
            .runtime
            .channel(&open_channel.key)
            .is_some_and(|open| std::sync::Arc::ptr_eq(&open, &open_channel.channel))
        {
            let Ok(page) = timeout(POLL_INTERVAL, pages.try_next()).await else { continue };
            let (mut records, filter) =
                (page?.ok_or("the channel has no partition")?, filter.clone());
            let select = move || {
                records.retain(|record| filter.matches(&record.event));
                records
            };
            for record in unblock(select).await? {
                reporter
                    .item(views::with_event(
                        json!({"arrivedAt": record.stored_at}),
                        Some(&record.event),
                    ))
                    .await;
            }
        }
        Err(format!("{} has been closed", open_channel.key).into())
    }
}
