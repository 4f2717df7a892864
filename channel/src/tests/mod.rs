mod contract;
mod faulty_disk;
#[cfg(feature = "kafka")]
mod kafka;
mod power_loss;
#[cfg(feature = "rabbitmq")]
mod rabbitmq;
mod recovery;
mod sharing;
mod sled;
#[cfg(any(feature = "nats", feature = "rabbitmq"))]
mod streams;

use std::sync::Arc;
use std::time::Duration;

use jiff::Timestamp;
use leat_event::{Draft, Event};

use crate::*;

const ROOMY: Limits =
    Limits { quota: 1 << 30, dead_letter_quota: 1 << 20, retention: Duration::from_secs(3600) };

/// `ROUNDS` in the environment asks for a longer run.
pub(crate) fn rounds(usual: u64) -> u64 {
    std::env::var("ROUNDS").map_or(usual, |text| text.parse().unwrap())
}

pub(crate) fn event(number: u64) -> Event {
    let mut draft = Draft::new(&number.to_string(), "/test", "numbered").unwrap();
    draft.data(vec![b'x'; 1000]);
    draft.finish().unwrap()
}

pub(crate) fn channel(name: &str) -> ChannelName {
    ChannelName { plural: "brokers".into(), namespace: "default".into(), name: name.into() }
}

pub(crate) fn at(offset: u64) -> Position {
    Position { partition: Partition::FIRST, offset: Offset::new(offset) }
}

pub(crate) fn numbers(records: &[Record]) -> Vec<u64> {
    records.iter().map(|record| record.event.id().parse().unwrap()).collect()
}

pub(crate) fn parked(attempts: u32) -> Parked {
    let failure = Failure {
        destination: "http://sink/".into(),
        status: Some(503),
        message: "503 Service Unavailable".into(),
        response: "YnVzeQ==".into(),
    };
    let parked_at = Timestamp::from_second(1_800_000_000).unwrap();
    let due = parked_at + Duration::from_secs(5);
    Parked { stage: Stage::Subscriber, attempts, failure: Arc::new(failure), parked_at, due }
}

/// Text that hardly shrinks when it is compressed.
pub(crate) fn noise(length: usize) -> String {
    let mut random = fastrand::Rng::with_seed(1);
    std::iter::repeat_with(|| random.alphanumeric()).take(length).collect()
}

fn letter(number: u64) -> DeadLetter {
    let Parked { failure, parked_at, due, .. } = parked(0);
    let delivery = FailedDelivery {
        subscriber: "a".into(),
        position: at(number),
        stored_at: parked_at,
        dead_lettered_at: due,
        attempts: 4,
        failure,
        lacks_data: false,
    };
    DeadLetter { event: event(number), failed_delivery: delivery }
}

async fn append(log: &dyn Log, numbers: std::ops::Range<u64>) {
    for number in numbers {
        log.append(vec![event(number)], Origin::Producer).await.unwrap();
    }
}

async fn read_all(log: &dyn Log, mut from: Offset) -> Vec<Record> {
    let (mut records, end) = (Vec::new(), log.end(Partition::FIRST).await.unwrap());
    while from < end {
        log.wait_for(at(from.get())).await;
        let page = log.read(at(from.get()), 100).await.unwrap();
        assert!(page.next > from);
        records.extend(page.records);
        from = page.next;
    }
    records
}

/// The group's name includes the log's, since tests may share one Kafka.
fn subscriber_spec(log: &dyn Log, id: &str) -> SubscriberSpec {
    SubscriberSpec::in_group(id, format!("{id}-{}", log_name(log)))
}

async fn resume(log: &dyn Log, id: &str) -> ResumeState {
    match log.subscribe(&subscriber_spec(log, id)).await.unwrap().recv().await {
        Some(Ownership::Gained(Partition::FIRST, resume)) => resume,
        other => panic!("expected to gain the partition, got {other:?}"),
    }
}

pub(crate) fn checkpoint(id: &str, next: u64, in_flight: &[u64], released: &[u64]) -> Checkpoint {
    let offsets = |numbers: &[u64]| numbers.iter().copied().map(Offset::new).collect();
    let progress = Progress { next: Offset::new(next), in_flight: offsets(in_flight) };
    Checkpoint { subscriber: id.into(), progress, released: offsets(released) }
}

fn log_name(log: &dyn Log) -> u32 {
    if log.is_shared() { crc32fast::hash(format!("{log:?}").as_bytes()) } else { 0 }
}
