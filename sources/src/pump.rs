//! Moves messages from a queue or a consumer into a source's outbox. A message is acknowledged only
//! once its event is stored, so a crash repeats a few and loses none.

use std::sync::Arc;
use std::time::Duration;

use jiff::Timestamp;
use leat_broker::inspect::Effort;
use leat_broker::{Arrival, Channel};
use leat_channel::{
    AppendError, DeadLetter, FEED_BATCH, FailedDelivery, Failure, Feed, FeedSpec, LogError, Offset,
    Partition, Position, Providers,
};
use leat_event::Event;
use leat_platform::{Backoff, vital};
use tokio::sync::watch;
use tokio::task::JoinHandle;
use tokio::time::sleep;
use tokio_util::sync::{CancellationToken, DropGuard};

use crate::SINK;

/// The outbox holds about this many undelivered events, up to twice as many and a batch for each new
/// connection. The rest stay on their server, which may have more copies of them.
const READ_AHEAD: u64 = 1000;
const WAIT_INTERVAL: Duration = Duration::from_millis(100);

/// It stops when it is dropped, once it has acknowledged what it has stored.
#[derive(Debug)]
pub struct Pump {
    pub spec: FeedSpec,
    /// A paused pump only makes sure that the server keeps the messages for it.
    pub is_paused: bool,
    pub outbox: Arc<Channel>,
    /// It is `None` until the first try to connect has ended.
    pub state: watch::Receiver<Option<Result<(), LogError>>>,
    task: JoinHandle<()>,
    _stopping: DropGuard,
}

struct Work {
    outbox: Arc<Channel>,
    state: watch::Sender<Option<Result<(), LogError>>>,
    stopping: CancellationToken,
}

impl Pump {
    /// Starts once `previous` has stopped, so that the messages keep their order.
    pub fn start(
        spec: FeedSpec,
        is_paused: bool,
        outbox: Arc<Channel>,
        providers: Arc<Providers>,
        previous: Option<Self>,
    ) -> Self {
        let ((sender, state), stopping) = (watch::channel(None), CancellationToken::new());
        let work = Work { outbox: outbox.clone(), state: sender, stopping: stopping.clone() };
        let (to_read, previous) = (spec.clone(), previous.map(|pump| pump.task));
        let task = vital::spawn(async move {
            if let Some(previous) = previous {
                let _ = previous.await;
            }
            work.run(to_read, is_paused, &providers).await;
        });
        Self { spec, is_paused, outbox, state, task, _stopping: stopping.drop_guard() }
    }

    pub async fn stop(self) {
        drop(self._stopping);
        let _ = self.task.await;
    }
}

impl Work {
    async fn run(&self, mut spec: FeedSpec, is_paused: bool, providers: &Providers) {
        let mut backoff = Backoff::new(Duration::from_millis(200), Duration::from_secs(2));
        while !self.stopping.is_cancelled() {
            let ended = match is_paused {
                true => self.stopping.run_until_cancelled(providers.prepare_feed(&spec)).await,
                false => self.connect_and_pump(&mut spec, providers).await,
            };
            match ended {
                Some(Ok(())) => return self.report(Ok(())),
                Some(Err(error)) => self.report(Err(error)),
                None => return,
            }
            self.stopping.run_until_cancelled(backoff.wait()).await;
        }
    }

    /// Returns `None` if the pump was stopped before it had connected.
    async fn connect_and_pump(
        &self,
        spec: &mut FeedSpec,
        providers: &Providers,
    ) -> Option<Result<(), LogError>> {
        if let Err(error) = self.outbox.log().health().into_result() {
            return Some(Err(LogError::new(format!(
                "its messages wait, since its outbox is unavailable: {error}"
            ))));
        }
        Some(match self.stopping.run_until_cancelled(providers.feed(spec)).await? {
            Ok(mut feed) => {
                spec.keep_to(&*feed);
                self.pump(&mut *feed).await
            }
            Err(error) => Err(error),
        })
    }

    async fn pump(&self, feed: &mut dyn Feed) -> Result<(), LogError> {
        // The first batch is stored even if the outbox has enough, since it is what the last connection
        // gave back. A quorum queue drops a message that has come back 20 times.
        let mut unchecked = READ_AHEAD - u64::from(FEED_BATCH);
        while !self.stopping.is_cancelled() {
            self.report(Ok(()));
            if unchecked >= READ_AHEAD {
                let backlog = self.outbox.backlog(&SINK.into(), Effort::Quick).await;
                if backlog.is_ok_and(|backlog| backlog.events > READ_AHEAD) {
                    sleep(WAIT_INTERVAL).await;
                    continue;
                }
                unchecked = 0;
            }
            let events = feed.next().await?;
            unchecked += events.len() as u64;
            if !events.is_empty() && self.store(events, feed).await? {
                feed.acknowledge().await?;
            }
        }
        feed.give_back().await;
        Ok(())
    }

    /// Returns false if the pump was stopped before the outbox had taken them all.
    async fn store(&self, events: Vec<Event>, feed: &mut dyn Feed) -> Result<bool, LogError> {
        if self.outbox.append(events.clone(), Arrival::Forwarded).await.is_ok() {
            return Ok(true);
        }
        let mut backoff = Backoff::new(WAIT_INTERVAL, Duration::from_secs(1));
        // Those that do not fit together may fit one by one.
        for event in events {
            while let Err(error) = self.store_one(&event).await {
                if !matches!(error, AppendError::Closed) {
                    self.report(Err(LogError::new(format!(
                        "its messages wait, since its outbox refuses one: {error}"
                    ))));
                }
                feed.extend().await?;
                if self.stopping.run_until_cancelled(backoff.wait()).await.is_none() {
                    return Ok(false);
                }
            }
        }
        Ok(true)
    }

    /// An event that the outbox can never take becomes a dead letter, which may be larger. Otherwise it
    /// would hold up every message behind it.
    async fn store_one(&self, event: &Event) -> Result<(), AppendError> {
        let error = match self.outbox.append(vec![event.clone()], Arrival::Forwarded).await {
            Err(error @ (AppendError::TooLarge { .. } | AppendError::Unfit(_))) => error,
            other => return other,
        };
        let now = Timestamp::now();
        let failed_delivery = FailedDelivery {
            subscriber: SINK.into(),
            // It has no place in the log, so it gets an offset of its own that no log reaches.
            position: Position {
                partition: Partition::FIRST,
                offset: Offset::new(now.as_microsecond().unsigned_abs()),
            },
            stored_at: now,
            dead_lettered_at: now,
            attempts: 0,
            failure: Failure::plain("its outbox", error.to_string()).into(),
            lacks_data: false,
        };
        self.outbox.log().dead_letter(DeadLetter { event: event.clone(), failed_delivery }).await
    }

    fn report(&self, result: Result<(), LogError>) {
        self.state.send_if_modified(|state| {
            if let (None | Some(Ok(())), Err(error)) = (&*state, &result) {
                tracing::warn!(source = self.outbox.label(), %error, "a source cannot read");
            }
            state.replace(result.clone()) != Some(result)
        });
    }
}
