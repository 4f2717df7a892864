//! What all of one subscriber's lanes share.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use http::HeaderValue;
use leat_channel::{Log, SubscriberId};
use leat_platform::Repeats;
use parking_lot::Mutex;
use tokio::sync::{Semaphore, watch};

use crate::{Policy, Target};

pub const DEFAULT_CONCURRENCY: usize = 64;

/// Where a subscriber's events go, and how.
#[derive(Debug, Clone)]
pub struct Route {
    pub subscriber: Arc<dyn Target>,
    /// Without one, replies are discarded.
    pub reply: Option<Arc<dyn Target>>,
    pub dead_letter_sink: Option<Arc<dyn Target>>,
    pub policy: Policy,
    /// The most deliveries in flight.
    pub concurrency: usize,
    /// The value of the `Kn-Namespace` header.
    pub namespace: HeaderValue,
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
    pub(crate) label: String,
    pub(crate) log: Arc<dyn Log>,
    pub(crate) current: watch::Sender<Arc<Current>>,
    reachability: Mutex<Reachability>,
    /// Mirrors `reachability`, so that a success takes no lock.
    reachable: AtomicBool,
    failures: Repeats,
    recoveries: Repeats,
    pub(crate) burials: Repeats,
    pub(crate) troubles: Repeats,
}

#[derive(Debug)]
pub(crate) struct Current {
    pub route: Route,
    /// Holds the concurrency across partitions.
    pub slots: Semaphore,
}

impl Current {
    fn new(route: Route) -> Arc<Self> {
        Arc::new(Self { slots: Semaphore::new(route.concurrency), route })
    }
}

impl Subscriber {
    pub fn new(id: SubscriberId, label: String, log: Arc<dyn Log>, route: Route) -> Arc<Self> {
        Arc::new(Self {
            id,
            label,
            log,
            current: watch::Sender::new(Current::new(route)),
            reachability: Mutex::default(),
            reachable: AtomicBool::new(false),
            failures: Repeats::default(),
            recoveries: Repeats::default(),
            burials: Repeats::default(),
            troubles: Repeats::default(),
        })
    }

    pub fn id(&self) -> &SubscriberId {
        &self.id
    }

    /// Every attempt from now on, parked retries included, follows the new route.
    pub fn set_route(&self, route: Route) {
        let new = Current::new(route);
        let old = self.current.send_replace(new.clone());
        if old.route.subscriber.address() != new.route.subscriber.address() {
            self.set_reachability(Reachability::Untried);
        }
    }

    pub fn reachability(&self) -> Reachability {
        self.reachability.lock().clone()
    }

    pub(crate) fn current(&self) -> Arc<Current> {
        self.current.borrow().clone()
    }

    pub(crate) fn note_success(&self) {
        if !self.reachable.load(Ordering::Relaxed)
            && let Reachability::Failing(_) = self.set_reachability(Reachability::Reachable)
            && self.recoveries.note().is_some()
        {
            tracing::info!(subscriber = self.label, "deliveries succeed again");
        }
    }

    /// If it is time to log a failure, returns how many the line stands for.
    pub(crate) fn note_failure(&self, message: &str) -> Option<u64> {
        self.set_reachability(Reachability::Failing(message.to_owned()));
        self.failures.note()
    }

    fn set_reachability(&self, new: Reachability) -> Reachability {
        let mut reachability = self.reachability.lock();
        self.reachable.store(new == Reachability::Reachable, Ordering::Relaxed);
        std::mem::replace(&mut reachability, new)
    }
}
