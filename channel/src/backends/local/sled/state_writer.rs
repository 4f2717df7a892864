//! The thread that owns sled and writes dead letters.

use std::io;
use std::path::Path;
use std::sync::Arc;

use jiff::Timestamp;
use leat_platform::files::create_private_dir;
use leat_platform::{Batch, Database};
use tokio::sync::{mpsc, oneshot};

use super::dead_letters::{Queue, QueueWriter};
use super::layout::{DAMAGED, STATE};
use super::segment_writer::SegmentWriter;
use super::shared::Shared;
use super::stored_states::StoredStates;
use crate::backends::local::Limits;
use crate::backends::local::subscriber_states::SubscriberStates;
use crate::{
    AppendError, Checkpoint, DeadLetter, Fate, LogError, Offset, Ownership, Parked, SubscriberId,
    SubscriberSpec,
};

pub(super) enum StateJob {
    Inspect(Box<dyn FnOnce(&SubscriberStates) + Send>),
    /// Adds a subscriber, which starts at the given offset or else at the end.
    Subscribe(
        SubscriberSpec,
        Option<Offset>,
        oneshot::Sender<Result<mpsc::Receiver<Ownership>, LogError>>,
    ),
    Change(Change, oneshot::Sender<Result<(), LogError>>),
    DeadLetter(DeadLetter, oneshot::Sender<Result<(), AppendError>>),
    /// See [`QueueWriter::erase`].
    Erase(Offset, oneshot::Sender<Result<Option<Offset>, LogError>>),
}

#[derive(Debug)]
pub(super) enum Change {
    Unsubscribe(SubscriberId),
    UnsubscribeAll,
    Checkpoint(Vec<Checkpoint>),
    FilterHistory(SubscriberId, String),
    Metadata(String, Option<String>),
    Park(SubscriberId, Offset, Parked),
    RecordFates(Vec<(Option<u64>, Fate)>),
}

/// Tells a caller how the commit went.
type Answer = Box<dyn FnOnce(Result<(), LogError>)>;

#[derive(Debug)]
pub(super) struct StateWriter {
    database: Database,
    stored_states: StoredStates,
    /// Whether `Shared::retained` may be out of date.
    retained_changed: bool,
    letters: QueueWriter,
    shared: Arc<Shared>,
}

impl StateWriter {
    pub fn open(
        folder: &Path,
        has_events: bool,
        letters: SegmentWriter,
        limits: Limits,
        shared: Arc<Shared>,
    ) -> io::Result<Self> {
        let path = folder.join(STATE);
        let mut database = Database::new(path.clone());
        // A state that was rolled back is set aside, since it may lack a subscriber or a filter and
        // so skip events.
        if database.is_rolled_back()? {
            database = Database::new(path.clone());
            create_private_dir(&folder.join(DAMAGED))?;
            std::fs::rename(
                &path,
                folder.join(DAMAGED).join(format!("{STATE}-{}", Timestamp::now().as_millisecond())),
            )?;
        }
        let mut stored_states = StoredStates::load(&mut database, has_events)?;
        if stored_states.are_lost() {
            tracing::error!(
                state = %path.display(),
                "progress is missing or damaged, so every kept event is routed again"
            );
        }
        // This also syncs what a killed process left readable but not durable.
        stored_states.save(&mut database, Batch::default())?;
        *shared.retained.lock() = stored_states.subscribers.retained().into();
        let letters = QueueWriter::load(&mut database, letters, limits)?;
        Ok(Self { database, stored_states, retained_changed: false, letters, shared })
    }

    pub fn dead_letters(&self) -> Arc<Queue> {
        self.letters.queue.clone()
    }

    pub fn first_unseen(&self) -> Offset {
        self.stored_states.subscribers.first_unseen()
    }

    pub fn run(&mut self, jobs: Vec<StateJob>) {
        let mut answers: Vec<Answer> = Vec::with_capacity(jobs.len());
        let mut erasures = Vec::new();

        for job in jobs {
            answers.push(match job {
                StateJob::Inspect(look) => {
                    look(&self.stored_states.subscribers);
                    continue;
                }
                StateJob::Erase(from, done) => {
                    erasures.push((from, done));
                    continue;
                }
                StateJob::Subscribe(mut subscriber, start, done) => {
                    let (id, end) = (subscriber.id.clone(), *self.shared.end.borrow());
                    let mut start = start.map_or(end, |start| start.min(end));
                    if self.stored_states.are_lost() {
                        // The subscriber may have existed before the state was lost, so it starts
                        // from the beginning.
                        (start, subscriber.filter_history) = (Offset::ZERO, None);
                    }
                    let ownership = self.stored_states.subscribers.subscribe(subscriber, start);
                    self.stored_states.note_subscriber(&id);
                    self.retained_changed = true;
                    Box::new(|saved| drop(done.send(saved.map(|()| ownership))))
                }
                StateJob::Change(change, done) => {
                    self.apply(change);
                    Box::new(|saved| drop(done.send(saved)))
                }
                StateJob::DeadLetter(letter, done) => {
                    let staged = self.letters.stage(&letter, &mut self.database);
                    Box::new(|saved| drop(done.send(staged.and(saved.map_err(Into::into)))))
                }
            });
        }
        let saved = self.commit();
        answers.into_iter().for_each(|answer| answer(saved.clone()));
        for (from, done) in erasures {
            drop(done.send(self.letters.erase(from, &mut self.database)));
        }
    }

    fn apply(&mut self, change: Change) {
        // An event that gets parked was in flight or unread, so its offset is retained already.
        self.retained_changed |= !matches!(
            change,
            Change::Park(..)
                | Change::FilterHistory(..)
                | Change::Metadata(..)
                | Change::RecordFates(_)
        );
        match change {
            Change::Unsubscribe(id) => self.stored_states.unsubscribe(&id),
            Change::UnsubscribeAll => {
                let ids: Vec<_> = self.stored_states.subscribers.states.keys().cloned().collect();
                ids.iter().for_each(|id| self.stored_states.unsubscribe(id));
                let keys: Vec<_> =
                    self.stored_states.subscribers.metadata.keys().cloned().collect();
                keys.into_iter().for_each(|key| self.stored_states.set_metadata(key, None));
            }
            Change::Checkpoint(all) => self.stored_states.checkpoint(all),
            Change::FilterHistory(id, filter_history) => {
                self.stored_states.set_filter_history(id, filter_history)
            }
            Change::Metadata(key, text) => self.stored_states.set_metadata(key, text),
            Change::Park(id, offset, parked) => self.stored_states.park(id, offset, parked),
            Change::RecordFates(fates) => {
                for (number, fate) in fates {
                    if let Some(number) = number {
                        self.letters.remove(Offset::new(number), &fate.failed_delivery);
                    }
                    self.stored_states.record_fate(fate);
                }
            }
        }
    }

    fn commit(&mut self) -> Result<(), LogError> {
        if !self.letters.is_saved() || !self.stored_states.is_saved() {
            self.letters.commit(&mut self.database, |database, batch| {
                self.stored_states.save(database, batch)
            })?;
        }
        if std::mem::take(&mut self.retained_changed) {
            *self.shared.retained.lock() = self.stored_states.subscribers.retained().into();
        }
        Ok(())
    }
}

impl std::fmt::Debug for StateJob {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str("StateJob")
    }
}
