//! The thread that owns sled and writes dead letters.

use std::io;
use std::path::Path;
use std::sync::Arc;

use jiff::Timestamp;
use leat_platform::files::create_private_dir;
use leat_platform::{Batch, Database};
use tokio::sync::{mpsc, oneshot};

use super::Shared;
use super::damage::DAMAGED;
use super::dead_letters::{Queue, QueueWriter};
use super::segment_writer::SegmentWriter;
use super::stored_states::StoredStates;
use crate::local::Limits;
use crate::local::subscriber_states::SubscriberStates;
use crate::{
    AppendError, Checkpoint, DeadLetter, Fate, LogError, Offset, Ownership, Parked, SubscriberId,
    SubscriberSpec,
};

pub(super) const STATE: &str = "state";

pub(super) enum StateJob {
    Inspect(Box<dyn FnOnce(&SubscriberStates) + Send>),
    /// With where to start, unless at the end.
    Subscribe(
        SubscriberSpec,
        Option<Offset>,
        oneshot::Sender<Result<mpsc::Receiver<Ownership>, LogError>>,
    ),
    Change(Change, oneshot::Sender<Result<(), LogError>>),
    DeadLetter(DeadLetter, oneshot::Sender<Result<(), AppendError>>),
    /// See [`QueueWriter::erase`].
    Erase(u64, oneshot::Sender<Result<Option<u64>, LogError>>),
}

#[derive(Debug)]
pub(super) enum Change {
    Unsubscribe(SubscriberId),
    UnsubscribeAll,
    Checkpoint(Vec<Checkpoint>),
    Rules(SubscriberId, String),
    Metadata(String, Option<String>),
    Park(SubscriberId, Offset, Parked),
    RecordFates(Vec<(Option<u64>, Fate)>),
}

/// Tells a caller how the commit went.
type Answer = Box<dyn FnOnce(Result<(), LogError>)>;

#[derive(Debug)]
pub(super) struct StateWriter {
    database: Database,
    accounts: StoredStates,
    /// Whether the hold that was last published may be out of date.
    hold_moved: bool,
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
        // An earlier state may lack a subscriber or a filter, and so pass over events.
        if database.is_rolled_back()? {
            database = Database::new(path.clone());
            create_private_dir(&folder.join(DAMAGED))?;
            std::fs::rename(
                &path,
                folder.join(DAMAGED).join(format!("{STATE}-{}", Timestamp::now().as_millisecond())),
            )?;
        }
        let mut accounts = StoredStates::load(&mut database, has_events)?;
        if accounts.are_lost() {
            tracing::error!(
                state = %path.display(),
                "progress is missing or damaged, so every kept event is routed again"
            );
        }
        // Also syncs what a killed process left readable but not durable.
        accounts.save(&mut database, Batch::default())?;
        *shared.hold.lock() = accounts.ledger.hold().into();
        let letters = QueueWriter::load(&mut database, letters, limits)?;
        Ok(Self { database, accounts, hold_moved: false, letters, shared })
    }

    pub fn dead_letters(&self) -> Arc<Queue> {
        self.letters.queue.clone()
    }

    pub fn horizon(&self) -> Offset {
        self.accounts.ledger.horizon()
    }

    pub fn run(&mut self, jobs: Vec<StateJob>) {
        let mut answers: Vec<Answer> = Vec::with_capacity(jobs.len());
        let mut erasures = Vec::new();

        for job in jobs {
            answers.push(match job {
                StateJob::Inspect(look) => {
                    look(&self.accounts.ledger);
                    continue;
                }
                StateJob::Erase(from, done) => {
                    erasures.push((from, done));
                    continue;
                }
                StateJob::Subscribe(mut who, start, done) => {
                    let (id, end) = (who.id.clone(), *self.shared.end.borrow());
                    let mut start = start.map_or(end, |start| start.min(end));
                    if self.accounts.are_lost() {
                        // It may well be an old subscriber, so it does not start as a new one.
                        (start, who.rules) = (0, None);
                    }
                    let ownership = self.accounts.ledger.subscribe(who, start);
                    self.accounts.note_subscriber(&id);
                    self.hold_moved = true;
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
        // What gets parked was in flight or unread, so the hold covers it already.
        self.hold_moved |= !matches!(
            change,
            Change::Park(..) | Change::Rules(..) | Change::Metadata(..) | Change::RecordFates(_)
        );
        match change {
            Change::Unsubscribe(id) => self.accounts.unsubscribe(&id),
            Change::UnsubscribeAll => {
                let ids: Vec<_> = self.accounts.ledger.accounts.keys().cloned().collect();
                ids.iter().for_each(|id| self.accounts.unsubscribe(id));
                let keys: Vec<_> = self.accounts.ledger.metadata.keys().cloned().collect();
                keys.into_iter().for_each(|key| self.accounts.set_metadata(key, None));
            }
            Change::Checkpoint(all) => self.accounts.checkpoint(all),
            Change::Rules(id, rules) => self.accounts.set_rules(id, rules),
            Change::Metadata(key, text) => self.accounts.set_metadata(key, text),
            Change::Park(id, offset, parked) => self.accounts.park(id, offset, parked),
            Change::RecordFates(closures) => {
                for (number, closure) in closures {
                    number.inspect(|number| self.letters.remove(*number, &closure.burial));
                    self.accounts.record_fates(closure);
                }
            }
        }
    }

    fn commit(&mut self) -> Result<(), LogError> {
        if !self.letters.is_saved() || !self.accounts.is_saved() {
            self.letters.commit(&mut self.database, |database, batch| {
                self.accounts.save(database, batch)
            })?;
        }
        if std::mem::take(&mut self.hold_moved) {
            *self.shared.hold.lock() = self.accounts.ledger.hold().into();
        }
        Ok(())
    }
}

impl std::fmt::Debug for StateJob {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str("StateJob")
    }
}
