//! Shares the memory for deliveries among the subscribers, so that those whose sinks hang cannot take
//! it from the others.
//!
//! A subscriber may hold half as much as is still free. Until its sink has answered, half of the pool
//! does not count as free. One that holds nothing always gets one event, beyond the budget if need be:
//! at once if its sink answers, and otherwise in its turn.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};
use std::time::Duration;

use leat_channel::Record;
use leat_platform::memory::{DELIVERIES, POLL_INTERVAL, Reservation};
use tokio::sync::{Mutex, Notify};
use tokio::time::{Instant, sleep, timeout};

use crate::shared_records::{RecordKey, SharedRecord};

/// An event up to this size takes less than its connection does, and is not counted.
pub(crate) const UNCOUNTED_BYTES: usize = 8 * 1024;
/// A subscriber that gives memory back within this time counts as one whose sink answers.
const PROMPT: Duration = Duration::from_secs(5);
/// The other subscribers may together overdraw the pool by its own size in this time.
const OVERDRAFT_PERIOD: Duration = Duration::from_secs(60);

static OVERDRAFT_TURN: Mutex<()> = Mutex::const_new(());

#[derive(Debug, Default)]
pub(crate) struct Allowance {
    held: AtomicUsize,
    was_prompt: AtomicBool,
    returned: Notify,
    turn: Mutex<()>,
}

#[derive(Debug)]
pub(crate) struct Loan {
    allowance: Arc<Allowance>,
    bytes: usize,
    /// The memory passes to the shared record once there is one.
    memory: Reservation,
    shared: Option<Arc<SharedRecord>>,
    since: Instant,
}

#[derive(Debug, Clone, Copy)]
pub(crate) struct Need {
    pub bytes: usize,
    /// Whether the sink is known to answer.
    pub answers: bool,
    pub record: Option<RecordKey>,
}

/// Where one attempt borrows the memory for its reply, and keeps it until that is forwarded.
#[derive(Debug)]
pub struct ReplyMemory<'a> {
    allowance: &'a Arc<Allowance>,
    loan: parking_lot::Mutex<Option<Box<Loan>>>,
    is_waiting: AtomicBool,
    has_waited: AtomicBool,
}

impl Allowance {
    pub fn has_waiters(&self) -> bool {
        self.turn.try_lock().is_err()
    }

    pub fn try_borrow(self: &Arc<Self>, need: Need) -> Option<Loan> {
        let _turn = self.turn.try_lock().ok()?;
        self.allows(need).then(|| self.lend(need.bytes))
    }

    pub async fn borrow(self: &Arc<Self>, need: Need) -> Loan {
        let _turn = self.turn.lock().await;
        while !self.allows(need) {
            if self.held.load(Ordering::Relaxed) > 0 {
                let _ = timeout(10 * POLL_INTERVAL, self.returned.notified()).await;
                continue;
            }
            let room = async {
                while !self.allows(need) {
                    sleep(10 * POLL_INTERVAL).await;
                }
            };
            let overdraft = async {
                let _turn = OVERDRAFT_TURN.lock().await;
                let share = need.bytes as f64 / DELIVERIES.limit() as f64;
                sleep(OVERDRAFT_PERIOD.mul_f64(share.min(0.1))).await;
            };
            tokio::select! {
                () = room => {}
                () = overdraft => break,
            }
        }
        self.lend(need.bytes)
    }

    /// Lends the bytes, whether or not they are free.
    pub fn lend(self: &Arc<Self>, bytes: usize) -> Loan {
        self.held.fetch_add(bytes, Ordering::Relaxed);
        Loan {
            allowance: self.clone(),
            bytes,
            memory: DELIVERIES.take(bytes),
            shared: None,
            since: Instant::now(),
        }
    }

    fn allows(&self, need: Need) -> bool {
        let answers = need.answers || self.was_prompt.load(Ordering::Relaxed);
        let kept_back = if answers { 0 } else { DELIVERIES.limit() / 2 };
        match self.held.load(Ordering::Relaxed) {
            0 => {
                answers
                    || need.bytes <= DELIVERIES.free()
                    || DELIVERIES.used() == 0
                    || need.record.and_then(RecordKey::find).is_some()
            }
            held => held + need.bytes <= DELIVERIES.free().saturating_sub(kept_back) / 2,
        }
    }
}

impl Loan {
    /// Returns the copy of the record that all its deliveries use.
    pub fn share(&mut self, key: RecordKey, record: Record) -> Record {
        let memory = std::mem::replace(&mut self.memory, DELIVERIES.take(0));
        self.shared.insert(key.share(record, memory)).record.clone()
    }

    fn shrink_to(&mut self, bytes: usize) {
        self.allowance.held.fetch_sub(self.bytes.saturating_sub(bytes), Ordering::Relaxed);
        self.bytes = self.bytes.min(bytes);
        self.memory.shrink_to(bytes);
        self.allowance.returned.notify_one();
    }
}

impl Drop for Loan {
    fn drop(&mut self) {
        self.allowance.was_prompt.store(self.since.elapsed() < PROMPT, Ordering::Relaxed);
        self.shared = None;
        self.shrink_to(0);
    }
}

impl<'a> ReplyMemory<'a> {
    pub(crate) fn new(allowance: &'a Arc<Allowance>) -> Self {
        Self {
            allowance,
            loan: Default::default(),
            is_waiting: false.into(),
            has_waited: false.into(),
        }
    }

    /// Borrows the bytes, unless the attempt has done so already.
    pub(crate) async fn borrow(&self, bytes: usize) {
        if self.loan.lock().is_some() {
            return;
        }
        let need = Need { bytes, answers: true, record: None };
        let mut loan = self.allowance.try_borrow(need);
        if loan.is_none() {
            self.is_waiting.store(true, Ordering::Relaxed);
            loan = Some(self.allowance.borrow(need).await);
            self.is_waiting.store(false, Ordering::Relaxed);
            self.has_waited.store(true, Ordering::Relaxed);
        }
        *self.loan.lock() = loan.map(Box::new);
    }

    /// Gives back what the reply has turned out not to need.
    pub(crate) fn shrink_to(&self, bytes: usize) {
        if let Some(loan) = &mut *self.loan.lock() {
            loan.shrink_to(bytes);
        }
    }

    /// Whether the attempt has waited for memory since the last call. That is not the sink's fault.
    pub(crate) fn take_excuse(&self) -> bool {
        self.has_waited.swap(false, Ordering::Relaxed) || self.is_waiting.load(Ordering::Relaxed)
    }
}
