//! Tells a topic from an earlier one of the same name, whose offsets mean nothing in it.
//!
//! librdkafka goes on at its old offset when a topic is replaced, and rdkafka does not show a
//! topic's id. So the id is fetched here, watched, and stored in each commit.

use std::ffi::CString;
use std::sync::Arc;
use std::time::Duration;

use leat_platform::unblock;
use rdkafka::bindings as native;
use rdkafka::consumer::Consumer;
use tokio::time::sleep;

use super::client::{Native, PROBE_TIMEOUT};
use super::layout::TopicId;
use super::topics::Topics;

const CHECK_INTERVAL: Duration = Duration::from_secs(5);

impl Topics {
    /// The id that the topic had when this log first learned it. Servers older than Kafka 2.8 have
    /// none.
    pub async fn topic_id(self: &Arc<Self>, topic: &str) -> Option<TopicId> {
        if let Some(known) = self.known_topic_id(topic) {
            return Some(known);
        }
        let id = self.fetch_topic_id(topic).await?;
        Some(*self.layout.lock().topic_ids.entry(topic.into()).or_insert(id))
    }

    pub fn known_topic_id(&self, topic: &str) -> Option<TopicId> {
        self.layout.lock().topic_ids.get(topic).copied()
    }

    /// The probe sends the same request and reports its errors, so a failure here is only `None`.
    async fn fetch_topic_id(self: &Arc<Self>, topic: &str) -> Option<TopicId> {
        let (topics, name) = (self.clone(), CString::new(topic).ok()?);
        let fetch = move || {
            let bits = describe(&*topics.metadata_client, &name)?;
            // rdkafka never frees the cluster's id, so that is fetched only once.
            let known = topics.layout.lock().topic_ids.values().next().map(|id| id.0);
            let cluster = known.or_else(|| {
                let id = topics.metadata_client.client().fetch_cluster_id(Duration::ZERO)?;
                Some(crc32fast::hash(id.as_bytes()) as u16)
            })?;
            Some(TopicId(cluster, bits as u32))
        };
        unblock(fetch).await.ok()?
    }
}

/// Has the log reopened once one of its topics has another id.
pub(super) async fn watch(topics: &Arc<Topics>) {
    loop {
        for topic in topics.spec.topics.iter().filter(|topic| topics.partition_count(topic) > 0) {
            if let Some(known) = topics.topic_id(topic).await
                && topics.fetch_topic_id(topic).await.is_some_and(|now| now.replaces(known))
            {
                topics.note_deletion(topic);
            }
        }
        sleep(CHECK_INTERVAL).await;
    }
}

/// Returns the low half of a topic's UUID, which is zero if it has none. This blocks.
#[expect(unsafe_code)]
fn describe(client: &dyn Native, topic: &CString) -> Option<i64> {
    let (client, timeout) = (client.native(), PROBE_TIMEOUT.as_millis() as i32);
    let (mut names, mut count) = ([topic.as_ptr()], 0);
    // SAFETY: The client and the name outlive the calls, and the request copies the collection. The
    // description belongs to the event, and is read only before that is destroyed. An answer that
    // comes late holds its own reference to the queue.
    unsafe {
        let queue = native::rd_kafka_queue_new(client);
        let wanted = native::rd_kafka_TopicCollection_of_topic_names(names.as_mut_ptr(), 1);
        native::rd_kafka_DescribeTopics(client, wanted, std::ptr::null(), queue);
        native::rd_kafka_TopicCollection_destroy(wanted);
        let event = native::rd_kafka_queue_poll(queue, timeout);
        native::rd_kafka_queue_destroy(queue);
        if event.is_null() {
            return None;
        }
        let (result, mut bits) = (native::rd_kafka_event_DescribeTopics_result(event), 0);
        if !result.is_null() {
            let described = native::rd_kafka_DescribeTopics_result_topics(result, &raw mut count);
            if count > 0 {
                let id = native::rd_kafka_TopicDescription_topic_id(*described);
                bits = native::rd_kafka_Uuid_least_significant_bits(id);
            }
        }
        native::rd_kafka_event_destroy(event);
        (bits != 0).then_some(bits)
    }
}
