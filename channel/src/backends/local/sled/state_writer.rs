//! The thread that owns the state database and writes dead letters, for all channels. It serves all
//! waiting callers with one commit.

use std::collections::HashMap;
use std::io;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::Ordering;

use jiff::Timestamp;
use leat_platform::files::Files;
use leat_platform::{Database, Stopped, Transaction, Worker};

use super::keys;
use super::layout::{DAMAGED, STATE};
use super::shared::{Shared, Working};
use super::stored_states::StoredStates;
use crate::LogError;
use crate::backends::local::Limits;

/// Tells a caller how the commit went.
type Answer = Box<dyn FnOnce(Result<(), LogError>)>;
type Access<'a, 'b> = Result<(&'a mut Transaction<'b>, &'a mut Working), LogError>;
type Work = Box<dyn for<'a, 'b> FnOnce(Access<'a, 'b>) -> Answer + Send>;

#[derive(Debug)]
pub(super) struct StateWriter(Worker<Task>);

enum Task {
    InTransaction(Job),
    /// This runs between two transactions.
    OnDatabase(Box<dyn FnOnce(&mut Database) + Send>),
}

struct Job {
    channel: Arc<Shared>,
    effect: Effect,
    work: Work,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum Effect {
    /// The work changes nothing, so its result stands even if the commit fails.
    Reads,
    Writes,
    /// The work is the channel's last.
    Closes,
}

impl StateWriter {
    /// Opens the database in the data folder `root`. This blocks.
    pub fn start(files: Arc<dyn Files>, root: &Path, limits: Limits) -> io::Result<Self> {
        let path = root.join(STATE);
        let mut database = Database::on(files.clone(), path.clone());
        // A state that was rolled back is set aside, since it may lack a subscriber or a filter and
        // so skip events.
        if is_damaged(&mut database)? {
            database = Database::on(files, path.clone());
            let aside =
                root.join(format!("{DAMAGED}-{STATE}-{}", Timestamp::now().as_millisecond()));
            tracing::error!(copy = %aside.display(), "the channels' state is damaged, and is set aside");
            std::fs::rename(&path, aside)?;
        }
        let mut thread = Thread { database, path, limits };
        Ok(Self(Worker::spawn("leat-state", move |tasks| thread.serve(tasks))?))
    }

    /// Runs `work` in a transaction, and returns once that is durable. It runs even if the caller is
    /// cancelled.
    pub async fn run<T: Send + 'static>(
        &self,
        channel: &Arc<Shared>,
        effect: Effect,
        work: impl FnOnce(&mut Transaction<'_>, &mut Working) -> io::Result<T> + Send + 'static,
    ) -> Result<T, LogError> {
        let (channel, name) = (channel.clone(), channel.clone());
        let job = |done: tokio::sync::oneshot::Sender<Result<T, LogError>>| {
            let work: Work = Box::new(move |access| {
                let result = access.and_then(|(txn, working)| {
                    let result = work(txn, working).map_err(|cause| failed(&name, &cause));
                    if effect != Effect::Reads {
                        working.failure = working.failure.take().or(result.as_ref().err().cloned());
                    }
                    result
                });
                Box::new(move |saved| {
                    let saved = if effect == Effect::Reads { Ok(()) } else { saved };
                    drop(done.send(result.and_then(|value| saved.map(|()| value))));
                })
            });
            Task::InTransaction(Job { channel, effect, work })
        };
        self.0.ask(job).await?
    }

    /// Runs `work` while no transaction is open. Every channel's state waits meanwhile.
    pub async fn with_database<T: Send + 'static>(
        &self,
        work: impl FnOnce(&mut Database) -> io::Result<T> + Send + 'static,
    ) -> io::Result<T> {
        let task = |done: tokio::sync::oneshot::Sender<_>| {
            Task::OnDatabase(Box::new(move |database| drop(done.send(work(database)))))
        };
        self.0.ask(task).await.map_err(io::Error::other)?
    }

    pub async fn stop(&self) {
        self.0.stop().await;
    }
}

pub(super) fn is_damaged(database: &mut Database) -> io::Result<bool> {
    match database.is_rolled_back() {
        Err(error) if error.kind() == io::ErrorKind::InvalidData => Ok(true),
        other => other,
    }
}

fn failed(channel: &Shared, cause: &io::Error) -> LogError {
    let known = cause.get_ref().and_then(|cause| cause.downcast_ref::<LogError>());
    known.cloned().unwrap_or_else(|| {
        LogError::new(format!("cannot use the state of {}: {cause}; check the disk", channel.name))
    })
}

struct Thread {
    database: Database,
    path: PathBuf,
    limits: Limits,
}

impl Thread {
    fn serve(&mut self, tasks: Vec<Task>) {
        let mut jobs = Vec::with_capacity(tasks.len());
        for task in tasks {
            match task {
                Task::InTransaction(job) => jobs.push(job),
                Task::OnDatabase(work) => work(&mut self.database),
            }
        }
        self.run(jobs);
    }

    fn run(&mut self, jobs: Vec<Job>) {
        let (mut jobs, mut answers, mut changed) = (jobs.into_iter(), Vec::new(), HashMap::new());
        let limits = self.limits;
        let committed = self.database.transact(|txn| {
            for Job { channel, effect, work } in jobs.by_ref() {
                let mut working = channel.working.lock();
                if effect != Effect::Reads || !working.is_loaded {
                    changed.entry(Arc::as_ptr(&channel)).or_insert_with(|| channel.clone());
                }
                let access = prepare(txn, &channel, &mut working);
                let answer = work(access.map(|()| (&mut *txn, &mut *working)));
                channel.is_closed.fetch_or(effect == Effect::Closes, Ordering::Release);
                answers.push((Arc::as_ptr(&channel), answer));
            }
            for channel in changed.values() {
                let Working { states, letters, failure, .. } = &mut *channel.working.lock();
                let written = letters.as_mut().map_or(Ok(()), |letters| letters.write(txn));
                // The rows are saved in any case, since their counts must agree with the indexes.
                let saved = states.save(txn).and(written);
                *failure = failure.take().or(saved.err().map(|cause| failed(channel, &cause)));
            }
        });
        let committed = committed.map_err(|cause| LogError::io("write", &self.path, &cause));
        let results: HashMap<_, _> = changed
            .into_iter()
            .map(|(key, channel)| (key, publish(&channel, committed.clone(), limits)))
            .collect();
        for (key, answer) in answers {
            answer(results.get(&key).cloned().unwrap_or(Ok(())));
        }
        for Job { work, .. } in jobs {
            let error = committed.clone().err().unwrap_or_else(|| Stopped.into());
            work(Err(error.clone()))(Err(error));
        }
    }
}

/// Loads the channel's state, if this is its first job or the first after a failure.
fn prepare(
    txn: &mut Transaction<'_>,
    channel: &Shared,
    working: &mut Working,
) -> Result<(), LogError> {
    if channel.is_closed() {
        return Err(Stopped.into());
    }
    if !working.is_loaded {
        let mut load = || {
            let prefix = keys::of_channel(&channel.name);
            working.states = StoredStates::load(txn, &prefix, channel.event_bytes() > 0)?;
            working.letters.as_mut().map_or(Ok(()), |letters| letters.load(txn))
        };
        let loaded = load().map_err(|cause| failed(channel, &cause));
        (working.is_loaded, working.failure) = (loaded.is_ok(), loaded.err());
    }
    working.failure.clone().map_or(Ok(()), Err)
}

/// Shows a channel's readers what has become durable.
fn publish(
    channel: &Shared,
    committed: Result<(), LogError>,
    limits: Limits,
) -> Result<(), LogError> {
    let Working { states, letters, is_loaded, failure } = &mut *channel.working.lock();
    failure.take().map_or(committed, Err).inspect_err(|_| *is_loaded = false)?;
    {
        let mut published = channel.states.lock();
        for (id, state) in states.states() {
            if published.get(id) != Some(state) {
                published.insert(id.clone(), state.clone());
            }
        }
        if published.len() > states.states().count() {
            *published = states.states().map(|(id, state)| (id.clone(), state.clone())).collect();
        }
    }
    *channel.retained.lock() = states.retained().into();
    // Fates that a migration or a larger quota left must not take the room of events.
    let fate_bytes = states.fate_bytes.min(limits.quota / 10);
    channel.state_bytes.store(states.retry_bytes + fate_bytes, Ordering::Relaxed);
    letters.as_mut().map_or(Ok(()), |letters| letters.publish())
}

impl std::fmt::Debug for Task {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str("Task")
    }
}
