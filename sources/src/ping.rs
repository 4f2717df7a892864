//! PingSource: an event on a schedule.

use std::time::Duration;

use bytes::Bytes;
use jiff::Timestamp;
use leat_event::{Draft, Event, InvalidEvent};
use leat_platform::Repeats;
use tokio::sync::watch;
use uuid::Uuid;

use crate::lead::{Contest, Turn};
use crate::{Lead, Outbox};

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
    /// With a `lead`, one replica fires for all.
    pub async fn run(
        self,
        after: impl Fn(Timestamp) -> Option<Timestamp>,
        outbox: Outbox,
        lead: Option<Lead>,
    ) {
        let (turn, turns) = watch::channel(lead.is_none().then_some(Timestamp::MIN));
        let (ticks, fired) = watch::channel(None);
        let contest = async {
            if let Some(lead) = lead {
                Contest {
                    lead,
                    outbox: &outbox,
                    fired,
                    turn: turn.clone(),
                    troubles: Repeats::default(),
                }
                .run()
                .await;
            }
        };
        tokio::join!(contest, self.fire(after, &outbox, turns, ticks));
    }

    async fn fire(
        &self,
        after: impl Fn(Timestamp) -> Option<Timestamp>,
        outbox: &Outbox,
        mut turns: watch::Receiver<Turn>,
        ticks: watch::Sender<Option<Timestamp>>,
    ) -> Option<()> {
        let mut last = Timestamp::now();
        loop {
            last = last.max((*turns.wait_for(Option::is_some).await.ok()?)?);
            let began = Timestamp::now();
            loop {
                let tick = after(last)?;
                tokio::select! {
                    biased;
                    _ = turns.changed() => break,
                    () = sleep_until(tick) => outbox.send(self.event(tick)).await,
                }
                ticks.send_replace(Some(tick));
                // What an earlier leader missed is made up for, but not what a suspended machine did.
                last = if tick < began { tick } else { tick.max(Timestamp::now()) };
            }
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

async fn sleep_until(tick: Timestamp) {
    while let Ok(left) = Duration::try_from(tick.duration_since(Timestamp::now())) {
        tokio::time::sleep(left.min(LONGEST_SLEEP)).await;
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
