//! The state that all of one subscriber's partition dispatchers share.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use http::HeaderValue;
use leat_channel::{Failure, Offset, Parked, Partition, SubscriberId};
use leat_event::Event;
use leat_platform::LogThrottle;
use parking_lot::Mutex;
use tokio::sync::{Semaphore, watch};
use tokio_util::sync::CancellationToken;

use crate::address::Address;
use crate::allowance::Allowance;
use crate::controls::{Breaker, Slots};
use crate::replies::PARKED_REPLY_BYTES;
use crate::{Controls, Pacer, Policy, Schedule, Storage, SubscriberMetrics, Target};

pub const DEFAULT_CONCURRENCY: usize = 64;
/// Whatever fails is tried again sooner than this, so an older error is over.
const ERROR_LIFETIME: Duration = Duration::from_secs(25);

/// Where a subscriber's events go, and how.
#[derive(Debug, Clone)]
pub struct Route {
    pub subscriber: Arc<dyn Target>,
    /// Whether the subscriber's address was given without a path. Knative then adds no slash to it
    /// in `knativeerrordest`.
    pub has_no_path: bool,
    /// Without a reply target, replies are discarded.
    pub reply: Option<Arc<dyn Target>>,
    pub dead_letter_sink: Option<Arc<dyn Target>>,
    pub policy: Policy,
    /// The most deliveries in flight.
    pub concurrency: usize,
    pub order: Order,
    pub controls: Controls,
    /// The value of the `Kn-Namespace` header.
    pub namespace: HeaderValue,
    /// The name by which an EventPolicy knows this sender.
    pub identity: Arc<str>,
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub enum Order {
    #[default]
    Unordered,
    /// Events with the same `partitionkey` are delivered one at a time, as in `Strict`.
    Key,
    /// One event of a partition at a time: the next waits until this one is settled.
    Strict,
}

/// How the last delivery to the subscriber went.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub enum Reachability {
    #[default]
    Untried,
    Reachable,
    Failing(String),
}

#[derive(Debug)]
pub struct Subscriber {
    pub(crate) id: SubscriberId,
    /// Names the subscriber in logs.
    label: String,
    pub(crate) storage: Storage,
    pub(crate) current: watch::Sender<Arc<ActiveRoute>>,
    pub metrics: SubscriberMetrics,
    pub(crate) slots: Slots,
    /// The memory for its events, and that for their replies. With one for both, replies could wait
    /// for memory that their own events hold.
    pub(crate) event_allowance: Arc<Allowance>,
    pub(crate) reply_allowance: Arc<Allowance>,
    pub(crate) reply_budget: Arc<Semaphore>,
    pub(crate) pacer: Pacer,
    pub(crate) breaker: Breaker,
    reachability: Mutex<Reachability>,
    /// When an attempt has last failed, and with which status.
    last_failure: Mutex<Option<(Instant, Option<u16>)>>,
    settled_at_parked_limit: Mutex<Option<u64>>,
    storage_error: Mutex<Option<(Instant, String)>>,
    /// Mirrors `reachability`, so that a success takes no lock.
    pub(crate) reachable: AtomicBool,
    is_waiting: AtomicBool,
    /// Whether an outside endpoint has answered 410, and no route that is paused has come since.
    is_gone: AtomicBool,
    /// Whether the log lacks the fate of some event that was given up.
    pub(crate) has_unnoted: AtomicBool,
    failure_log: LogThrottle,
    recovery_log: LogThrottle,
    dead_letter_log: LogThrottle,
    error_log: LogThrottle,
    loss_log: LogThrottle,
    stall_log: LogThrottle,
}

#[derive(Debug)]
pub(crate) struct ActiveRoute {
    pub route: Route,
    /// This is cancelled when a later route allows fewer attempts, so that those which wait inside
    /// their target come back and wait for their turn again.
    pub tightened: CancellationToken,
    pub subscriber: Address,
    pub reply: Address,
    pub dead_letter_sink: Address,
    /// How many route changes have given one of the three targets another address, or changed the schedule.
    pub moves: u64,
}

