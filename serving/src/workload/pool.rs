//! Assigns requests and deliveries to a workload's instances, and queues those that must wait.

use std::collections::VecDeque;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use parking_lot::Mutex;
use tokio::sync::{Notify, oneshot};

use crate::autoscaler::{Load, Meter};
use crate::proxy::Upstream;

/// The most requests that may queue for one workload. Deliveries are bounded by their subscribers'
/// concurrency limits instead.
const MAX_WAITING: usize = 10_000;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Caller {
    Request,
    /// An event delivery. It can wait, so it loads an instance beyond its target only while
    /// deliveries have less than their share, which is half of the target.
    Delivery,
}

#[derive(Debug, Clone)]
pub(crate) enum Refusal {
    Full,
    Failed(Arc<str>),
}

type Answer = Result<Arc<Upstream>, Refusal>;

pub(crate) struct Pool {
    state: Mutex<State>,
    /// A copy of whether `State::failure` is set, so that choosing among workloads takes no lock.
    has_failed: AtomicBool,
    /// Wakes the supervisor when a caller is queued and no instance is ready.
    pub wanted: Notify,
}

struct State {
    ready: Vec<Arc<Upstream>>,
    /// Where the next search begins, so that instances take turns.
    turn: usize,
    /// The limits and the queues are indexed by [`Caller`].
    limits: [usize; 2],
    queues: [VecDeque<oneshot::Sender<Answer>>; 2],
    /// How many deliveries are in flight.
    deliveries: usize,
    /// Whose turn it is while both requests and deliveries wait.
    first_served: Caller,
    failure: Option<Arc<str>>,
    meter: Meter,
    /// How many requests and deliveries have been answered, and how many of those failed.
    request_counts: (u64, u64),
}

/// A request slot on an instance, or a position in the queue for one.
pub(crate) struct Permit {
    pub pool: Arc<Pool>,
    caller: Caller,
    upstream: Option<Arc<Upstream>>,
    waiting: Option<oneshot::Receiver<Answer>>,
    /// Whether the program failed the request; `None` while that is not known.
    pub failed: Option<bool>,
}

impl Pool {
    pub fn new() -> Arc<Self> {
        let (ready, queues, failure) = Default::default();
        let state = State {
            ready,
            turn: 0,
            limits: [0; 2],
            queues,
            deliveries: 0,
            first_served: Caller::Request,
            failure,
            meter: Meter::new(),
            request_counts: (0, 0),
        };
        Arc::new(Self { state: Mutex::new(state), has_failed: false.into(), wanted: Notify::new() })
    }

    pub async fn permit(
        self: &Arc<Self>,
        caller: Caller,
    ) -> Result<(Permit, Arc<Upstream>), Refusal> {
        let mut permit = self.enter(caller)?;
        if let Some(waiting) = &mut permit.waiting {
            let answer = waiting.await.unwrap_or(Err(Refusal::Full));
            (permit.waiting, permit.upstream) = (None, Some(answer?));
        }
        let upstream = permit.upstream.clone().ok_or(Refusal::Full)?;
        Ok((permit, upstream))
    }

    fn enter(self: &Arc<Self>, caller: Caller) -> Result<Permit, Refusal> {
        let mut state = self.state.lock();
        if let Some(why) = &state.failure {
            return Err(Refusal::Failed(why.clone()));
        }
        let (upstream, mut waiting) = (state.take(caller), None);
        if upstream.is_none() {
            let queue = &mut state.queues[caller as usize];
            // Callers that gave up waiting are removed whenever the queue would have to grow.
            if queue.len() == queue.capacity() || queue.len() == MAX_WAITING {
                queue.retain(|waiter| !waiter.is_closed());
            }
            if caller == Caller::Request && queue.len() >= MAX_WAITING {
                return Err(Refusal::Full);
            }
            let (waiter, answer) = oneshot::channel();
            queue.push_back(waiter);
            waiting = Some(answer);
            if state.ready.is_empty() {
                self.wanted.notify_one();
            }
        }
        state.meter.arrive();
        Ok(Permit { pool: self.clone(), caller, upstream, waiting, failed: None })
    }

    pub fn has_failed(&self) -> bool {
        self.has_failed.load(Ordering::Relaxed)
    }

    /// Sets or clears the workload's failure. While it is set, queued and new callers are refused
    /// at once.
    pub fn set_failure(&self, failure: Option<Arc<str>>) {
        let mut state = self.state.lock();
        self.has_failed.store(failure.is_some(), Ordering::Relaxed);
        if let Some(why) = &failure {
            for waiter in state.queues.iter_mut().flat_map(std::mem::take) {
                let _ = waiter.send(Err(Refusal::Failed(why.clone())));
            }
        }
        state.failure = failure;
    }

    /// Sets how many requests an instance may have in flight before it takes no more requests, and
    /// before it takes no more deliveries.
    pub fn set_limits(&self, limits: [usize; 2]) {
        let mut state = self.state.lock();
        state.limits = limits;
        state.serve_waiting();
    }

    pub fn replace(&self, leaving: Option<Arc<Upstream>>, joining: Option<Arc<Upstream>>) {
        let mut state = self.state.lock();
        state.ready.retain(|upstream| {
            leaving.as_ref().is_none_or(|leaving| !Arc::ptr_eq(upstream, leaving))
        });
        state.ready.extend(joining);
        state.serve_waiting();
    }

    /// Returns how many requests and deliveries are in flight or queued.
    pub fn present(&self) -> usize {
        self.state.lock().meter.present()
    }

