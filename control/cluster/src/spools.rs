//! The sources' spools, in which events wait to enter an outbox. They lie in the store's database, so
//! that a cause and its event become durable together. Only their counts are kept
//! in memory.

use std::collections::{BTreeSet, HashMap};
use std::io;
use std::sync::Arc;

use jiff::Timestamp;
use leat_event::Event;
use leat_platform::{Batch, Database, LogThrottle};
use leat_resources::Object;
use leat_sources::{Loss, SpoolState};
use parking_lot::Mutex;
use tokio::sync::watch;

const STATE: &str = "source/";
const EVENT: &str = "spooled/";
const MAX_MEBIBYTES: u64 = 256;

/// The durable state of each spool, by its source's uid.
pub type Published = Arc<Mutex<HashMap<String, watch::Sender<SpoolState>>>>;

/// The spools as the transactions so far have left them.
#[derive(Debug, Default)]
pub struct Spools {
    pub published: Published,
    unsaved: HashMap<String, SpoolState>,
    /// The events to write at the next commit, by key. `None` removes the event.
    events: Vec<(String, Option<Vec<u8>>)>,
    /// The states and events that a failed commit may have left in the database, which the next commit must
    /// correct.
    doubtful_states: BTreeSet<String>,
    doubtful_events: BTreeSet<String>,
    losses: LogThrottle,
}

impl Spools {
    pub fn load(database: &mut Database) -> io::Result<Self> {
        let spools = Self::default();
        database.scan(STATE.as_bytes(), |uid, json| {
            let state = watch::Sender::new(serde_json::from_slice(json)?);
            spools.published.lock().insert(String::from_utf8_lossy(uid).into(), state);
            Ok(())
        })?;
        Ok(spools)
    }

    pub fn push(&mut self, source: &Object, event: &Event) {
        let (state, size) = (self.change(source), event.stored_len() as u64);
        if state.bytes + size > MAX_MEBIBYTES << 20 {
            let cause = format!(
                "{MAX_MEBIBYTES} MiB of events already waited for room in its outbox; mend its sink"
            );
            return self.lose(source, 1, cause);
        }
        let (key, mut stored) = (event_key(&source.metadata.uid, state.next), Vec::new());
        (state.next, state.bytes) = (state.next + 1, state.bytes + size);
        event.write_stored(&mut stored);
        self.events.push((key, Some(stored)));
    }

    pub fn lose(&mut self, source: &Object, count: u64, cause: String) {
        let state = self.change(source);
        let records = state.loss.as_ref().map_or(0, |loss| loss.records) + count.max(1);
        state.loss = Some(Loss { noticed_at: Timestamp::now(), cause: cause.clone(), records });
        let source = source.key().to_string();
        self.losses.log(move |times| tracing::error!(source, cause, times, "lost an event"));
    }

    pub fn pop(&mut self, source: &Object, count: u64, bytes: u64) {
        let state = self.change(source);
        let numbers = state.first..state.first + count.min(state.waiting());
        (state.first, state.bytes) = (numbers.end, state.bytes.saturating_sub(bytes));
        if state.waiting() == 0 {
            state.bytes = 0;
        }
        self.events.extend(numbers.map(|number| (event_key(&source.metadata.uid, number), None)));
    }

    pub fn is_saved(&self) -> bool {
        self.unsaved.is_empty()
    }

    /// Adds the changes to `batch`, and removes the spools of the sources whose uids are in
    /// `forgotten`.
    pub fn stage(&mut self, batch: &mut Batch, forgotten: &[String]) -> io::Result<()> {
        self.doubtful_events.iter().for_each(|key| batch.remove(key.as_bytes()));
        for (key, stored) in self.events.drain(..) {
            match stored {
                Some(stored) => {
                    batch.insert(key.as_bytes(), stored);
                    self.doubtful_events.insert(key);
                }
                None => batch.remove(key.as_bytes()),
            }
        }
        self.doubtful_states.extend(self.unsaved.keys().cloned());
        for uid in &self.doubtful_states {
            let json = serde_json::to_vec(&self.state(uid).unwrap_or_default())?;
            batch.insert(format!("{STATE}{uid}").into_bytes(), json);
        }
        for (uid, state) in forgotten.iter().filter_map(|uid| Some((uid, self.state(uid)?))) {
            batch.remove(format!("{STATE}{uid}").into_bytes());
            (state.first..state.next).for_each(|n| batch.remove(event_key(uid, n).into_bytes()));
        }
        Ok(())
    }