impl ActiveRoute {
    /// `before` holds the previous addresses of the subscriber, the reply target and the
    /// dead-letter sink.
    fn new(route: Route, before: [&Address; 3], moves: u64) -> Self {
        Self {
            tightened: CancellationToken::new(),
            subscriber: before[0].then(Some(&*route.subscriber)),
            reply: before[1].then(route.reply.as_deref()),
            dead_letter_sink: before[2].then(route.dead_letter_sink.as_deref()),
            route,
            moves,
        }
    }

    /// Whether the delivery was parked for an address or a schedule that the route no longer has.
    pub fn has_left(&self, parked: &Parked) -> bool {
        let Route { subscriber, reply, controls, .. } = &self.route;
        if parked.is_delayed() {
            return controls
                .schedule
                .as_ref()
                .is_none_or(|schedule| schedule.to_string() != parked.failure.destination);
        }
        // A log may keep only the start of an address, and an unresolved target has none.
        let may_be_it =
            |address: &str| address.is_empty() || address.starts_with(&parked.failure.destination);
        !parked.is_given_up()
            && !reply.iter().chain([subscriber]).any(|target| may_be_it(target.address()))
    }

    fn addresses(&self) -> [&Address; 3] {
        [&self.subscriber, &self.reply, &self.dead_letter_sink]
    }
}

impl Subscriber {
    pub fn new(id: SubscriberId, label: String, storage: Storage, route: Route) -> Arc<Self> {
        Arc::new(Self {
            id,
            label,
            storage,
            slots: Slots::new(route.concurrency),
            event_allowance: Arc::default(),
            reply_allowance: Arc::default(),
            reply_budget: Semaphore::new(PARKED_REPLY_BYTES).into(),
            storage_error: Mutex::default(),
            settled_at_parked_limit: Mutex::default(),
            current: watch::Sender::new(
                ActiveRoute::new(route, [&Address::default(); 3], 0).into(),
            ),
            metrics: SubscriberMetrics::default(),
            pacer: Pacer::default(),
            breaker: Breaker::default(),
            reachability: Mutex::default(),
            last_failure: Mutex::default(),
            reachable: false.into(),
            is_waiting: false.into(),
            is_gone: false.into(),
            has_unnoted: false.into(),
            failure_log: LogThrottle::default(),
            recovery_log: LogThrottle::default(),
            dead_letter_log: LogThrottle::default(),
            error_log: LogThrottle::default(),
            loss_log: LogThrottle::default(),
            stall_log: LogThrottle::default(),
        })
    }

    pub fn id(&self) -> &SubscriberId {
        &self.id
    }

    /// Every attempt from now on follows the new route. Attempts under way at an address that has
    /// changed start again at the new one, and parked retries fall due.
    pub fn set_route(&self, mut route: Route) {
        self.change_route(|current| {
            let is_same = current.subscriber == current.subscriber.then(Some(&*route.subscriber));
            if is_same && route.controls.is_external && !route.controls.is_paused {
                route.controls.is_paused = self.is_gone();
            } else {
                self.is_gone.store(false, Ordering::Relaxed);
            }
            route
        });
    }

    /// Whether the subscriber has paused itself after a 410, and waits for that pause to be stored.
    pub fn is_gone(&self) -> bool {
        self.is_gone.load(Ordering::Relaxed)
    }

    pub(crate) fn note_gone(&self, address: &Address, failure: &Failure) {
        self.change_route(|current| {
            let mut route = current.route.clone();
            if !address.is_retired() && !std::mem::replace(&mut route.controls.is_paused, true) {
                self.is_gone.store(true, Ordering::Relaxed);
            }
            route
        });
        self.note_waiting(format!(
            "{}: {}, which has paused it",
            failure.destination, failure.message
        ));
    }

