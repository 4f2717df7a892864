//! Deliveries that someone asks for, outside the lanes. Nothing is parked, so a crash ends them.

use std::sync::Arc;

use leat_channel::{Failure, Partition, Record, Stage};
use leat_event::Event;
use tokio::time::sleep;
use tokio_util::sync::CancellationToken;

use crate::attempt::AttemptError;
use crate::delivery::{Deliverer, Next};
use crate::{Order, Subscriber};

impl Subscriber {
    /// How many of them may be under way at once.
    pub fn window(&self) -> usize {
        let route = &self.current().route;
        if route.order == Order::Unordered { route.concurrency } else { 1 }
    }

    /// One attempt. `None` if it was stopped before it was made.
    pub async fn try_once(
        self: &Arc<Self>,
        event: &Event,
        stopping: &CancellationToken,
    ) -> Option<Result<(), Failure>> {
        match self.courier(0, stopping).attempt(event, true).await? {
            Ok(()) => Some(Ok(())),
            Err(AttemptError::Failed(failure, _) | AttemptError::Held(failure)) => {
                Some(Err(failure))
            }
            Err(AttemptError::Reordered) => None,
        }
    }

    /// With waits, retries and dead letters as usual. An error is why it was given up.
    pub async fn deliver_again(
        self: &Arc<Self>,
        partition: Partition,
        record: &Record,
        stopping: &CancellationToken,
    ) -> Option<Result<(), Arc<Failure>>> {
        let (courier, mut parked) =
            (Deliverer { is_patient: true, ..self.courier(partition, stopping) }, None);
        loop {
            let next = courier.advance(record, parked.as_ref()).await?;
            let Some(delay) = next.delay() else {
                let given_up = parked.filter(|own| own.stage != Stage::Subscriber);
                return Some(given_up.map_or(Ok(()), |own| Err(own.failure)));
            };
            if let Next::Park(entry, _) = next {
                parked = Some(entry);
            }
            stopping.run_until_cancelled(sleep(delay)).await?;
        }
    }

    fn courier(self: &Arc<Self>, partition: Partition, stopping: &CancellationToken) -> Deliverer {
        Deliverer {
            subscriber: self.clone(),
            partition,
            stopping: stopping.clone(),
            is_patient: false,
        }
    }
}
