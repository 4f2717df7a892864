//! The process's memory budget. Each use has a fixed share of it, so that a flood of one kind starves
//! no other. An eighth is left for the allocator and for what is too small to count.

use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Duration;

pub const DEFAULT_BUDGET: usize = 512 * 1024 * 1024;
/// Waiters look again this often. Waking them at each release would cost every event.
pub const POLL_INTERVAL: Duration = Duration::from_millis(10);

static BUDGET: AtomicUsize = AtomicUsize::new(DEFAULT_BUDGET);

/// Requests that are being received, and the events that they become, until those are stored.
pub static BODIES: Pool = Pool::new("bodies", 3);
/// Events that are being delivered, and their replies.
pub static DELIVERIES: Pool = Pool::new("deliveries", 2);
/// Data that is parsed for filters.
pub static PARSING: Pool = Pool::new("parsing", 1);
/// Events that could be read again from their channel.
pub static CACHES: Pool = Pool::new("caches", 1);

pub static POOLS: [&Pool; 4] = [&BODIES, &DELIVERIES, &PARSING, &CACHES];

pub fn set_budget(bytes: usize) {
    BUDGET.store(bytes, Ordering::Relaxed);
}

#[derive(Debug)]
pub struct Pool {
    pub name: &'static str,
    eighths: usize,
    used: AtomicUsize,
}

/// Bytes of a pool, which go back to it when this is dropped.
#[derive(Debug)]
pub struct Reservation {
    pool: &'static Pool,
    bytes: usize,
}

impl Pool {
    const fn new(name: &'static str, eighths: usize) -> Self {
        Self { name, eighths, used: AtomicUsize::new(0) }
    }

    pub fn limit(&self) -> usize {
        BUDGET.load(Ordering::Relaxed) / 8 * self.eighths
    }

    pub fn used(&self) -> usize {
        self.used.load(Ordering::Relaxed)
    }

    pub fn free(&self) -> usize {
        self.limit().saturating_sub(self.used())
    }

    /// Whether over half is in use, so that what is merely convenient should not be kept.
    pub fn is_short(&self) -> bool {
        self.used() > self.limit() / 2
    }

    /// Reserves the bytes, whether or not they are free.
    pub fn take(&'static self, bytes: usize) -> Reservation {
        let mut reservation = Reservation { pool: self, bytes: 0 };
        reservation.set(bytes);
        reservation
    }

    pub fn try_reserve(&'static self, bytes: usize) -> Option<Reservation> {
        let mut reservation = self.take(0);
        reservation.try_grow_to(bytes, self.limit()).then_some(reservation)
    }
}

impl Reservation {
    pub fn bytes(&self) -> usize {
        self.bytes
    }

    /// Changes the size, whether or not the pool has room.
    pub fn set(&mut self, bytes: usize) {
        if bytes != self.bytes {
            self.pool.used.fetch_add(bytes.wrapping_sub(self.bytes), Ordering::Relaxed);
            self.bytes = bytes;
        }
    }

    pub fn shrink_to(&mut self, bytes: usize) {
        self.set(bytes.min(self.bytes));
    }

    /// Grows to `bytes`, if the pool's use then stays within `ceiling`. What could never fit takes
    /// the whole ceiling, once the others use little.
    pub fn try_grow_to(&mut self, bytes: usize, ceiling: usize) -> bool {
        let bytes = bytes.min(ceiling).max(self.bytes);
        let grow = |used: usize| {
            let others = used - self.bytes;
            (others + bytes <= ceiling || others <= ceiling / 8).then_some(others + bytes)
        };
        let fits = bytes == self.bytes
            || self.pool.used.try_update(Ordering::Relaxed, Ordering::Relaxed, grow).is_ok();
        if fits {
            self.bytes = bytes;
        }
        fits
    }

    /// Waits until [`try_grow_to`](Self::try_grow_to) works.
    pub async fn grow_to(&mut self, bytes: usize, ceiling: usize) {
        while !self.try_grow_to(bytes, ceiling) {
            tokio::time::sleep(POLL_INTERVAL).await;
        }
    }
}

impl Drop for Reservation {
    fn drop(&mut self) {
        self.set(0);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_pool_refuses_what_does_not_fit_and_admits_a_giant_only_beside_little() {
        static POOL: Pool = Pool::new("test", 1);
        let limit = POOL.limit();
        let mut first = POOL.try_reserve(limit / 2).unwrap();
        assert!(POOL.try_reserve(limit / 2 + 1).is_none());
        assert_eq!(POOL.used(), limit / 2);
        first.shrink_to(100);
        let giant = POOL.try_reserve(10 * limit).unwrap();
        assert_eq!((giant.bytes(), first.try_grow_to(101, limit)), (limit, false));
        drop((first, giant));
        assert_eq!(POOL.used(), 0);
    }
}
