//! A PullSink, where deliveries and consumers meet. A delivery offers its event, a consumer leases it,
//! and the consumer's answer is the outcome of the attempt. Nothing is stored here.

use std::collections::{BTreeMap, HashMap};
use std::pin::pin;
use std::time::Duration;

use async_trait::async_trait;
use leat_channel::Failure;
use leat_dispatcher::{Outcome, Request, Retryability, Target};
use leat_event::Event;
use parking_lot::Mutex;
use tokio::sync::{Notify, watch};
use tokio::time::{Instant, sleep, sleep_until, timeout_at};
use tokio_util::sync::CancellationToken;
use uuid::Uuid;

/// Without a request or a lease for this long, the consumers count as gone.
const ABSENCE: Duration = Duration::from_secs(10);
/// Deliveries that have waited offer their events one by one, so a consumer gives them this long.
const LINGER: Duration = Duration::from_millis(2);
const MAX_BYTES: usize = 4 * 1024 * 1024;
const NOBODY: &str = "no consumer asks its PullSink for events; start one, such as `leat pull`";

#[derive(Debug, Default)]
pub struct PullSink {
    state: Mutex<State>,
    offered: Notify,
    asked: Notify,
}

#[derive(Debug, Default)]
struct State {
    /// The offers by their numbers, which give their order.
    offers: BTreeMap<u64, (Event, Uuid, watch::Sender<Standing>)>,
    leases: HashMap<Uuid, watch::Sender<Standing>>,
    next_number: u64,
    /// A consumer is known to be there until then.
    present_until: Option<Instant>,
    polls: usize,
}

#[derive(Debug, Clone)]
enum Standing {
    Offered,
    LeasedUntil(Instant),
    Acknowledged,
    Refused(String, Retryability),
}

pub(crate) struct Leased {
    pub receipt: Uuid,
    pub event: Event,
}

/// What a consumer says of an event that it has leased.
#[derive(Debug, Clone)]
pub(crate) enum Answer {
    Acknowledge,
    Refuse { reason: String, is_retryable: bool },
    Extend(Duration),
}

/// Withdraws an offer or a lease, however its delivery ends.
struct Offer<'a> {
    sink: &'a PullSink,
    number: u64,
    receipt: Uuid,
}

/// Counts a consumer as there, however its request ends.
struct Poll<'a>(&'a PullSink);

impl State {
    fn has_consumer(&self) -> bool {
        self.polls > 0
            || !self.leases.is_empty()
            || self.present_until.is_some_and(|until| until > Instant::now())
    }
}

impl PullSink {
    /// Leases up to `max` events, and waits up to `wait` for the first.
    pub(crate) async fn receive(
        &self,
        max: usize,
        wait: Duration,
        lease: Duration,
        gone: &CancellationToken,
    ) -> Vec<Leased> {
        let (_poll, deadline) = (Poll::start(self), Instant::now() + wait.max(10 * LINGER));
        loop {
            let mut offered = pin!(self.offered.notified());
            offered.as_mut().enable();
            if (1..max).contains(&self.state.lock().offers.len()) {
                sleep(LINGER).await;
            }
            let leased = self.lease(max, Instant::now() + lease);
            // An event that is leased to a consumer who has gone would wait out the lease, and spend an attempt.
            let waiting = timeout_at(deadline, gone.run_until_cancelled(offered));
            if !leased.is_empty() || waiting.await.is_err() || gone.is_cancelled() {
                return leased;
            }
        }
    }

    fn lease(&self, max: usize, until: Instant) -> Vec<Leased> {
        let (mut state, mut leased, mut bytes) = (self.state.lock(), Vec::new(), 0);
        while leased.len() < max
            && bytes < MAX_BYTES
            && let Some((_, (event, receipt, standing))) = state.offers.pop_first()
        {
            standing.send_replace(Standing::LeasedUntil(until));
            state.leases.insert(receipt, standing);
            bytes += event.stored_len();
            leased.push(Leased { receipt, event });
        }
        leased
    }

