//! An instance in service: its ports, and how busy it is.

use std::io;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Duration;

use super::Endpoint;

const DRAIN_POLL_INTERVAL: Duration = Duration::from_millis(10);

pub(crate) struct Upstream {
    /// By the program's own numbers for them. The main one is first.
    endpoints: Vec<(u16, Arc<Endpoint>)>,
    /// Requests under way. It changes under its pool's lock.
    busy: AtomicUsize,
}

impl Upstream {
    pub fn new(endpoints: Vec<(u16, Arc<Endpoint>)>) -> Self {
        Self { endpoints, busy: AtomicUsize::new(0) }
    }

    /// `None` stands for the main port. An instance that is being replaced may lack another.
    pub fn endpoint(&self, port: Option<u16>) -> io::Result<&Arc<Endpoint>> {
        let found = self.endpoints.iter().find(|(own, _)| port.is_none_or(|port| port == *own));
        found.map(|(_, own)| own).ok_or_else(|| io::Error::other("no instance has that port yet"))
    }

    pub fn busy(&self) -> usize {
        self.busy.load(Ordering::Relaxed)
    }

    pub fn occupy(&self) {
        self.busy.fetch_add(1, Ordering::Relaxed);
    }

    pub fn vacate(&self) {
        self.busy.fetch_sub(1, Ordering::Relaxed);
    }

    pub async fn drained(&self) {
        while self.busy() > 0 {
            tokio::time::sleep(DRAIN_POLL_INTERVAL).await;
        }
    }

    pub fn hang_up(&self) {
        self.endpoints.iter().for_each(|(_, own)| own.hang_up());
    }

    pub fn close_idle(&self) {
        self.endpoints.iter().for_each(|(_, own)| own.close_idle());
    }
}
