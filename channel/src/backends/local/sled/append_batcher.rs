//! Collects appends on the runtime, and hands them to the writing thread a group at a time.
//!
//! Waking that thread for each would have it sync after the first few, and waking each producer from
//! there would cost a system call apiece.

use std::io;
use std::sync::Arc;

use leat_platform::vital;
use leat_platform::{Stopped, Worker};
use tokio::sync::{mpsc, oneshot};
use tokio::task::yield_now;

use super::event_writer::Append;
use crate::{AppendError, LogError};

const QUEUE_LEN: usize = 1024;
/// The most times that a batch yields for more appends. Under load, the runtime runs a few dozen
/// tasks each time.
const MAX_ROUNDS: usize = 8;

type Waiting = (Append, oneshot::Sender<Result<(), AppendError>>);

type Results = Vec<Result<(), AppendError>>;

#[derive(Debug)]
pub(super) struct AppendBatcher {
    queue: mpsc::Sender<Waiting>,
    writer: Arc<Worker<(Vec<Append>, oneshot::Sender<Results>)>>,
}

impl AppendBatcher {
    /// `append` runs on the writing thread, and returns a result for each append.
    pub fn start(
        mut append: impl FnMut(Vec<Append>) -> Results + Send + 'static,
    ) -> io::Result<Self> {
        let thread = Arc::new(Worker::spawn("leat-events", move |groups| {
            for (group, done) in groups {
                drop(oneshot::Sender::send(done, append(group)));
            }
        })?);
        let (sender, mut queue) = mpsc::channel::<Waiting>(QUEUE_LEN);
        let writer = Arc::downgrade(&thread);
        vital::spawn(async move {
            let mut group = Vec::new();
            while queue.recv_many(&mut group, QUEUE_LEN).await > 0
                && let Some(writer) = writer.upgrade()
            {
                // Yielding lets requests that have already arrived join the batch. It does not wait
                // for new ones.
                for _ in 0..MAX_ROUNDS {
                    yield_now().await;
                    if queue.is_empty() || group.len() >= QUEUE_LEN {
                        break;
                    }
                    queue.recv_many(&mut group, QUEUE_LEN).await;
                }
                let (appends, callers): (_, Vec<_>) = group.drain(..).unzip();
                let results = writer.ask(|done| (appends, done)).await;
                for (caller, result) in callers.into_iter().zip(results.unwrap_or_default()) {
                    let _ = caller.send(result);
                }
            }
        });
        Ok(Self { queue: sender, writer: thread })
    }

    pub async fn stop(&self) {
        self.writer.stop().await;
    }

    /// Appends the events. Once they are queued, they are written even if the caller is cancelled.
    pub async fn append(&self, append: Append) -> Result<(), AppendError> {
        let (done, result) = oneshot::channel();
        let _ = self.queue.send((append, done)).await;
        result.await.map_err(|_| LogError::from(Stopped))?
    }
}
