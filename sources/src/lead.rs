//! Leader election for a schedule: the replica that is assigned a topic's only partition fires the
//! ticks.
//!
//! In place of a filter history, the leader's subscriber stores a [`Watermark`] of what was
//! delivered, so the next leader makes up for the ticks that a dead one missed. While Kafka is
//! unavailable no leader can be known, and every replica fires: a tick has the same id wherever it
//! fires, and a duplicate is better than a loss.

use std::sync::Arc;
use std::time::Duration;

use jiff::Timestamp;
use leat_channel::kafka::{self, Spec};
use leat_channel::{Health, Log, LogError, Ownership, Partition, SubscriberSpec};
use leat_platform::LogThrottle;
use serde::{Deserialize, Serialize};
use tokio::sync::{mpsc, watch};
use tokio::time::sleep;
use uuid::Uuid;

use crate::Outbox;

const POLL_INTERVAL: Duration = Duration::from_millis(200);
const REOPEN_DELAY: Duration = Duration::from_secs(1);
/// It takes at most this long to notice that Kafka or the leader is unavailable.
const DETECTION_TIME: Duration = Duration::from_secs(20);

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct ElectionSpec {
    pub topic: Spec,
    pub group: String,
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub(crate) enum Role {
    /// Another replica fires, or none is chosen yet.
    Following,
    /// No leader can be chosen, so this replica fires the ticks after that time.
    Alone(Timestamp),
    /// This replica fires, and goes on from the last leader's watermark.
    Leading(Option<Watermark>),
}

/// Every tick up to `reached` has been fired. This is a stored format.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Watermark {
    pub reached: Timestamp,
    /// A digest of the schedule, since the watermark has to fit in the metadata of a Kafka commit.
    schedule: u64,
}

impl Watermark {
    pub fn new(reached: Timestamp, schedule: &str) -> Self {
        let digest = Uuid::new_v5(&Uuid::NAMESPACE_OID, schedule.as_bytes());
        Self { reached, schedule: digest.as_u64_pair().0 }
    }

    pub fn is_of(&self, schedule: &str) -> bool {
        *self == Self::new(self.reached, schedule)
    }
}

pub(crate) struct Election<'a> {
    outbox: &'a Outbox,
    /// The watermark of the ticks that this replica has put into its outbox.
    reached: watch::Receiver<Option<Watermark>>,
    role: watch::Sender<Role>,
    /// The watermark that is assumed for the leader of a group that this replica has left.
    inherited: Option<Watermark>,
    error_log: LogThrottle,
}

impl<'a> Election<'a> {
    pub fn new(
        outbox: &'a Outbox,
        reached: watch::Receiver<Option<Watermark>>,
        role: watch::Sender<Role>,
    ) -> Self {
        Self { outbox, reached, role, inherited: None, error_log: LogThrottle::default() }
    }

    /// Takes part in the election that `leads` currently names. If it names none, this replica
    /// fires by itself.
    pub async fn run(mut self, mut leads: watch::Receiver<Option<ElectionSpec>>) {
        loop {
            let lead = leads.borrow_and_update().clone();
            self.set_role(lead.as_ref().map_or(Role::Leading(self.inherited), |_| Role::Following));
            tokio::select! {
                Some(()) = self.campaign(lead) => {}
                changed = leads.changed() => if changed.is_err() { return },
            }
            if *self.role.borrow() == Role::Following {
                self.inherited = Some(Watermark::new(ago(DETECTION_TIME), ""));
            }
        }
    }

    /// Stays in the election, reopening its log as needed. Returns only if `lead` is `None`.
    async fn campaign(&self, lead: Option<ElectionSpec>) -> Option<()> {
        let ElectionSpec { topic, group } = lead?;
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

    /// Subscribes to the election's log, and returns when that log needs to be reopened.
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
        let (mut held, mut saved) = (Role::Following, None::<Watermark>);
        loop {
            match log.health() {
                Health::Good => self.set_role(held.clone()),
                Health::Unavailable(error) => self.go_alone(error),
                Health::NeedsReopen(_) => return,
            }
            let change = tokio::select! {
                Some(change) = changes.recv() => Some(change),
                () = sleep(POLL_INTERVAL) => None,
            };
            let is_handing_over = matches!(change, Some(Ownership::Lost(Partition::FIRST, _)));
            if is_handing_over {
                self.set_role(Role::Following);
            }
            let is_newer =
                |mark: &Watermark| saved.is_none_or(|saved| mark.reached > saved.reached);
            let mark = self.reached.borrow().filter(is_newer);
            // The watermark is saved once the outbox is empty, or at a handover: a replica that
            // hands over keeps running, and will deliver what its outbox holds.
            if held != Role::Following
                && let Some(text) = mark.and_then(|mark| serde_json::to_string(&mark).ok())
                && (is_handing_over || self.outbox.is_empty().await)
                && log.save_filter_history(&who.id, Partition::FIRST, text).await.is_ok()
            {
                saved = mark;
            }
            match change {
                Some(Ownership::Gained(Partition::FIRST, resume)) => {
                    saved = resume.filter_history.and_then(|text| serde_json::from_str(&text).ok());
                    let marks = saved.into_iter().chain(self.inherited);
                    held = Role::Leading(marks.max_by_key(|mark| mark.reached));
                }
                Some(Ownership::Lost(Partition::FIRST, _)) => held = Role::Following,
                _ => {}
            }
        }
    }

    fn go_alone(&self, error: LogError) {
        if *self.role.borrow() == Role::Following {
            self.set_role(Role::Alone(ago(DETECTION_TIME)));
            let source = self.outbox.channel.label().to_owned();
            self.error_log.log(move |_| {
                tracing::warn!(source, %error, "no leader can be chosen, so each replica fires")
            });
        }
    }

    fn set_role(&self, role: Role) {
        self.role.send_if_modified(|current| std::mem::replace(current, role) != *current);
    }
}

pub(crate) fn ago(time: Duration) -> Timestamp {
    Timestamp::now().checked_sub(time).unwrap_or(Timestamp::MIN)
}
