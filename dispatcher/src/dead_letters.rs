//! Handles an event that could not be delivered: it goes to the dead-letter sink, or failing that
//! to the dead-letter queue.

use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Duration;

use base64::prelude::{BASE64_STANDARD, Engine};
use jiff::Timestamp;
use leat_channel::{
    DeadLetter, FailedDelivery, Failure, Fate, FateKind, FateLookup, Parked, Record, Stage,
};

use crate::deliverer::Deliverer;
use crate::next::Next;
use crate::{Outcome, Route, Subscriber};

/// How often to look again at a dead letter that has nowhere to go, of which there may be thousands.
const POSTPONEMENT: Duration = Duration::from_secs(10);

impl Route {
    pub(crate) fn first_dead_stage(&self) -> Stage {
        match self.dead_letter_sink {
            Some(_) => Stage::DeadLetterSink { attempts: 0 },
            None => Stage::DeadLetterQueue,
        }
    }
}

impl Deliverer {
    /// Dead-letters a record that holds no valid event, or one that the filter or the schedule could not
    /// judge. Such a record is never sent to the subscriber.
    pub(crate) fn give_up_on(&self, defect: &str) -> Next {
        let route = &self.subscriber.current().route;
        let failure = Failure {
            destination: route.subscriber.address().to_owned(),
            status: None,
            message: defect.to_owned(),
            response: BASE64_STANDARD.encode(defect),
        };
        Next::park(route.first_dead_stage(), 0, failure.into(), Duration::ZERO)
    }

    /// An unavailable sink postpones the event instead of holding a slot that others could use.
    pub(crate) async fn to_dead_letter_sink(
        &self,
        record: &Record,
        parked: &Parked,
        spent: u32,
    ) -> Next {
        let move_to = |stage: Stage, failure: Arc<Failure>, delay: Duration| {
            Next::park(stage, parked.attempts, failure, delay)
        };
        let (refusal, retryability) = match self.offer_dead_letter(record, parked).await {
            // A sink that drops the letter does not have it, so the queue keeps it.
            None | Some(Outcome::Dropped(_)) => {
                return move_to(Stage::DeadLetterQueue, parked.failure.clone(), Duration::ZERO);
            }
            Some(Outcome::Accepted(_)) => return Next::Settle,
            Some(Outcome::Unavailable(_)) => return Next::Postpone(POSTPONEMENT),
            Some(Outcome::Failed(refusal, retryability)) => (refusal, retryability),
        };
        let attempts = spent.saturating_add(1);
        match self.subscriber.current().route.policy.delay(attempts, retryability, fastrand::f64())
        {
            Some(delay) => {
                move_to(Stage::DeadLetterSink { attempts }, parked.failure.clone(), delay)
            }
            None => {
                let mut failure = Failure::clone(&parked.failure);
                // The subscriber comes last, since its response is shown after the message.
                let response = BASE64_STANDARD.decode(&refusal.response).unwrap_or_default();
                let response = match String::from_utf8_lossy(&response).trim() {
                    "" => String::new(),
                    text => format!(": {text:.120}"),
                };
                failure.message = format!(
                    "the dead-letter sink: {}{response}; before that, the subscriber: {}",
                    refusal.message, failure.message
                );
                move_to(Stage::DeadLetterQueue, failure.into(), Duration::ZERO)
            }
        }
    }

    /// Makes one attempt at the dead-letter sink. Returns `None` if the route has no such sink.
    async fn offer_dead_letter(&self, record: &Record, parked: &Parked) -> Option<Outcome> {
        let current = self.subscriber.current();
        let sink = current.route.dead_letter_sink.as_deref()?;
        let Failure { destination, status, response, .. } = &*parked.failure;
        let has_no_path =
            current.route.has_no_path && destination == current.route.subscriber.address();
        let destination =
            destination.strip_suffix('/').filter(|_| has_no_path).unwrap_or(destination);
        let letter = (record.event.clone())
            .with_extension("knativeerrordest", destination)
            .with_extension("knativeerrorcode", &status.unwrap_or(500).to_string())
            .with_extension("knativeerrordata", response);
        let sent = sink.deliver(self.request(&current, &letter, Some(record), false));
        let Some(outcome) = current.dead_letter_sink.unless_moved(sink, Duration::ZERO, sent).await
        else {
            return Box::pin(self.offer_dead_letter(record, parked)).await;
        };
        match &outcome {
            Outcome::Dropped(_) => {}
            Outcome::Accepted(_) => {
                self.subscriber.metrics.sent_to_dead_letter_sink.add(1);
                self.subscriber.note_dead_letter(&record.event, parked, sink.address());
                self.record_fate(
                    FateKind::SentToSink,
                    record,
                    parked.attempts,
                    parked.failure.clone(),
                )
                .await;
            }
            Outcome::Unavailable(why) | Outcome::Failed(Failure { message: why, .. }, _) => {
                self.subscriber.log_error("deliver to the dead-letter sink", why.clone());
            }
        }
        Some(outcome)
    }

    /// A fate serves only the trace, so a failure to record it is not retried. That would hold back
    /// events that their sink can take.
    pub(crate) async fn record_fate(
        &self,
        kind: FateKind,
        record: &Record,
        attempts: u32,
        failure: Arc<Failure>,
    ) {
        let fate = Fate::new(kind, self.failed_delivery(record, attempts, failure));
        if let Err(error) =
            self.subscriber.storage.dead_letters.record_fates(vec![(None, fate)]).await
        {
            self.subscriber.has_unnoted.store(true, Ordering::Relaxed);
            self.subscriber.log_error("note a dead letter for its trace", error.to_string());
        }
    }

    fn failed_delivery(
        &self,
        record: &Record,
        attempts: u32,
        failure: Arc<Failure>,
    ) -> FailedDelivery {
        FailedDelivery {
            subscriber: self.subscriber.id.clone(),
            position: self.position(record.offset),
            stored_at: record.stored_at,
            dead_lettered_at: Timestamp::now(),
            attempts,
            failure,
            lacks_data: false,
        }
    }

    /// Whether an earlier run got as far as storing the dead letter, which has since been redriven or
    /// purged.
    async fn has_left_queue(&self, record: &Record, parked: &Parked) -> bool {
        let Subscriber { id, storage, .. } = &*self.subscriber;
        let fate = storage.dead_letters.fate(id, self.position(record.offset), record.stored_at);
        parked.parked_at < self.started_at
            && matches!(fate.await, Ok(FateLookup::Found(fate)) if fate.recorded_at >= parked.parked_at)
    }

    pub(crate) async fn to_queue(&self, record: &Record, parked: &Parked) -> Next {
        if self.has_left_queue(record, parked).await {
            return Next::Settle;
        }
        let failed_delivery = self.failed_delivery(record, parked.attempts, parked.failure.clone());
        let Err(error) = self
            .subscriber
            .storage
            .dead_letters
            .dead_letter(DeadLetter { event: record.event.clone(), failed_delivery })
            .await
        else {
            self.subscriber.metrics.dead_lettered.add(1);
            self.subscriber.note_dead_letter(&record.event, parked, "the built-in queue");
            return Next::Settle;
        };
        // If the queue is full, a dead-letter sink that has since been repaired or added can still
        // take the event.
        if let Some(Outcome::Accepted(_) | Outcome::Dropped(_)) =
            self.offer_dead_letter(record, parked).await
        {
            return Next::Settle;
        }
        self.subscriber.log_error("store a dead letter", error.to_string());
        Next::Postpone(POSTPONEMENT)
    }
}
