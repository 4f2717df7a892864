//! What is wrong at present with a log or a consumer group.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use leat_platform::LogThrottle;
use parking_lot::Mutex;

use crate::{LogError, Warning, WarningKind};

/// How long a failure that is usual during a rebalance or an election has to last.
pub(super) const GRACE: Duration = Duration::from_secs(10);
pub(super) const RETRYING: &str = "Leat keeps trying";

/// Holds at most one warning about each subject.
#[derive(Debug)]
pub(super) struct Warnings {
    /// The topic or the group, for the log.
    owner: String,
    entries: Mutex<BTreeMap<&'static str, Entry>>,
    log: LogThrottle,
}

#[derive(Debug)]
struct Entry {
    warning: Warning,
    from: Instant,
    until: Option<Instant>,
    is_logged: bool,
}

impl Warnings {
    pub fn new(owner: String) -> Self {
        Self { owner, entries: Mutex::default(), log: LogThrottle::default() }
    }

    /// Sets the warning about a subject, or clears it.
    pub fn set(&self, subject: &'static str, warning: Option<Warning>) {
        match warning {
            Some(warning) => self.insert(subject, warning, Duration::ZERO, None),
            None => drop(self.entries.lock().remove(subject)),
        }
    }

    /// Sets a warning that counts only if the subject is not cleared within `delay`.
    pub fn set_after(&self, delay: Duration, subject: &'static str, warning: Warning) {
        self.insert(subject, warning, delay, None);
    }

    /// Sets a warning about something whose end cannot be observed.
    pub fn set_for(&self, lifetime: Duration, subject: &'static str, warning: Warning) {
        self.insert(subject, warning, Duration::ZERO, Some(Instant::now() + lifetime));
    }

    /// Sets or clears a warning by the result of something that is tried until it works.
    pub fn note<T>(&self, subject: &'static str, kind: WarningKind, result: &Result<T, LogError>) {
        match result {
            Ok(_) => self.set(subject, None),
            Err(error) => {
                self.set_after(GRACE, subject, Warning::new(kind, error.to_string(), RETRYING))
            }
        }
    }

    /// Returns the warnings that count, with the blocking ones first, and logs the new ones.
    pub fn list(&self) -> Vec<Warning> {
        let (mut entries, now) = (self.entries.lock(), Instant::now());
        entries.retain(|_, entry| entry.until.is_none_or(|until| until > now));
        let mut all = Vec::new();
        for entry in entries.values_mut().filter(|entry| entry.from <= now) {
            if !std::mem::replace(&mut entry.is_logged, true) {
                let (of, warning) = (self.owner.clone(), entry.warning.to_string());
                self.log.log(move |times| tracing::warn!(of, warning, times, "trouble with Kafka"));
            }
            all.push(entry.warning.clone());
        }
        all.sort_by_key(|warning| warning.kind != WarningKind::Blocking);
        all
    }

    pub fn get(&self, subject: &'static str) -> Option<Warning> {
        Some(self.entries.lock().get(subject)?.warning.clone())
    }

    fn insert(
        &self,
        subject: &'static str,
        warning: Warning,
        delay: Duration,
        until: Option<Instant>,
    ) {
        let (mut entries, mut from) = (self.entries.lock(), Instant::now() + delay);
        let mut is_logged = false;
        if let Some(earlier) = entries.get(subject) {
            (from, is_logged) =
                (from.min(earlier.from), earlier.is_logged && earlier.warning == warning);
        }
        entries.insert(subject, Entry { warning, from, until, is_logged });
        drop(entries);
        self.list();
    }
}
