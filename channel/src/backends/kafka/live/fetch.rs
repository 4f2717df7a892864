//! What the consumers that fetch records have in common. They belong to no group.

use std::panic::{AssertUnwindSafe, catch_unwind};

use jiff::Timestamp;
use leat_event::kafka::Header;
use rdkafka::Message;
use rdkafka::consumer::BaseConsumer;
use rdkafka::message::{BorrowedHeaders, BorrowedMessage, Headers};

use super::client::{Client, ClientErrors};
use super::topics::Topics;
use crate::backends::kafka::Consumed;
use crate::{LogError, Offset};

pub(super) type Fetcher = Client<BaseConsumer<ClientErrors>>;

/// Creates a consumer with these extra `settings`. This blocks.
pub(super) fn fetcher(topics: &Topics, settings: &[(&str, &str)]) -> Result<Fetcher, LogError> {
    let shared = [
        // librdkafka wants a name and looks for its coordinator, though nothing is committed and no
        // group is joined. A subscriber's group is one that Leat has the right to look for.
        ("group.id", topics.group.get().map_or("leat-reader", String::as_str)),
        ("enable.auto.commit", "false"),
        ("enable.auto.offset.store", "false"),
        ("auto.offset.reset", "error"),
        ("check.crcs", "true"),
        ("fetch.max.bytes", "4194304"),
        ("receive.message.max.bytes", "2147483647"),
        ("fetch.queue.backoff.ms", "2"),
        ("fetch.error.backoff.ms", "100"),
    ];
    topics.clients.create(&[&shared, settings].concat())
}

pub(super) fn with_consumed<T>(
    message: &BorrowedMessage<'_>,
    read: impl FnOnce(&Consumed<'_>) -> T,
) -> T {
    let millis = message.timestamp().to_millis().unwrap_or_default();
    read(&Consumed {
        topic: message.topic(),
        partition: message.partition(),
        offset: Offset::new(message.offset() as u64),
        time: Timestamp::from_millisecond(millis.max(0)).unwrap_or_default(),
        key: message.key(),
        headers: &message.headers().map(headers).unwrap_or_default(),
        value: message.payload(),
    })
}

fn headers(all: &BorrowedHeaders) -> Vec<Header<'_>> {
    // rdkafka panics on a name that is not UTF-8, which Kafka lets through. It is left out.
    let get = |index: usize| catch_unwind(AssertUnwindSafe(|| all.try_get(index))).ok()?;
    let found = (0..all.count()).filter_map(get);
    found.map(|header| (header.key, header.value.unwrap_or_default())).collect()
}
