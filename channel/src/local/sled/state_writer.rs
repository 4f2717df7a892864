//! The thread that owns sled and writes dead letters.

use std::collections::HashMap;
use std::io;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use leat_platform::{Batch, Database};
use tokio::sync::{mpsc, oneshot};

use super::accounts::Accounts;
use super::segment_writer::SegmentWriter;
use super::{Shared, dead_letters};
use crate::local::Limits;
use crate::{
    AppendError, Checkpoint, DeadLetter, LogError, Offset, Ownership, Parked, SubscriberId,
};

#[derive(Debug)]
pub(super) enum StateJob {
    Subscribe(SubscriberId, oneshot::Sender<Result<mpsc::Receiver<Ownership>, LogError>>),
    Change(Change, oneshot::Sender<Result<(), LogError>>),
    Bury(DeadLetter, oneshot::Sender<Result<(), AppendError>>),
}

#[derive(Debug)]
pub(super) enum Change {
    Unsubscribe(SubscriberId),
    UnsubscribeAll,
    Checkpoint(Vec<Checkpoint>),
    Rules(SubscriberId, String),
    Park(SubscriberId, Offset, Parked),
}

/// Tells a caller how the commit went.
type Answer = Box<dyn FnOnce(Result<(), LogError>)>;

#[derive(Debug)]
pub(super) struct StateWriter {
    path: PathBuf,
    database: Database,
    accounts: Accounts,
    /// Whether the hold that was last published may be out of date.
    hold_moved: bool,
    letters: SegmentWriter,
    limits: Limits,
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
        let path = folder.join("state");
        let mut database = Database::new(path.clone());
        let mut accounts = Accounts::load(&mut database, has_events)?;
        if accounts.are_lost() {
            tracing::error!(
                state = %path.display(),
                "progress is missing or damaged, so every kept event is routed again"
            );
        }
        // Also syncs what a killed process left readable but not durable.
        accounts.save(&mut database, Batch::default())?;
        *shared.hold.lock() = accounts.ledger.hold().into();
        Ok(Self { path, database, accounts, hold_moved: false, letters, limits, shared })
    }

    pub fn horizon(&self) -> Offset {
        self.accounts.ledger.horizon()
    }

    pub fn run(&mut self, jobs: Vec<StateJob>) {
        let mut answers: Vec<Answer> = Vec::with_capacity(jobs.len());
        let mut buried = HashMap::new();
        for job in jobs {
            answers.push(match job {
                StateJob::Subscribe(id, done) => {
                    let start =
                        if self.accounts.are_lost() { 0 } else { *self.shared.end.borrow() };
                    let ownership = self.accounts.ledger.subscribe(&id, start);
                    self.accounts.note_subscriber(&id);
                    self.hold_moved = true;
                    Box::new(|saved| drop(done.send(saved.map(|()| ownership))))
                }
                StateJob::Change(change, done) => {
                    self.apply(change);
                    Box::new(|saved| drop(done.send(saved)))
                }
                StateJob::Bury(letter, done) => {
                    let staged = self.stage(&letter, &mut buried);
                    Box::new(|saved| drop(done.send(staged.and(saved.map_err(Into::into)))))
                }
            });
        }
        let saved = self.commit(buried);
        answers.into_iter().for_each(|answer| answer(saved.clone()));
    }

    fn apply(&mut self, change: Change) {
        // What gets parked was in flight or unread, so the hold covers it already.
        self.hold_moved |= !matches!(change, Change::Park(..) | Change::Rules(..));
        match change {
            Change::Unsubscribe(id) => self.accounts.unsubscribe(&id),
            Change::UnsubscribeAll => {
                let ids: Vec<_> = self.accounts.ledger.accounts.keys().cloned().collect();
                ids.iter().for_each(|id| self.accounts.unsubscribe(id));
            }
            Change::Checkpoint(all) => self.accounts.checkpoint(all),
            Change::Rules(id, rules) => self.accounts.set_rules(id, rules),
            Change::Park(id, offset, parked) => self.accounts.park(id, offset, parked),
        }
    }

    fn stage(
        &mut self,
        letter: &DeadLetter,
        buried: &mut HashMap<Vec<u8>, u64>,
    ) -> Result<(), AppendError> {
        let key = dead_letters::index_key(letter);
        let known = self.database.get(&key).map_err(|e| LogError::io("read", &self.path, &e))?;
        if known.is_none() && !buried.contains_key(&key) {
            let stored = letter.to_stored();
            self.limits.check_dead_letters(self.letters.bytes() + stored.len() as u64)?;
            buried
                .insert(key, self.letters.stage(letter.burial.buried_at, |out| out.extend(stored)));
        }
        Ok(())
    }

    fn commit(&mut self, buried: HashMap<Vec<u8>, u64>) -> Result<(), LogError> {
        // The letter goes first: an index entry without one would make a later burial a loss.
        self.letters.commit()?;
        if !buried.is_empty() || !self.accounts.is_saved() {
            let mut batch = Batch::default();
            buried.into_iter().for_each(|(key, number)| batch.insert(key, &number.to_be_bytes()));
            let saved = self.accounts.save(&mut self.database, batch);
            saved.map_err(|cause| LogError::io("write", &self.path, &cause))?;
        }
        if std::mem::take(&mut self.hold_moved) {
            *self.shared.hold.lock() = self.accounts.ledger.hold().into();
        }
        Ok(())
    }
}
