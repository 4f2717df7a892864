//! Keeps this process in a consumer group, and tells the subscriber which partitions it gains and
//! loses.

use std::sync::Arc;
use std::time::Duration;

use leat_platform::{Backoff, LogThrottle, unblock};
use rdkafka::TopicPartitionList;
use rdkafka::consumer::{BaseConsumer, Consumer};
use rdkafka::error::KafkaResult;
use tokio::sync::{mpsc, oneshot, watch};
use tokio::time::{sleep, timeout};
use tokio_util::task::AbortOnDropHandle;

use super::client::REQUEST_TIMEOUT;
use super::group::Group;
use super::rebalances::{Rebalance, Rebalances};
use crate::{LogError, Ownership, Partition};

/// librdkafka leaves a group when it is not polled, whether or not there is anything to take.
const POLL_INTERVAL: Duration = Duration::from_secs(1);
const CLOSE_POLL_INTERVAL: Duration = Duration::from_millis(10);

pub(super) struct Membership {
    pub group: Arc<Group>,
    listener: watch::Sender<Option<mpsc::Sender<Ownership>>>,
    task: AbortOnDropHandle<()>,
}

impl Membership {
    pub fn join(group: Arc<Group>) -> Result<Self, LogError> {
        let topics: Vec<_> = group.topics.spec.topics.iter().map(String::as_str).collect();
        group.consumer.subscribe(&topics).map_err(|e| group.topics.failed("join a group", &e))?;
        let (listener, listeners) = watch::channel(None);
        let member = GroupMember {
            group: group.clone(),
            listeners,
            is_assigned: false,
            warnings: LogThrottle::default(),
        };
        let committer = group.clone();
        let task = tokio::spawn(async move {
            tokio::join!(member.run(), committer.keep_committing());
        });
        Ok(Self { group, listener, task: AbortOnDropHandle::new(task) })
    }

    /// Registers a listener in place of any earlier one. It is first told of the partitions that
    /// are held already.
    pub fn listen(&self) -> mpsc::Receiver<Ownership> {
        let (sender, ownership) = mpsc::channel(1);
        self.listener.send_replace(Some(sender));
        ownership
    }

    /// Commits, and hands the partitions to the other members at once.
    pub async fn leave(&self) {
        self.task.abort();
        let group = &self.group;
        let leave = async {
            let committed = group.unload().await;
            group.consumer.context().note_leaving();
            let _ =
                call_consumer(group, |consumer| consumer.unassign().and(consumer.close_queue()))
                    .await;
            while !group.consumer.closed() {
                let _ = call_consumer(group, |consumer| {
                    consumer.poll(Duration::ZERO).transpose().map(drop)
                })
                .await;
                sleep(CLOSE_POLL_INTERVAL).await;
            }
            committed
        };
        let late = |_| Err(LogError::new("Kafka does not answer"));
        if let Err(error) = timeout(REQUEST_TIMEOUT, leave).await.unwrap_or_else(late) {
            tracing::warn!(
                group = group.name,
                %error,
                "cannot save progress, so some events may be repeated"
            );
        }
    }
}

impl Drop for Membership {
    fn drop(&mut self) {
        self.group.consumer.context().note_leaving();
    }
}

struct GroupMember {
    group: Arc<Group>,
    listeners: watch::Receiver<Option<mpsc::Sender<Ownership>>>,
    is_assigned: bool,
    warnings: LogThrottle,
}

impl GroupMember {
    async fn run(mut self) {
        loop {
            while self.group.consumer.poll(Duration::ZERO).is_some() {}
            let pending = self.group.consumer.context().take_pending();
            match pending {
                Some(Rebalance::Assign(partitions)) => self.on_assign(&partitions).await,
                Some(Rebalance::Revoke) => self.on_revoke().await,
                None => tokio::select! {
                    () = self.group.poll_needed.notified() => {}
                    () = sleep(POLL_INTERVAL) => {}
                    Ok(()) = self.listeners.changed() => self.announce().await,
                },
            }
        }
    }

    async fn on_assign(&mut self, named: &[(String, i32)]) {
        let topics = &self.group.topics;
        let partitions: Vec<Partition> =
            named.iter().filter_map(|(topic, number)| topics.partition(topic, *number)).collect();
        // No partition is assigned to the consumer itself, so that it fetches nothing.
        let _ = call_consumer(&self.group, |consumer| consumer.assign(&TopicPartitionList::new()))
            .await;
        let mut backoff = Backoff::new(Duration::from_millis(100), POLL_INTERVAL);
        while let Err(error) = self.group.load(&partitions).await {
            self.report("take up its partitions", error);
            backoff.wait().await;
            while self.group.consumer.poll(Duration::ZERO).is_some() {}
            if self.group.consumer.context().has_pending() {
                return;
            }
        }
        tracing::debug!(group = self.group.name, partitions = ?named, "was assigned");
        self.is_assigned = true;
        self.announce().await;
    }

    async fn announce(&mut self) {
        let listener = self.listeners.borrow_and_update().clone();
        let Some(listener) = listener.filter(|_| self.is_assigned) else { return };
        let gained = self.group.resume_states().into_iter();
        for change in
            gained.map(|(p, resume)| Ownership::Gained(p, resume)).chain([Ownership::Complete])
        {
            let _ = listener.send(change).await;
        }
    }

    async fn on_revoke(&mut self) {
        let listener = self.listeners.borrow().clone();
        if let Some(listener) = listener.filter(|_| self.is_assigned) {
            let _ = listener.send(Ownership::Incomplete).await;
            for (partition, _) in self.group.resume_states() {
                let (last, checkpoint) = oneshot::channel();
                let _ = listener.send(Ownership::Lost(partition, last)).await;
                if let Ok(Ok(checkpoint)) = timeout(REQUEST_TIMEOUT, checkpoint).await {
                    self.group.update(partition, |state| state.advance(checkpoint));
                }
            }
        }
        self.is_assigned = false;
        if let Err(error) = self.group.unload().await {
            self.report("save progress before a rebalance, so some events are repeated", error);
        }
        let _ = call_consumer(&self.group, BaseConsumer::unassign).await;
    }

    fn report(&self, action: &'static str, error: LogError) {
        let group = self.group.name.clone();
        self.warnings.log(move |times| tracing::warn!(group, %error, times, "cannot {action}"));
    }
}

/// Makes a call on a blocking thread, since these calls wait for librdkafka's main thread.
async fn call_consumer(
    group: &Arc<Group>,
    call: fn(&BaseConsumer<Rebalances>) -> KafkaResult<()>,
) -> Option<()> {
    let group = group.clone();
    unblock(move || call(&group.consumer)).await.ok()?.ok()
}
