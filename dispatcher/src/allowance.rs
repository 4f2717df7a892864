//! Shares the memory for deliveries among the subscribers, so that those whose sinks hang cannot take
//! it from the others.
//!
//! A subscriber may hold half as much as is still free. One that holds nothing always gets one event,
//! beyond the budget if need be: at once if its sink answers, and otherwise in its turn.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};
use std::time::Duration;

use leat_platform::memory::{DELIVERIES, POLL_INTERVAL, Reservation};
use tokio::sync::{Mutex, Notify};
use tokio::time::{Instant, sleep, timeout};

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
    memory: Reservation,
    since: Instant,
}

/// Where one attempt borrows the memory for its reply, and keeps it until that is forwarded.
#[derive(Debug)]
pub struct ReplyMemory<'a> {
    allowance: &'a Arc<Allowance>,
    loan: parking_lot::Mutex<Option<Box<Loan>>>,
}

impl Allowance {
    /// `answers` says whether the sink is known to answer.
    pub fn try_borrow(self: &Arc<Self>, bytes: usize, answers: bool) -> Option<Loan> {
        let _turn = self.turn.try_lock().ok()?;
        self.allows(bytes, answers).then(|| self.lend(bytes))
    }

    pub async fn borrow(self: &Arc<Self>, bytes: usize, answers: bool) -> Loan {
        let _turn = self.turn.lock().await;
        while !self.allows(bytes, answers) {
            if self.held.load(Ordering::Relaxed) > 0 {
                let _ = timeout(10 * POLL_INTERVAL, self.returned.notified()).await;
                continue;
            }
            let room = async {
                while !self.allows(bytes, answers) {
                    sleep(10 * POLL_INTERVAL).await;
                }
            };
            let overdraft = async {
                let _turn = OVERDRAFT_TURN.lock().await;
                let share = bytes as f64 / DELIVERIES.limit() as f64;
                sleep(OVERDRAFT_PERIOD.mul_f64(share.min(0.1))).await;
            };
            tokio::select! {
                () = room => {}
                () = overdraft => break,
            }
        }
        self.lend(bytes)
    }

    /// Lends the bytes, whether or not they are free.
    pub fn lend(self: &Arc<Self>, bytes: usize) -> Loan {
        self.held.fetch_add(bytes, Ordering::Relaxed);
        Loan { allowance: self.clone(), memory: DELIVERIES.take(bytes), since: Instant::now() }
    }

    fn allows(&self, bytes: usize, answers: bool) -> bool {
        match self.held.load(Ordering::Relaxed) {
            0 => {
                answers
                    || self.was_prompt.load(Ordering::Relaxed)
                    || bytes <= DELIVERIES.free()
                    || DELIVERIES.used() == 0
            }
            held => held + bytes <= DELIVERIES.free() / 2,
        }
    }
}

impl Drop for Loan {
    fn drop(&mut self) {
        let Allowance { held, was_prompt, returned, .. } = &*self.allowance;
        was_prompt.store(self.since.elapsed() < PROMPT, Ordering::Relaxed);
        held.fetch_sub(self.memory.bytes(), Ordering::Relaxed);
        self.memory.set(0);
        returned.notify_one();
    }
}

impl<'a> ReplyMemory<'a> {
    pub(crate) fn new(allowance: &'a Arc<Allowance>) -> Self {
        Self { allowance, loan: Default::default() }
    }

    /// Borrows the bytes, unless the attempt has done so already.
    pub(crate) async fn borrow(&self, bytes: usize) {
        if self.loan.lock().is_none() {
            let loan = self.allowance.borrow(bytes, true).await;
            *self.loan.lock() = Some(loan.into());
        }
    }
}
