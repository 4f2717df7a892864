//! Creates a log's topics, and keeps probing that they exist and Kafka is reachable.

use std::sync::Arc;
use std::time::Duration;

use tokio::sync::watch;
use tokio::time::sleep;

use super::topics::Topics;
use super::writer::Writer;
use crate::LogError;
use crate::backends::kafka::Role;

const PROBE_INTERVAL: Duration = Duration::from_secs(1);
/// A new topic takes a moment to reach every broker.
const CREATION_POLLS: usize = 100;
const CREATION_POLL_INTERVAL: Duration = Duration::from_millis(50);

/// The result of the latest probe, or `None` until the first has ended.
pub(super) type ProbeResult = Option<Result<(), LogError>>;

pub(super) async fn run(
    topics: Arc<Topics>,
    writer: Arc<Writer>,
    probe_result: watch::Sender<ProbeResult>,
) {
    loop {
        let was_good = *probe_result.borrow() == Some(Ok(()));
        let mut result = probe(&topics, &writer).await;
        if result.is_err() && was_good {
            // The probe is repeated, since one slow broker among several is not an outage.
            result = probe(&topics, &writer).await;
        }
        if result.is_ok() {
            topics.errors.forget_error();
        }
        probe_result.send_replace(Some(result));
        sleep(PROBE_INTERVAL).await;
    }
}

async fn probe(topics: &Arc<Topics>, writer: &Writer) -> Result<(), LogError> {
    let mut partitions = Vec::new();
    for topic in &topics.spec.topics {
        let count = partition_count(topics, topic).await?;
        partitions.extend((0..count as i32).filter_map(|number| topics.partition(topic, number)));
    }
    topics.set_partitions(partitions);
    if let Role::Writer(_) = topics.spec.role {
        writer.prepare().await?;
    }
    Ok(())
}

async fn partition_count(topics: &Arc<Topics>, topic: &str) -> Result<usize, LogError> {
    let found = topics.find(topic).await?;
    let missing = || LogError::new(format!("the topic {topic} does not exist; create it"));
    match (found.partitions, &topics.spec.topic_config) {
        (Some(count), _) => return Ok(count),
        (None, _) if !topics.partitions().is_empty() => {
            // Offsets start again in a new topic, so everything known about this one is invalid.
            topics.errors.require_reopen(format!("the topic {topic} was deleted"));
            return Err(missing());
        }
        (None, None) => return Err(missing()),
        (None, Some(config)) => topics.create(topic, config, found.brokers).await?,
    }
    for _ in 0..CREATION_POLLS {
        if let Some(count) = topics.find(topic).await?.partitions {
            return Ok(count);
        }
        sleep(CREATION_POLL_INTERVAL).await;
    }
    Err(missing())
}
