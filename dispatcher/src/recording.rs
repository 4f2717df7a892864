//! Decides which attempts are recorded.

use std::sync::Arc;
use std::time::Duration;

use jiff::Timestamp;
use leat_channel::{Failure, Parked, Record};

use crate::deliverer::Deliverer;
use crate::{Attempt, AttemptKind, AttemptOutcome, Outcome};

/// A record that an attempt is for, with its retry state if it has failed before.
pub(crate) type Tried<'a> = (&'a Record, Option<&'a Parked>);

impl Deliverer {
    /// Whether an attempt can leave a record although the subscriber keeps no history. A first one that succeeds never does.
    pub fn is_notable(&self, tried: &[Tried<'_>], outcome: &Outcome) -> bool {
        match self.kind {
            AttemptKind::Delivery => {
                matches!(outcome, Outcome::Accepted(_))
                    && tried
                        .iter()
                        .any(|(_, failed)| failed.is_some_and(|failed| failed.attempts > 0))
            }
            AttemptKind::Redrive => matches!(outcome, Outcome::Failed(..)),
            AttemptKind::Replay => false,
        }
    }

    /// `status` is that of the sink's answer, or zero if there was none.
    pub async fn record(
        &self,
        tried: &[Tried<'_>],
        (outcome, status): (&Outcome, u16),
        took: Duration,
        is_in_history: bool,
    ) {
        let (result, failure) = match outcome {
            Outcome::Accepted(_) => (AttemptOutcome::Delivered, None),
            Outcome::Dropped(_) => (AttemptOutcome::Dropped, None),
            Outcome::Failed(failure, _) => {
                (AttemptOutcome::Failed, Some(Arc::new(failure.clone())))
            }
            Outcome::Unavailable(_) => return,
        };
        let Some(store) = &self.subscriber.storage.attempts else { return };
        let at = Timestamp::now().checked_sub(took).unwrap_or_default();
        let created = self.subscriber.current().route.controls.created;
        let attempt = |(record, failed): &Tried<'_>| {
            let before = failed.map(|failed| {
                Arc::new(Failure { response: String::new(), ..Failure::clone(&failed.failure) })
            });
            let attempt = Attempt {
                subscriber: self.subscriber.id.clone(),
                created,
                position: self.position(record.offset),
                stored_at: record.stored_at,
                at,
                microseconds: took.as_micros() as u64,
                number: failed.map_or(0, |failed| failed.attempts).saturating_add(1),
                kind: self.kind,
                outcome: result,
                status: failure
                    .as_ref()
                    .map_or(Some(status).filter(|status| *status > 0), |failure| failure.status),
                failure: failure.clone().or(before),
                is_in_history,
            };
            (attempt, record.event.clone())
        };
        let notable =
            tried.iter().filter(|one| is_in_history || self.is_notable(&[**one], outcome));
        store.record(notable.map(attempt).collect()).await;
    }
}
