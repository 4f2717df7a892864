use std::collections::BTreeMap;
use std::sync::Arc;

use leat_broker::{Arrival, Channel};
use leat_event::{Event, InvalidEvent};
use leat_filter::Filter;
use leat_platform::Repeats;

/// The id of a source's one subscriber.
pub const SINK: &str = "sink";

/// A source's private channel, whose one subscriber is its sink.
#[derive(Debug)]
pub struct Outbox {
    channel: Arc<Channel>,
    /// Knative's `ceOverrides`.
    extensions: BTreeMap<String, String>,
    filter: Filter,
    refusals: Repeats,
}

impl Outbox {
    pub fn new(
        channel: Arc<Channel>,
        extensions: BTreeMap<String, String>,
        filter: Filter,
    ) -> Self {
        channel.intake.restart_quiet();
        Self { channel, extensions, filter, refusals: Repeats::default() }
    }

    pub(crate) fn label(&self) -> &str {
        self.channel.label()
    }

    pub(crate) async fn is_empty(&self) -> bool {
        self.channel.is_drained(&SINK.into()).await.unwrap_or(false)
    }

    /// A source has no producer to push back on, so what does not fit is reported and dropped.
    pub async fn send(&self, event: Result<Event, InvalidEvent>) {
        let stored = match event {
            Ok(event) if !self.filter.matches(&event) => return,
            Ok(event) => {
                let event = extend(event, &self.extensions);
                self.channel
                    .append(vec![event], Arrival::Forwarded)
                    .await
                    .map_err(|e| e.to_string())
            }
            Err(invalid) => Err(invalid.to_string()),
        };
        if let Err(error) = stored {
            let source = self.channel.label().to_owned();
            self.refusals
                .log(move |times| tracing::error!(source, error, times, "dropped an event"));
        }
    }
}

/// Applies Knative's `ceOverrides`.
pub(crate) fn extend(event: Event, extensions: &BTreeMap<String, String>) -> Event {
    let set = |event: Event, (name, value): (&String, &String)| {
        event.with_extension(&name.to_ascii_lowercase(), value)
    };
    extensions.iter().fold(event, set)
}
