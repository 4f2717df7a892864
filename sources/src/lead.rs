//! Which of several replicas fires a schedule: the one that holds a topic's only partition.
//!
//! The text that its subscriber keeps in the log is a [`Mark`] of what was delivered, so the next
//! leader makes up for what a dead one missed. While Kafka is away nobody can tell, and all fire:
//! a tick has the same id wherever it fires, and a repeat is better than a loss.

use std::sync::Arc;
use std::time::Duration;

use jiff::Timestamp;
use leat_channel::kafka::{self, Spec};
use leat_channel::{Health, Log, LogError, Ownership, SubscriberSpec};
use leat_platform::LogThrottle;
use serde::{Deserialize, Serialize};
use tokio::sync::{mpsc, watch};
use tokio::time::sleep;
use uuid::Uuid;

use crate::Outbox;

const POLL_INTERVAL: Duration = Duration::from_millis(200);
const REOPEN_DELAY: Duration = Duration::from_secs(1);
/// It takes at most this long to notice that Kafka or the leader is away.
const NOTICE: Duration = Duration::from_secs(20);

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Lead {
    pub topic: Spec,
    pub group: String,
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub(crate) enum Turn {
    /// Another replica fires, or none is chosen yet.
    Following,
    /// No leader can be chosen, so this replica fires the ticks after that time.
    Alone(Timestamp),
    /// This replica fires, and goes on from the last leader's mark.
    Leading(Option<Mark>),
}

/// Every tick up to `reached` has been fired. This is a stored format.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Mark {
    pub reached: Timestamp,
    /// A digest, since the text has to fit a Kafka commit.
    schedule: u64,
}

impl Mark {
    pub fn new(reached: Timestamp, schedule: &str) -> Self {
        let digest = Uuid::new_v5(&Uuid::NAMESPACE_OID, schedule.as_bytes());
        Self { reached, schedule: digest.as_u64_pair().0 }
    }

    pub fn is_of(&self, schedule: &str) -> bool {
        *self == Self::new(self.reached, schedule)
    }
}

pub(crate) struct Contest<'a> {
    outbox: &'a Outbox,
    /// How far the ticks in the outbox go.
    reached: watch::Receiver<Option<Mark>>,
    turn: watch::Sender<Turn>,
    /// How far the leader of a group that this replica has left is taken to have come.
    inherited: Option<Mark>,
    troubles: LogThrottle,
}

impl<'a> Contest<'a> {
    pub fn new(
        outbox: &'a Outbox,
        reached: watch::Receiver<Option<Mark>>,
        turn: watch::Sender<Turn>,
    ) -> Self {
        Self { outbox, reached, turn, inherited: None, troubles: LogThrottle::default() }
    }

    /// A replica with no lead fires by itself.
    pub async fn run(mut self, mut leads: watch::Receiver<Option<Lead>>) {
        loop {
            let lead = leads.borrow_and_update().clone();
            self.set_turn(lead.as_ref().map_or(Turn::Leading(self.inherited), |_| Turn::Following));
            tokio::select! {
                Some(()) = self.contend(lead) => {}
                changed = leads.changed() => if changed.is_err() { return },
            }
            if *self.turn.borrow() == Turn::Following {
                self.inherited = Some(Mark::new(ago(NOTICE), ""));
            }
        }
    }

    /// Returns only if there is no lead.
    async fn contend(&self, lead: Option<Lead>) -> Option<()> {
        let Lead { topic, group } = lead?;
        let who = SubscriberSpec::in_group("leader", group);
        loop {
            match kafka::open(topic.clone(), Arc::new(|record| record.event())).await {
                Ok(log) => {
                    self.take_part(&*log, &who).await;
                    log.close().await;
                }
                Err(error) => self.go_alone(error),
            }
            sleep(REOPEN_DELAY).await;
        }
    }

    /// Returns when the log is spoiled.
    async fn take_part(&self, log: &dyn Log, who: &SubscriberSpec) {
        while !matches!(log.health(), Health::NeedsReopen(_)) {
            match log.subscribe(who).await {
                Ok(changes) => return self.follow(log, who, changes).await,
                Err(error) => self.go_alone(error),
            }
            sleep(POLL_INTERVAL).await;
        }
    }

    async fn follow(
        &self,
        log: &dyn Log,
        who: &SubscriberSpec,
        mut changes: mpsc::Receiver<Ownership>,
    ) {
        let (mut held, mut saved) = (Turn::Following, None::<Mark>);
        loop {
            match log.health() {
                Health::Good => self.set_turn(held.clone()),
                Health::Unavailable(error) => self.go_alone(error),
                Health::NeedsReopen(_) => return,
            }
            let change = tokio::select! {
                Some(change) = changes.recv() => Some(change),
                () = sleep(POLL_INTERVAL) => None,
            };
            let is_handing_over = matches!(change, Some(Ownership::Lost(0, _)));
            if is_handing_over {
                self.set_turn(Turn::Following);
            }
            let is_news = |mark: &Mark| saved.is_none_or(|saved| mark.reached > saved.reached);
            let mark = self.reached.borrow().filter(is_news);
            // A replica that hands over lives on, and will deliver what its outbox holds.
            if held != Turn::Following
                && let Some(text) = mark.and_then(|mark| serde_json::to_string(&mark).ok())
                && (is_handing_over || self.outbox.is_empty().await)
                && log.save_filter_history(&who.id, 0, text).await.is_ok()
            {
                saved = mark;
            }
            match change {
                Some(Ownership::Gained(0, resume)) => {
                    saved = resume.rules.and_then(|text| serde_json::from_str(&text).ok());
                    let marks = saved.into_iter().chain(self.inherited);
                    held = Turn::Leading(marks.max_by_key(|mark| mark.reached));
                }
                Some(Ownership::Lost(0, _)) => held = Turn::Following,
                _ => {}
            }
        }
    }

    fn go_alone(&self, error: LogError) {
        if *self.turn.borrow() == Turn::Following {
            self.set_turn(Turn::Alone(ago(NOTICE)));
            let source = self.outbox.channel.label().to_owned();
            self.troubles.log(move |_| {
                tracing::warn!(source, %error, "no leader can be chosen, so each replica fires")
            });
        }
    }

    fn set_turn(&self, turn: Turn) {
        self.turn.send_if_modified(|own| std::mem::replace(own, turn) != *own);
    }
}

pub(crate) fn ago(time: Duration) -> Timestamp {
    Timestamp::now().checked_sub(time).unwrap_or(Timestamp::MIN)
}