    fn change_route(&self, change: impl FnOnce(&ActiveRoute) -> Route) {
        // The old addresses are retired and the route is replaced under one lock, so that a task
        // that sees either change also sees the other.
        self.current.send_modify(|current| {
            let mut new = ActiveRoute::new(change(current), current.addresses(), current.moves);
            if new.subscriber != current.subscriber {
                self.set_reachability(Reachability::Untried);
                self.breaker.reset();
            }
            let (before, after) = (&current.route, &new.route);
            self.slots.change_limit(before.concurrency, after.concurrency);
            if after.controls.is_paused && !before.controls.is_paused
                || after.controls.interval > before.controls.interval
                || after.concurrency < before.concurrency
            {
                current.tightened.cancel();
            } else {
                new.tightened = current.tightened.clone();
            }
            let is_rescheduled = after.controls.schedule != before.controls.schedule;
            new.moves += u64::from(is_rescheduled || new.addresses() != current.addresses());
            let both = current.addresses().into_iter().zip(new.addresses());
            both.filter(|(old, new)| old != new).for_each(|(old, _)| old.retire());
            *current = new.into();
        });
    }

    pub fn route(&self) -> Route {
        self.current().route.clone()
    }

    /// Returns the subscriber's address, if its deliveries are ordered and the address is known.
    pub fn ordered_address(&self) -> Option<String> {
        let current = self.current.borrow();
        let address = current.route.subscriber.address();
        (current.route.order != Order::Unordered && !address.is_empty()).then(|| address.to_owned())
    }

    /// Whether events are being held for a sink that is down.
    pub fn is_holding(&self) -> bool {
        self.current().route.controls.holds_when_down && self.breaker.probe_times().is_some()
    }

    /// Returns why the subscriber's deliveries are waiting for a target, if they are.
    pub fn waits_for(&self) -> Option<String> {
        let Reachability::Failing(why) = self.reachability() else { return None };
        self.is_waiting.load(Ordering::Relaxed).then_some(why)
    }

    pub fn waits_for_memory(&self) -> bool {
        self.event_allowance.has_waiters()
    }

    /// Whether any attempt has begun and not ended, or waits for its turn under a rate limit.
    pub fn has_attempts_under_way(&self) -> bool {
        !self.slots.are_all_free(self.current().route.concurrency)
    }

    /// Returns what could not be stored, read or dead-lettered, while that keeps failing.
    pub fn storage_error(&self) -> Option<String> {
        let last = self.storage_error.lock().clone();
        last.filter(|(at, _)| at.elapsed() < ERROR_LIFETIME).map(|(_, error)| error)
    }

    pub fn has_unnoted_dead_letters(&self) -> bool {
        self.has_unnoted.load(Ordering::Relaxed)
    }

    pub fn last_failure(&self) -> Option<Instant> {
        self.last_failure.lock().map(|(at, _)| at)
    }

    /// Whether the last failure had a status that finds fault with the event, and not with the sink or its access.
    pub fn has_refused_an_event(&self) -> bool {
        matches!(*self.last_failure.lock(), Some((_, Some(400 | 413 | 415 | 422))))
    }

    pub fn reachability(&self) -> Reachability {
        self.reachability.lock().clone()
    }

    pub(crate) fn current(&self) -> Arc<ActiveRoute> {
        self.current.borrow().clone()
    }

    pub(crate) async fn rerouted(&self, from: &Arc<ActiveRoute>) {
        let _ = self.current.subscribe().wait_for(|new| !Arc::ptr_eq(new, from)).await;
    }

    pub(crate) fn note_success(&self, delivered: usize) {
        self.metrics.delivered.add(delivered as u64);
        if !self.reachable.load(Ordering::Relaxed)
            && let Reachability::Failing(_) = self.set_reachability(Reachability::Reachable)
        {
            let subscriber = self.label.clone();
            self.recovery_log
                .log(move |times| tracing::info!(subscriber, times, "deliveries succeed again"));
        }
    }

