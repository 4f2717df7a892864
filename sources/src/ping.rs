//! PingSource: an event on a schedule.

use std::time::Duration;

use bytes::Bytes;
use jiff::Timestamp;
use leat_event::{Draft, Event, InvalidEvent};
use uuid::Uuid;

use crate::Outbox;

pub const EVENT_TYPE: &str = "dev.knative.sources.ping";

/// Timers ignore the wall clock, which may jump, so it is read again at least this often.
const LONGEST_SLEEP: Duration = Duration::from_secs(10);

#[derive(Debug, Clone)]
pub struct Ping {
    pub source: String,
    pub content_type: String,
    pub data: Bytes,
}

impl Ping {
    pub fn source_of(namespace: &str, name: &str) -> String {
        format!("/apis/v1/namespaces/{namespace}/pingsources/{name}")
    }

    /// Fires at each tick that `after` gives. Ticks that pass while Leat is not running are skipped.
    pub async fn run(self, after: impl Fn(Timestamp) -> Option<Timestamp>, outbox: Outbox) {
        let mut last = Timestamp::now();
        while let Some(tick) = after(last) {
            while let Ok(left) = Duration::try_from(tick.duration_since(Timestamp::now())) {
                tokio::time::sleep(left.min(LONGEST_SLEEP)).await;
            }
            outbox.send(self.event(tick)).await;
            last = tick.max(Timestamp::now());
        }
    }

    /// The id follows from the source and the tick, so a receiver can recognise a repeat.
    fn event(&self, tick: Timestamp) -> Result<Event, InvalidEvent> {
        let id = Uuid::new_v5(&Uuid::NAMESPACE_URL, format!("{}#{tick}", self.source).as_bytes());
        let mut draft = Draft::new(&id.to_string(), &self.source, EVENT_TYPE)?;
        draft.text("time", &tick.to_string())?;
        draft.text("datacontenttype", &self.content_type)?;
        if !self.data.is_empty() {
            draft.data(self.data.clone());
        }
        draft.finish()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_tick_always_has_the_same_id() {
        let id = |name: &str, second: i64| {
            let ping = Ping {
                source: Ping::source_of("default", name),
                content_type: String::new(),
                data: Bytes::new(),
            };
            ping.event(Timestamp::from_second(second).unwrap()).unwrap().id().into_owned()
        };
        assert_eq!(id("a", 60), "b2714ec8-31a3-5671-a035-4236c364d32b");
        assert_ne!(id("a", 60), id("a", 61));
        assert_ne!(id("a", 60), id("b", 60));
    }
}
