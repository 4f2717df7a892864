//! Keeps this process in a consumer group, and tells the subscriber which partitions it gains and
//! loses.

use std::sync::Arc;
use std::time::Duration;

use leat_platform::vital;
use rdkafka::consumer::Consumer;
use tokio::sync::{mpsc, oneshot, watch};
use tokio::time::{sleep, timeout};
use tokio_util::task::AbortOnDropHandle;

use super::client::REQUEST_TIMEOUT;
use super::expired::Expired;
use super::group::Group;
use super::member::{GroupMember, STARTING, call_consumer};
use super::warnings::RETRYING;
use crate::{LogError, Ownership, SubscriberSpec, Warning, WarningKind};

/// How long subscribing waits for a group's start to be stored. After that the subscriber has a
/// warning, and the rest of the server goes on.
const START_WAIT: Duration = Duration::from_secs(8);
const CLOSE_POLL_INTERVAL: Duration = Duration::from_millis(10);

pub(super) struct Membership {
    pub group: Arc<Group>,
    listener: watch::Sender<Option<mpsc::Sender<Ownership>>>,
    task: AbortOnDropHandle<()>,
}

impl Membership {
    /// Returns once the group has its start, or a warning that says why not. It has not joined yet.
    pub async fn join(
        group: Arc<Group>,
        subscriber: &SubscriberSpec,
        expired: Arc<Expired>,
    ) -> Self {
        let ((listener, listeners), (tried, first_try)) =
            (watch::channel(None), oneshot::channel());
        let cause = format!("the coordinator of the group {} does not answer", group.store.group);
        group.warnings.set_after(
            START_WAIT,
            STARTING,
            Warning::new(WarningKind::Blocking, cause, RETRYING),
        );
        let member =
            GroupMember::new(group.clone(), listeners, expired).run(subscriber.clone(), tried);
        let committer = group.clone();
        let task = AbortOnDropHandle::new(vital::spawn(async move {
            tokio::join!(member, committer.keep_committing());
        }));
        let _ = timeout(START_WAIT, first_try).await;
        Self { group, listener, task }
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
            group.store.consumer.context().note_leaving();
            call_consumer(group, |consumer| consumer.unassign().and(consumer.close_queue())).await;
            while !group.store.consumer.closed() {
                call_consumer(group, |consumer| {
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
                group = group.store.group,
                %error,
                "cannot save progress, so some events may be repeated"
            );
        }
    }
}

impl Drop for Membership {
    fn drop(&mut self) {
        self.group.store.consumer.context().note_leaving();
    }
}