    /// While deliveries fail, the parking of new events must not hide that nothing arrives.
    pub(crate) fn note_delayed(&self) {
        let is_failing = matches!(*self.reachability.lock(), Reachability::Failing(_));
        self.metrics.delayed.add((!is_failing).into());
    }

    pub(crate) fn note_failure(&self, Failure { destination, message, status, .. }: &Failure) {
        self.metrics.failed.add(1);
        *self.last_failure.lock() = Some((Instant::now(), *status));
        self.set_reachability(Reachability::Failing(format!("{destination}: {message}")));
    }

    pub(crate) fn log_failure(&self, event: &Event, attempts: u32, failure: &Failure) {
        let error = format!("{}: {}", failure.destination, failure.message);
        let (subscriber, id) = (self.label.clone(), event.id().into_owned());
        self.failure_log.log(move |times| {
            tracing::warn!(subscriber, id, attempts, error, times, "delivery failed")
        });
    }

    pub(crate) fn note_hold(&self, failure: &Failure) {
        self.note_failure(failure);
        self.note_waiting(format!("{}: {}", failure.destination, failure.message));
    }

    pub(crate) fn note_waiting(&self, why: String) {
        self.set_reachability(Reachability::Failing(why.clone()));
        self.is_waiting.store(true, Ordering::Relaxed);
        let subscriber = self.label.clone();
        self.failure_log.log(move |_| tracing::warn!(subscriber, why, "events are waiting"));
    }

    pub(crate) fn note_dead_letter(&self, event: &Event, parked: &Parked, to: &str) {
        let (subscriber, id, to) = (self.label.clone(), event.id().into_owned(), to.to_owned());
        let (attempts, error) = (parked.attempts, parked.failure.message.clone());
        self.dead_letter_log.log(move |times| {
            tracing::warn!(subscriber, id, attempts, error, to, times, "dead-lettered")
        });
    }

    pub(crate) fn log_error(&self, action: &'static str, error: String) {
        *self.storage_error.lock() = Some((Instant::now(), format!("cannot {action}: {error}")));
        let subscriber = self.label.clone();
        self.error_log.log(move |times| {
            tracing::warn!(subscriber, error, times, "cannot {action}; the event is kept")
        });
    }

    /// Whether new events have had to wait because no more retries can be parked, and no event has
    /// been settled since.
    pub fn is_at_parked_limit(&self) -> bool {
        *self.settled_at_parked_limit.lock() == Some(self.metrics.settled())
    }

    pub(crate) fn note_stall(&self, partition: Partition, parked: usize) {
        // Under a plain delay, the events that are left in the log are not due before the parked ones.
        let is_plain_delay = |schedule: &Schedule| schedule.attribute.is_none();
        if self.current().route.controls.schedule.as_ref().is_some_and(is_plain_delay) {
            return;
        }
        *self.settled_at_parked_limit.lock() = Some(self.metrics.settled());
        let subscriber = self.label.clone();
        self.stall_log.log(move |_| {
            tracing::warn!(
                subscriber,
                partition = partition.get(),
                parked,
                "no more retries can be parked, so new events wait"
            )
        });
    }

    pub(crate) fn note_loss(&self, offset: Offset) {
        let subscriber = self.label.clone();
        self.loss_log.log(move |times| {
            tracing::error!(
                subscriber,
                offset = offset.get(),
                times,
                "an undelivered event is no longer in the log"
            )
        });
    }

    fn set_reachability(&self, new: Reachability) -> Reachability {
        let mut reachability = self.reachability.lock();
        self.is_waiting.store(false, Ordering::Relaxed);
        self.reachable.store(new == Reachability::Reachable, Ordering::Relaxed);
        std::mem::replace(&mut reachability, new)
    }
}
