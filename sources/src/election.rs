//! Leader election for a schedule: the replica that holds the source's lease fires the ticks.
//!
//! The leader leaves a [`Watermark`] of what was delivered as the lease's note, so the next leader
//! makes up for the ticks that a dead one missed. While no holder can be known, every replica
//! fires: a tick has the same id wherever it fires, and a duplicate is better than a loss.

use std::time::Duration;

use jiff::Timestamp;
use leat_channel::{LeaseSpec, Providers};
use leat_platform::{Lease, LeaseError, LeaseState, LogThrottle};
use serde::{Deserialize, Serialize};
use tokio::sync::watch;
use uuid::Uuid;

use crate::Outbox;

const POLL_INTERVAL: Duration = Duration::from_millis(200);
/// It takes at most this long to notice that the lease's server or the leader is unavailable.
const DETECTION_TIME: Duration = Duration::from_secs(20);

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
    /// A digest of the schedule, since the watermark has to fit in a lease's short note.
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
    /// The watermark that is assumed for the holder of a lease that this replica no longer uses.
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

    /// Competes for the lease that `leases` currently names. If it names none, this replica fires
    /// by itself.
    pub async fn run(
        mut self,
        mut leases: watch::Receiver<Option<LeaseSpec>>,
        providers: &Providers,
    ) {
        loop {
            let lease = leases.borrow_and_update().as_ref().and_then(|spec| providers.lease(spec));
            self.set_role(
                lease.as_ref().map_or(Role::Leading(self.inherited), |_| Role::Following),
            );
            tokio::select! {
                Some(()) = self.campaign(lease) => {}
                changed = leases.changed() => if changed.is_err() { return },
            }
            if *self.role.borrow() == Role::Following {
                self.inherited = Some(Watermark::new(ago(DETECTION_TIME), ""));
            }
        }
    }

    /// Follows the lease's state for good. Returns only if there is no lease.
    async fn campaign(&self, lease: Option<Box<dyn Lease>>) -> Option<()> {
        let (mut lease, mut saved) = (lease?, None::<Timestamp>);
        loop {
            let state = lease.renew(POLL_INTERVAL).await;
            let is_handing_over = state == LeaseState::Revoked;
            match state {
                LeaseState::Held { note } => {
                    let left: Option<Watermark> =
                        note.and_then(|text| serde_json::from_str(&text).ok());
                    saved = saved.max(left.map(|mark| mark.reached));
                    let marks = left.into_iter().chain(self.inherited);
                    self.set_role(Role::Leading(marks.max_by_key(|mark| mark.reached)));
                }
                LeaseState::Revoked => self.set_role(Role::Following),
                LeaseState::Standby => {
                    self.set_role(Role::Following);
                    saved = None;
                    continue;
                }
                LeaseState::Unknown(error) => {
                    self.go_alone(error);
                    continue;
                }
            }
            let mark = self.reached.borrow().filter(|mark| Some(mark.reached) > saved);
            // The watermark is saved once no tick would be lost with this replica, or at a handover: a replica
            // that hands over keeps running, and will deliver what its outbox holds.
            if let Some(mark) = mark
                && let Ok(note) = serde_json::to_string(&mark)
                && (is_handing_over || self.outbox.holds_nothing_alone().await)
                && lease.save_note(note).await.is_ok()
            {
                saved = Some(mark.reached);
            }
        }
    }

    fn go_alone(&self, error: LeaseError) {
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