    /// Shows the new states to readers. Call this after a commit succeeds.
    pub fn publish(&mut self, forgotten: &[String]) {
        let mut published = self.published.lock();
        for (uid, state) in self.unsaved.drain() {
            published.entry(uid).or_default().send_replace(state);
        }
        forgotten.iter().for_each(|uid| drop(published.remove(uid)));
        (self.doubtful_states, self.doubtful_events) = Default::default();
    }

    /// Discards the unsaved changes. Call this after a commit fails.
    pub fn undo(&mut self) {
        (self.unsaved, self.events) = Default::default();
    }

    pub fn state(&self, uid: &str) -> Option<SpoolState> {
        let saved = || Some(self.published.lock().get(uid)?.borrow().clone());
        self.unsaved.get(uid).cloned().or_else(saved)
    }

    pub fn change(&mut self, source: &Object) -> &mut SpoolState {
        let uid = &source.metadata.uid;
        let saved = if self.unsaved.contains_key(uid) { None } else { self.state(uid) };
        self.unsaved.entry(uid.clone()).or_insert(saved.unwrap_or_default())
    }
}

pub(crate) fn event_key(uid: &str, number: u64) -> String {
    format!("{EVENT}{uid}/{number:016x}")
}

#[cfg(test)]
mod tests {
    use leat_event::Draft;
    use leat_resources::Key;
    use leat_resources::kinds::PING_SOURCE;

    use super::*;

    fn source_and_event(size: usize) -> (Object, Event) {
        let mut source = Object::new(&Key::new(&PING_SOURCE, "default", "p"));
        source.metadata.uid = "u".into();
        let mut draft = Draft::new("1", "/s", "t").unwrap();
        draft.data(vec![0; size]);
        (source, draft.finish().unwrap())
    }

    #[test]
    fn what_passes_the_bound_is_counted_as_lost_until_there_is_room_again() {
        let ((source, event), mut spools) = (source_and_event(1000), Spools::default());
        spools.change(&source).bytes = (MAX_MEBIBYTES << 20) - 2500;
        (0..5).for_each(|_| spools.push(&source, &event));
        spools.pop(&source, 1, event.stored_len() as u64);
        spools.push(&source, &event);
        let state = spools.state("u").unwrap();
        let loss = state.loss.clone().unwrap();
        assert_eq!((state.waiting(), loss.records), (2, 3));
        assert!(loss.cause.contains("256 MiB"));
    }

    #[test]
    fn neither_a_failed_commit_nor_a_deleted_source_leaves_anything_behind() {
        let ((source, event), mut spools) = (source_and_event(10), Spools::default());
        let dir = tempfile::tempdir().unwrap();
        let mut database = Database::new(dir.path().into());
        let mut commit = |spools: &mut Spools, forgotten: &[String]| {
            let (mut batch, mut events) = (Batch::default(), 0);
            spools.stage(&mut batch, forgotten).unwrap();
            database.commit(batch).unwrap();
            let count = |_: &[u8], _: &[u8]| {
                events += 1;
                Ok(())
            };
            database.scan(EVENT.as_bytes(), count).unwrap();
            (events, Spools::load(&mut database).unwrap().state("u").map(|state| state.waiting()))
        };
        (0..3).for_each(|_| spools.push(&source, &event));
        commit(&mut spools, &[]);
        spools.undo();
        spools.push(&source, &event);
        assert_eq!(commit(&mut spools, &[]), (1, Some(1)));
        spools.publish(&[]);
        assert_eq!(commit(&mut spools, &["u".into()]), (0, None));
    }
}
