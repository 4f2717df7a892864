use std::sync::atomic::{AtomicUsize, Ordering};

use tokio::sync::{Semaphore, SemaphorePermit};

/// Enforces a subscriber's concurrency limit, across its partitions and through changes of the
/// limit.
#[derive(Debug)]
pub(crate) struct Slots {
    free: Semaphore,
    /// How many permits are to be destroyed as they come free, since the limit was lowered.
    surplus: AtomicUsize,
}

impl Slots {
    pub fn new(limit: usize) -> Self {
        Self { free: Semaphore::new(limit), surplus: AtomicUsize::new(0) }
    }

    pub fn change_limit(&self, old: usize, new: usize) {
        self.surplus.fetch_add(old.saturating_sub(new), Ordering::SeqCst);
        self.free.add_permits(new.saturating_sub(old));
    }

    pub fn try_take(&self) -> Option<SemaphorePermit<'_>> {
        std::iter::from_fn(|| self.free.try_acquire().ok())
            .find_map(|slot| self.unless_surplus(slot))
    }

    pub async fn take(&self) -> Option<SemaphorePermit<'_>> {
        loop {
            if let Some(slot) = self.unless_surplus(self.free.acquire().await.ok()?) {
                return Some(slot);
            }
        }
    }

    pub fn are_all_free(&self, limit: usize) -> bool {
        self.free.available_permits() >= limit + self.surplus.load(Ordering::SeqCst)
    }

    fn unless_surplus<'a>(&self, slot: SemaphorePermit<'a>) -> Option<SemaphorePermit<'a>> {
        let less = |surplus: usize| surplus.checked_sub(1);
        if self.surplus.try_update(Ordering::SeqCst, Ordering::SeqCst, less).is_err() {
            return Some(slot);
        }
        slot.forget();
        None
    }
}
