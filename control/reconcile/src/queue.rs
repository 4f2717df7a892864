//! The keys that wait to be reconciled. A key is queued at most once, and is never worked on twice
//! at the same time.

use std::collections::{HashMap, HashSet, VecDeque};
use std::sync::Arc;
use std::time::Duration;

use leat_platform::Backoff;
use leat_resources::Key;
use tokio::time::Instant;

#[derive(Debug, Default)]
pub(super) struct Queue {
    order: VecDeque<Arc<Key>>,
    wanted: HashSet<Arc<Key>>,
    running: HashSet<Arc<Key>>,
    retries: HashMap<Arc<Key>, (Instant, Backoff)>,
}

impl Queue {
    pub fn add(&mut self, key: Arc<Key>) {
        if self.wanted.insert(key.clone()) && !self.running.contains(&key) {
            self.order.push_back(key);
        }
    }

    pub fn add_due_retries(&mut self) {
        let due = self
            .retries
            .iter()
            .filter(|(key, (due, _))| *due <= Instant::now() && !self.running.contains(*key));
        for key in due.map(|(key, _)| key.clone()).collect::<Vec<_>>() {
            self.add(key);
        }
    }

    pub fn start(&mut self) -> Option<Arc<Key>> {
        let key = self.order.pop_front()?;
        self.wanted.remove(&key);
        self.running.insert(key.clone());
        Some(key)
    }

    pub fn finish(&mut self, key: Arc<Key>, retry: bool) {
        self.running.remove(&key);
        let earlier = self.retries.remove(&key).map(|(_, backoff)| backoff);
        if retry {
            let mut backoff = earlier.unwrap_or_else(|| {
                Backoff::new(Duration::from_millis(200), Duration::from_secs(10))
            });
            self.retries.insert(key.clone(), (Instant::now() + backoff.next_delay(), backoff));
        }
        if self.wanted.contains(&key) {
            self.order.push_back(key);
        }
    }
}
