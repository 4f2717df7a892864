//! An operation's answer, as JSON Lines: any number of `item` and `progress`, then `result` or `error`.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use serde::Serialize;
use serde_json::json;
use tokio::sync::mpsc;
use tokio_util::sync::CancellationToken;

use crate::Outcome;

/// The queue is short, since each line may hold a whole event.
const QUEUED_LINES: usize = 8;
pub(crate) const PROGRESS_INTERVAL: Duration = Duration::from_millis(100);

pub(crate) struct Reporter {
    lines: mpsc::Sender<Vec<u8>>,
    last_progress: Mutex<Instant>,
    /// This is cancelled when the client disconnects, the server stops or the tokens are rotated.
    pub cancellation: CancellationToken,
}

impl Reporter {
    pub fn new(cancellation: CancellationToken) -> (Self, mpsc::Receiver<Vec<u8>>) {
        let (lines, receiver) = mpsc::channel(QUEUED_LINES);
        (Self { lines, last_progress: Mutex::new(Instant::now()), cancellation }, receiver)
    }

    pub async fn finish(self, outcome: Outcome) {
        let line = outcome
            .map_or_else(|why| line("error", why.to_string()), |result| line("result", result));
        let _ = self.lines.send(line).await;
    }

    pub(crate) async fn item(&self, item: impl Serialize) {
        let _ = self.lines.send(line("item", item)).await;
    }

    pub(crate) fn progress(&self, done: u64, total: u64) {
        let mut last = self.last_progress.lock();
        if last.elapsed() >= PROGRESS_INTERVAL {
            *last = Instant::now();
            let _ = self
                .lines
                .try_send(line("progress", json!({"done": done.min(total), "total": total})));
        }
    }
}

fn line(name: &str, content: impl Serialize) -> Vec<u8> {
    let mut line = serde_json::to_vec(&BTreeMap::from([(name, content)])).unwrap_or_default();
    line.push(b'\n');
    line
}
