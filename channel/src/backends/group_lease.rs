//! A lease is a subscriber of a shared log with one partition. The replica that is assigned the
//! partition holds the lease, and the note is stored in place of a filter history.

use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use leat_platform::{Lease, LeaseError, LeaseState};
use tokio::runtime::Handle;
use tokio::sync::{mpsc, oneshot};
use tokio::time::sleep;

use crate::{
    ChannelName, Checkpoint, Health, Log, LogError, Ownership, Partition, Provider, SubscriberSpec,
    WarningKind,
};

const REOPEN_DELAY: Duration = Duration::from_secs(1);
const REJOIN_DELAY: Duration = Duration::from_millis(200);

#[derive(Debug)]
pub(super) struct GroupLease<P: Provider> {
    provider: P,
    spec: P::Spec,
    member: SubscriberSpec,
    log: Option<Arc<dyn Log>>,
    assignments: Option<mpsc::Receiver<Ownership>>,
    /// The state according to the group's last assignment.
    assigned: LeaseState,
    /// The rebalance waits until this is dropped.
    handover: Option<oneshot::Sender<Checkpoint>>,
    /// How long to wait before the next try, after a failure.
    delay: Option<Duration>,
}

impl<P: Provider> GroupLease<P> {
    pub fn new(group: &str, provider: P, spec: P::Spec) -> Self {
        let member = SubscriberSpec::in_group("leader", group.to_owned());
        let assigned = LeaseState::Standby;
        Self {
            provider,
            spec,
            member,
            log: None,
            assignments: None,
            assigned,
            handover: None,
            delay: None,
        }
    }

    /// Opens the log and joins the group, where that is still to be done.
    async fn join(&mut self) -> Result<Arc<dyn Log>, LogError> {
        if let Some(log) = self.log.take_if(|log| matches!(log.health(), Health::NeedsReopen(_))) {
            (self.assignments, self.assigned) = (None, LeaseState::Standby);
            log.close().await;
            self.delay = Some(REOPEN_DELAY);
        }
        if let Some(delay) = self.delay.take() {
            sleep(delay).await;
        }
        let log = match &self.log {
            Some(log) => log.clone(),
            None => {
                let name = ChannelName {
                    plural: "leases".into(),
                    namespace: String::new(),
                    name: String::new(),
                };
                self.provider
                    .open(&name, &self.spec)
                    .await
                    .inspect_err(|_| self.delay = Some(REOPEN_DELAY))?
            }
        };
        self.log = Some(log.clone());
        if self.assignments.is_none() {
            let joined = log.subscribe(&self.member).await;
            self.assignments = Some(joined.inspect_err(|_| self.delay = Some(REJOIN_DELAY))?);
        }
        Ok(log)
    }
}

#[async_trait]
impl<P: Provider> Lease for GroupLease<P> {
    async fn renew(&mut self, wait: Duration) -> LeaseState {
        self.handover = None;
        let log = match self.join().await {
            Ok(log) => log,
            Err(error) => return LeaseState::Unknown(unavailable(error)),
        };
        let change = tokio::select! {
            Some(change) = async { self.assignments.as_mut()?.recv().await } => Some(change),
            () = sleep(wait) => None,
        };
        match change {
            Some(Ownership::Gained(Partition::FIRST, resume)) => {
                self.assigned = LeaseState::Held { note: resume.filter_history };
            }
            Some(Ownership::Lost(Partition::FIRST, handover))
                if self.assigned != LeaseState::Standby =>
            {
                (self.assigned, self.handover) = (LeaseState::Standby, Some(handover));
                return LeaseState::Revoked;
            }
            _ => {}
        }
        let mut warnings =
            log.subscriber_warning(&self.member.id).into_iter().chain(log.warnings());
        match (log.health(), warnings.find(|warning| warning.kind == WarningKind::Blocking)) {
            (Health::Unavailable(error), _) => LeaseState::Unknown(unavailable(error)),
            // What keeps this replica from the lease may keep every other from it too.
            (_, Some(warning)) if self.assigned == LeaseState::Standby => {
                LeaseState::Unknown(LeaseError::Unavailable(warning.to_string()))
            }
            _ => self.assigned.clone(),
        }
    }

    async fn save_note(&mut self, note: String) -> Result<(), LeaseError> {
        let is_holder = self.assigned != LeaseState::Standby || self.handover.is_some();
        let log = self.log.as_ref().filter(|_| is_holder).ok_or(LeaseError::NotHeld)?;
        log.save_filter_history(&self.member.id, Partition::FIRST, note).await.map_err(unavailable)
    }
}

impl<P: Provider> Drop for GroupLease<P> {
    /// Closing the log lets the lease pass on at once, and not only after a timeout.
    fn drop(&mut self) {
        if let Some((log, runtime)) = self.log.take().zip(Handle::try_current().ok()) {
            runtime.spawn(async move { log.close().await });
        }
    }
}

fn unavailable(error: LogError) -> LeaseError {
    LeaseError::Unavailable(error.to_string())
}