    pub fn is_waited_for(&self) -> bool {
        self.state.lock().queues.iter().flatten().any(|waiter| !waiter.is_closed())
    }

    /// Counts a failure that has no permit: a request that timed out in the queue, or an event that
    /// was deferred until it was given up.
    pub fn count_error(&self) {
        let request_counts = &mut self.state.lock().request_counts;
        *request_counts = (request_counts.0 + 1, request_counts.1 + 1);
    }

    pub fn close_idle(&self) {
        self.state.lock().ready.iter().for_each(|upstream| upstream.close_idle());
    }

    pub fn sample(&self) -> Load {
        self.state.lock().meter.sample()
    }

    pub fn request_counts(&self) -> (u64, u64) {
        self.state.lock().request_counts
    }
}

impl State {
    /// Takes a slot on the least busy instance, if that has room.
    fn take(&mut self, caller: Caller) -> Option<Arc<Upstream>> {
        self.turn = (self.turn + 1).checked_rem(self.ready.len())?;
        let (before, after) = self.ready.split_at(self.turn);
        let least = after.iter().chain(before).min_by_key(|upstream| upstream.busy())?;
        let share = (self.limits[Caller::Delivery as usize] / 2).max(1) * self.ready.len();
        let counts_as = if self.deliveries < share { Caller::Request } else { caller };
        (least.busy() < self.limits[counts_as as usize]).then(|| {
            least.occupy();
            self.deliveries += usize::from(caller == Caller::Delivery);
            least.clone()
        })
    }

    fn give_back(&mut self, upstream: &Upstream, caller: Caller) {
        upstream.vacate();
        self.deliveries -= usize::from(caller == Caller::Delivery);
    }

    fn serve_waiting(&mut self) {
        while self.serve_one(self.first_served) || self.serve_one(self.first_served.other()) {}
    }

    fn serve_one(&mut self, caller: Caller) -> bool {
        if !self.queues[caller as usize].is_empty()
            && let Some(upstream) = self.take(caller)
            && let Some(waiter) = self.queues[caller as usize].pop_front()
        {
            match waiter.send(Ok(upstream)) {
                Err(Ok(unwanted)) => self.give_back(&unwanted, caller),
                _ => self.first_served = caller.other(),
            }
            return true;
        }
        false
    }
}

impl Caller {
    fn other(self) -> Self {
        if self == Self::Request { Self::Delivery } else { Self::Request }
    }
}

impl Drop for Permit {
    fn drop(&mut self) {
        // The caller may have been granted a slot just as it gave up waiting.
        let granted = self.waiting.take().and_then(|mut waiting| {
            waiting.close();
            waiting.try_recv().ok()?.ok()
        });
        let mut state = self.pool.state.lock();
        state.meter.leave();
        if let Some(failed) = self.failed {
            state.request_counts =
                (state.request_counts.0 + 1, state.request_counts.1 + u64::from(failed));
        }
        if let Some(upstream) = self.upstream.take().or(granted) {
            state.give_back(&upstream, self.caller);
            state.serve_waiting();
        }
    }
}

#[cfg(test)]
mod tests {
    use futures_util::FutureExt;

    use super::*;

    fn upstream() -> Option<Arc<Upstream>> {
        Some(Arc::new(Upstream::new(Vec::new())))
    }

    #[tokio::test]
    async fn the_queue_is_bounded_and_those_that_give_up_free_their_places() {
        let pool = Pool::new();
        pool.set_limits([1, 1]);
        let mut waiting: Vec<_> =
            (0..MAX_WAITING).map(|_| pool.enter(Caller::Request).ok().unwrap()).collect();
        assert!(matches!(pool.enter(Caller::Request), Err(Refusal::Full)));
        let mut delivery = Box::pin(pool.permit(Caller::Delivery));
        assert!((&mut delivery).now_or_never().is_none());
        waiting.pop();
        waiting.push(pool.enter(Caller::Request).ok().unwrap());

        // The first waiter is granted a slot, and is dropped before it sees that.
        pool.replace(None, upstream());
        drop(waiting);
        let (permit, upstream) = delivery.await.ok().unwrap();
        assert_eq!((upstream.busy(), pool.present()), (1, 1));
        drop(permit);
        assert_eq!((upstream.busy(), pool.present()), (0, 0));
    }

    #[tokio::test]
    async fn deliveries_get_their_share_of_an_instance_that_requests_keep_beyond_its_target() {
        let pool = Pool::new();
        pool.set_limits([usize::MAX, 5]);
        pool.replace(None, upstream());
        let enter = |caller, count| {
            (0..count).map(|_| pool.enter(caller).ok().unwrap()).collect::<Vec<_>>()
        };
        let (_requests, deliveries) = (enter(Caller::Request, 12), enter(Caller::Delivery, 20));
        assert_eq!(deliveries.iter().filter(|permit| permit.upstream.is_some()).count(), 2);
    }

    #[tokio::test]
    async fn requests_and_deliveries_take_turns_at_a_hard_limit() {
        let pool = Pool::new();
        pool.set_limits([1, 1]);
        let callers = [Caller::Request, Caller::Request, Caller::Delivery, Caller::Delivery];
        let mut waiting = Vec::from(callers.map(|caller| pool.enter(caller).ok().unwrap()));
        pool.replace(None, upstream());
        let mut served = Vec::new();
        while let Some(at) =
            waiting.iter().position(|permit| !permit.waiting.as_ref().unwrap().is_empty())
        {
            served.push(waiting.remove(at).caller);
        }
        assert_eq!(served, [Caller::Request, Caller::Delivery, Caller::Request, Caller::Delivery]);
    }
}
