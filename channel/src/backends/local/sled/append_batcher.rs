//! Collects appends on the runtime, and hands them to the writing thread a group at a time.
//!
//! Waking that thread for each would have it sync after the first few, and waking each producer from
//! there would cost a system call apiece.

use std::sync::Arc;

use leat_event::Event;
use leat_platform::vital;
use leat_platform::{Stopped, Worker};
use tokio::sync::{mpsc, oneshot};
use tokio::task::yield_now;

use super::event_writer::{Append, EventJob};
use crate::{AppendError, LogError, Origin};

const QUEUE_LEN: usize = 1024;
/// The most times that a batch yields for more appends. Under load, the runtime runs a few dozen
/// tasks each time.
const MAX_ROUNDS: usize = 8;

type Waiting = (Append, oneshot::Sender<Result<(), AppendError>>);

#[derive(Debug)]
pub(super) struct AppendBatcher(mpsc::Sender<Waiting>);

impl AppendBatcher {
    pub fn start(writer: &Arc<Worker<EventJob>>) -> Self {
        let (sender, mut queue) = mpsc::channel::<Waiting>(QUEUE_LEN);
        let writer = Arc::downgrade(writer);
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
                let results = writer.ask(|done| EventJob::Append(appends, done)).await;
                for (caller, result) in callers.into_iter().zip(results.unwrap_or_default()) {
                    let _ = caller.send(result);
                }
            }
        });
        Self(sender)
    }

    /// Appends the events. Once they are queued, they are written even if the caller is cancelled.
    pub async fn append(&self, events: Vec<Event>, origin: Origin) -> Result<(), AppendError> {
        let (done, result) = oneshot::channel();
        let _ = self.0.send((Append { events, origin }, done)).await;
        result.await.map_err(|_| LogError::from(Stopped))?
    }
}
