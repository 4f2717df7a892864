//! Which of several replicas fires a schedule: the one that holds a topic's only partition.
//!
//! The text that its subscriber keeps in the log is the last tick that was delivered, so the next
//! leader makes up for what a dead one missed. While Kafka is away nobody can tell, and all fire:
//! a tick has the same id wherever it fires, and a repeat is better than a loss.

use std::sync::Arc;
use std::time::Duration;

use jiff::Timestamp;
use leat_channel::kafka::{self, Spec};
use leat_channel::{Enrolment, Health, Log, LogError, Ownership};
use leat_platform::Repeats;
use tokio::sync::{mpsc, watch};
use tokio::time::sleep;

use crate::Outbox;

const POLL_INTERVAL: Duration = Duration::from_millis(200);
const REOPEN_DELAY: Duration = Duration::from_secs(1);
/// The oldest tick that a new leader makes up for.
const LONGEST_GAP: Duration = Duration::from_secs(3600);
/// It takes at most this long to notice that Kafka is away.
const NOTICE: Duration = Duration::from_secs(20);

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Lead {
    pub topic: Spec,
    pub group: String,
}

/// While it is this replica's turn: the ticks after this time are its own to fire.
pub(crate) type Turn = Option<Timestamp>;

pub(crate) struct Contest<'a> {
    pub lead: Lead,
    pub outbox: &'a Outbox,
    /// The last tick in the outbox.
    pub fired: watch::Receiver<Option<Timestamp>>,
    pub turn: watch::Sender<Turn>,
    pub troubles: Repeats,
}

impl Contest<'_> {
    pub async fn run(self) {
        let who = Enrolment::in_group("leader", self.lead.group.clone());
        loop {
            match kafka::open(self.lead.topic.clone(), Arc::new(|record| record.event())).await {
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
    async fn take_part(&self, log: &dyn Log, who: &Enrolment) {
        while !matches!(log.health(), Health::Spoiled(_)) {
            match log.subscribe(who).await {
                Ok(changes) => return self.follow(log, who, changes).await,
                Err(error) => self.go_alone(error),
            }
            sleep(POLL_INTERVAL).await;
        }
    }

    async fn follow(&self, log: &dyn Log, who: &Enrolment, mut changes: mpsc::Receiver<Ownership>) {
        let (mut held, mut saved): (Turn, _) = (None, None);
        loop {
            match log.health() {
                Health::Good => self.set_turn(held),
                Health::Away(error) => self.go_alone(error),
                Health::Spoiled(_) => return,
            }
            let change = tokio::select! {
                Some(change) = changes.recv() => Some(change),
                () = sleep(POLL_INTERVAL) => None,
            };
            let is_handing_over = matches!(change, Some(Ownership::Lost(0, _)));
            if is_handing_over {
                self.set_turn(None);
            }
            // A replica that hands over lives on, and will deliver what its outbox holds.
            let fired = *self.fired.borrow();
            if let Some(tick) = fired.filter(|_| held.is_some() && fired > saved)
                && (is_handing_over || self.outbox.is_empty().await)
                && log.save_rules(&who.id, 0, tick.to_string()).await.is_ok()
            {
                saved = fired;
            }
            match change {
                Some(Ownership::Gained(0, resume)) => {
                    saved = resume.rules.and_then(|tick| tick.parse().ok());
                    held = saved.max(Some(ago(LONGEST_GAP)));
                }
                Some(Ownership::Lost(0, _)) => held = None,
                _ => {}
            }
        }
    }

    fn go_alone(&self, error: LogError) {
        if self.turn.borrow().is_none() {
            self.set_turn(Some(ago(NOTICE)));
            let source = self.outbox.label().to_owned();
            self.troubles.log(move |_| {
                tracing::warn!(source, %error, "no leader can be chosen, so each replica fires")
            });
        }
    }

    fn set_turn(&self, turn: Turn) {
        self.turn.send_if_modified(|own| std::mem::replace(own, turn) != turn);
    }
}

fn ago(time: Duration) -> Timestamp {
    Timestamp::now().checked_sub(time).unwrap_or(Timestamp::MIN)
}
