//! Creates the dead-letter topic, writes to it, and prompts Kafka to compact it.

use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use tokio::sync::OnceCell;

use super::topics::Topics;
use super::writer::Writer;
use crate::{AppendError, LogError, Offset};

pub(super) const TOMBSTONE_LIFETIME: Duration = Duration::from_secs(7 * 24 * 3600);
/// Kafka rolls a segment at the first write after this time, and its cleaner can then compact it.
const COMPACTION_LAG: Duration = Duration::from_secs(10);
const ROLL_DELAY: Duration = COMPACTION_LAG.saturating_add(Duration::from_secs(2));
/// A write that fails can take seconds, during which it holds up other deliveries. So the next ones
/// fail at once for this long.
const REFUSAL_LIFETIME: Duration = Duration::from_secs(5);
/// The key of the tombstone that makes Kafka roll a segment. No letter has this key.
const ROLL: &str = "roll";

pub(super) struct LetterTopic {
    topics: Arc<Topics>,
    exists: OnceCell<()>,
    refusal: Mutex<Option<(Instant, LogError)>>,
    /// From this time on, a write makes Kafka roll the segment that holds the last purge.
    roll_due: Mutex<Option<Instant>>,
}

impl LetterTopic {
    pub fn new(topics: Arc<Topics>) -> Self {
        // The process before this one may have been killed just after a purge.
        let roll_due = Mutex::new(Some(Instant::now() + ROLL_DELAY));
        Self { topics, exists: OnceCell::new(), refusal: Mutex::default(), roll_due }
    }

    pub async fn put(
        &self,
        key: &str,
        value: Option<&[u8]>,
        header: Option<(&str, &str)>,
        writer: &Writer,
    ) -> Result<Offset, AppendError> {
        if let Some((_, why)) =
            self.refusal.lock().clone().filter(|(at, _)| at.elapsed() < REFUSAL_LIFETIME)
        {
            return Err(why.into());
        }
        let put = async {
            self.exists.get_or_try_init(|| self.create()).await?;
            let stored = writer.put(self.name(), key, value, header).await;
            if let Err(AppendError::Unavailable(_)) = stored {
                // The topic may have been deleted.
                self.create().await?;
            }
            stored
        };
        put.await.inspect_err(|error| {
            if let AppendError::Unavailable(why) = error {
                *self.refusal.lock() = Some((Instant::now(), why.clone()));
            }
        })
    }

    pub fn note_purge(&self) {
        *self.roll_due.lock() = Some(Instant::now() + ROLL_DELAY);
    }

    /// Writes a tombstone if a purge awaits compaction. Kafka never compacts the active segment,
    /// and rolls it only at a write.
    pub async fn roll_if_due(&self, writer: &Writer) -> Result<(), LogError> {
        let due = *self.roll_due.lock();
        if due.is_none_or(|due| due > Instant::now()) {
            return Ok(());
        }
        if self.topics.is_usable(self.name()).await? {
            let written = writer.put(self.name(), ROLL, None, None).await;
            written.map_err(|error| LogError::new(error.to_string()))?;
        }
        self.roll_due.lock().take_if(|now| Some(*now) == due);
        Ok(())
    }

    async fn create(&self) -> Result<(), LogError> {
        let millis = |time: Duration| time.as_millis().to_string();
        let needed = ("delete.retention.ms", millis(TOMBSTONE_LIFETIME));
        let prompt = [
            needed.clone(),
            ("max.compaction.lag.ms", millis(COMPACTION_LAG)),
            ("file.delete.delay.ms", millis(Duration::from_secs(5))),
        ];
        let Err(error) = self.topics.ensure_compacted(self.name(), &prompt).await else {
            return Ok(());
        };
        // A hosted Kafka may not allow so short a lag, and letters must be stored all the same.
        self.topics.ensure_compacted(self.name(), &[needed]).await?;
        tracing::warn!(
            topic = self.name(),
            %error,
            "purged dead letters may stay long in Kafka's files; lower max.compaction.lag.ms"
        );
        Ok(())
    }

    fn name(&self) -> &str {
        &self.topics.spec.dead_letter_topic
    }
}
