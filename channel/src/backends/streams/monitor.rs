//! What is known to be wrong with a log. Its parts report here, and its upkeep decides its health.

use std::collections::BTreeMap;
use std::sync::atomic::AtomicBool;

use parking_lot::Mutex;
use tokio::sync::{Notify, watch};

use crate::{Health, LogError, Warning};

#[derive(Debug)]
pub(super) struct Monitor {
    channel: String,
    /// It is `None` until the first try to open the log has ended.
    pub health: watch::Sender<Option<Health>>,
    warnings: Mutex<BTreeMap<String, Warning>>,
    /// It is notified of every failed request, so that the health is checked at once.
    pub suspicion: Notify,
    /// Whether the server had no room for the last write of state.
    pub is_server_full: AtomicBool,
}

impl Monitor {
    pub fn new(channel: &str) -> Self {
        let (health, warnings, suspicion, is_server_full) = Default::default();
        Self { channel: channel.to_owned(), health, warnings, suspicion, is_server_full }
    }

    /// A log that has to be reopened stays so.
    pub fn set_health(&self, health: Health) {
        self.health.send_if_modified(|current| {
            if matches!(current, Some(Health::NeedsReopen(_))) || current.as_ref() == Some(&health)
            {
                return false;
            }
            match (&*current, &health) {
                (None | Some(Health::Good), Health::Unavailable(error)) => {
                    tracing::warn!(channel = self.channel, %error, "its server is unavailable");
                }
                (Some(_), Health::Good) => {
                    tracing::info!(channel = self.channel, "its server is back")
                }
                _ => {}
            }
            *current = Some(health);
            true
        });
    }

    /// Passes a result on, and has the health checked if it is an error.
    pub fn observe<T>(&self, result: Result<T, LogError>) -> Result<T, LogError> {
        result.inspect_err(|_| self.suspicion.notify_one())
    }

    /// Sets or clears the warning about that subject.
    pub fn warn(&self, subject: &str, warning: Option<Warning>) {
        let mut warnings = self.warnings.lock();
        match warning {
            None => drop(warnings.remove(subject)),
            Some(warning) => {
                if warnings.insert(subject.to_owned(), warning.clone()).is_none() {
                    tracing::warn!(channel = self.channel, "{warning}");
                }
            }
        }
    }

    pub fn warnings(&self) -> Vec<Warning> {
        self.warnings.lock().values().cloned().collect()
    }
}
