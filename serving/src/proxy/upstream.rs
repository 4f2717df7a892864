//! An instance in service: its ports, and how busy it is.

use std::io;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Duration;

use super::Endpoint;

const DRAIN_POLL_INTERVAL: Duration = Duration::from_millis(10);

pub(crate) struct Upstream {
    /// The endpoints, each with the port number that the program declares. The main port is first.
    endpoints: Vec<(u16, Arc<Endpoint>)>,
    /// The number of requests in flight. It changes only under the pool's lock.
    busy: AtomicUsize,
}

impl Upstream {
    pub fn new(endpoints: Vec<(u16, Arc<Endpoint>)>) -> Self {
        Self { endpoints, busy: AtomicUsize::new(0) }
    }

    /// Returns the endpoint for a port; `None` stands for the main port. An instance that is being
    /// replaced may lack a newly added port.
    pub fn endpoint(&self, port: Option<u16>) -> io::Result<&Arc<Endpoint>> {
        let found =
            self.endpoints.iter().find(|(number, _)| port.is_none_or(|port| port == *number));
        found
            .map(|(_, endpoint)| endpoint)
            .ok_or_else(|| io::Error::other("no instance has that port yet"))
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
        self.endpoints.iter().for_each(|(_, endpoint)| endpoint.hang_up());
    }

    pub fn close_idle(&self) {
        self.endpoints.iter().for_each(|(_, endpoint)| endpoint.close_idle());
    }
}
