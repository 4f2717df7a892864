//! Redrives and replays, which bypass the partition dispatchers. Nothing is parked in the log, so
//! they do not resume after a crash.

use std::sync::Arc;

use jiff::Timestamp;
use leat_channel::{Failure, Parked, Partition, Record};
use tokio::time::sleep;
use tokio_util::sync::CancellationToken;

use crate::attempt::AttemptError;
use crate::deliverer::Deliverer;
use crate::next::Next;
use crate::replies::Replies;
use crate::{AttemptKind, Order, Subscriber};

impl Subscriber {
    /// How many redeliveries may be under way at once.
    pub fn window(&self) -> usize {
        let route = &self.current().route;
        if route.order == Order::Unordered { route.concurrency } else { 1 }
    }

    /// Makes one attempt. Returns `None` if it was stopped before the attempt was made.
    pub async fn try_once(
        self: &Arc<Self>,
        partition: Partition,
        record: &Record,
        stopping: &CancellationToken,
    ) -> Option<Result<(), Failure>> {
        let deliverer = self.deliverer(AttemptKind::Redrive, partition, stopping);
        match deliverer
            .attempt(&record.event, &[(record, None)], None, &mut Replies::default())
            .await?
        {
            Ok(()) | Err(AttemptError::Dropped(_)) => Some(Ok(())),
            Err(AttemptError::Failed(failure, _) | AttemptError::Held(failure, _)) => {
                Some(Err(failure))
            }
            Err(AttemptError::Rescheduled(_)) => None,
        }
    }

    /// Delivers a record with the usual waits, retries and dead-lettering. An error is the failure
    /// for which the event was given up.
    pub async fn deliver_again(
        self: &Arc<Self>,
        partition: Partition,
        record: &Record,
        stopping: &CancellationToken,
    ) -> Option<Result<(), Arc<Failure>>> {
        let (deliverer, mut parked) =
            (self.deliverer(AttemptKind::Replay, partition, stopping), None);
        let mut replies = Replies::default();
        loop {
            let next = deliverer.advance(record, parked.as_ref(), &mut replies).await?;
            let Some(delay) = next.delay() else {
                let given_up = parked.filter(Parked::is_given_up);
                return Some(given_up.map_or(Ok(()), |parked| Err(parked.failure)));
            };
            if let Next::Park(entry, _) = next {
                parked = Some(entry);
            }
            stopping.run_until_cancelled(sleep(delay)).await?;
        }
    }

    fn deliverer(
        self: &Arc<Self>,
        kind: AttemptKind,
        partition: Partition,
        stopping: &CancellationToken,
    ) -> Deliverer {
        Deliverer {
            subscriber: self.clone(),
            partition,
            started_at: Timestamp::now(),
            stopping: stopping.clone(),
            kind,
        }
    }
}