    /// Returns false if the lease has ended.
    pub(crate) fn answer(&self, receipt: Uuid, answer: Answer) -> bool {
        let mut state = self.state.lock();
        state.present_until = Some(Instant::now() + ABSENCE);
        let Some(standing) = state.leases.remove(&receipt) else { return false };
        standing.send_replace(match answer {
            Answer::Acknowledge => Standing::Acknowledged,
            Answer::Refuse { reason, is_retryable: true } => {
                Standing::Refused(reason, Retryability::Retry(None))
            }
            Answer::Refuse { reason, is_retryable: false } => {
                Standing::Refused(reason, Retryability::Permanent)
            }
            Answer::Extend(lease) => {
                state.leases.insert(receipt, standing.clone());
                Standing::LeasedUntil(Instant::now() + lease)
            }
        });
        true
    }

    /// How many events are out on a lease, and how many requests wait for one.
    pub fn activity(&self) -> (usize, usize) {
        let state = self.state.lock();
        (state.leases.len(), state.polls)
    }

    fn offer(&self, event: &Event) -> (Offer<'_>, watch::Receiver<Standing>) {
        let (mut state, (standing, changes)) =
            (self.state.lock(), watch::channel(Standing::Offered));
        let offer = Offer { sink: self, number: state.next_number, receipt: Uuid::new_v4() };
        state.next_number += 1;
        state.offers.insert(offer.number, (event.clone(), offer.receipt, standing));
        self.offered.notify_waiters();
        (offer, changes)
    }

    async fn answer_to(
        &self,
        offer: &Offer<'_>,
        standing: &mut watch::Receiver<Standing>,
    ) -> Outcome {
        loop {
            // The lock keeps an answer from coming between the look and the end of the lease.
            let until = {
                let (mut state, latest) = (self.state.lock(), standing.borrow_and_update().clone());
                match latest {
                    Standing::LeasedUntil(until) if until > Instant::now() => until,
                    Standing::Acknowledged => return Outcome::Accepted(Vec::new()),
                    Standing::Refused(reason, retryability) => {
                        return Outcome::Failed(
                            Failure::quoting("its consumer refused it", &reason),
                            retryability,
                        );
                    }
                    Standing::Offered | Standing::LeasedUntil(_) => {
                        state.leases.remove(&offer.receipt);
                        return Outcome::failed(
                            "",
                            "its lease ran out before its consumer answered",
                            Retryability::Retry(None),
                        );
                    }
                }
            };
            tokio::select! {
                _ = standing.changed() => {}
                () = sleep_until(until) => {}
            }
        }
    }
}

#[async_trait]
impl Target for PullSink {
    async fn deliver(&self, request: Request<'_>) -> Outcome {
        if !self.state.lock().has_consumer() {
            return Outcome::Unavailable(NOBODY.into());
        }
        let (offer, mut standing) = self.offer(request.event);
        loop {
            let taken = request
                .unless_withdrawn(timeout_at(Instant::now() + ABSENCE / 4, standing.changed()))
                .await;
            let mut state = self.state.lock();
            if !state.offers.contains_key(&offer.number) {
                break;
            }
            if taken.is_none() || !state.has_consumer() {
                state.offers.remove(&offer.number);
                return taken
                    .map_or_else(Outcome::withdrawn, |_| Outcome::Unavailable(NOBODY.into()));
            }
        }
        // No answer can come once Leat is stopping, since its listener closes first.
        let answered = request.in_time(self, self.answer_to(&offer, &mut standing));
        tokio::select! {
            biased;
            outcome = answered => outcome,
            () = request.stopping.cancelled() => Outcome::withdrawn(),
        }
    }

    async fn becomes_available(&self) {
        self.asked.notified().await;
    }

    fn address(&self) -> &str {
        ""
    }
}

impl Drop for Offer<'_> {
    fn drop(&mut self) {
        let mut state = self.sink.state.lock();
        state.offers.remove(&self.number);
        state.leases.remove(&self.receipt);
    }
}

impl<'a> Poll<'a> {
    fn start(sink: &'a PullSink) -> Self {
        sink.state.lock().polls += 1;
        sink.asked.notify_waiters();
        Self(sink)
    }
}

impl Drop for Poll<'_> {
    fn drop(&mut self) {
        let mut state = self.0.state.lock();
        (state.polls, state.present_until) = (state.polls - 1, Some(Instant::now() + ABSENCE));
    }
}
