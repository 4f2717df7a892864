//! A RequestReply: it puts a caller's event into a Broker, and answers with the reply that turns up there.
//!
//! The correlation id is random and known only to the replica where the caller waits, so it cannot be
//! forged. That replica reads every partition itself, whichever replica stores the reply.

use std::collections::HashMap;
use std::sync::{Arc, Weak};
use std::time::Duration;

use async_trait::async_trait;
use futures_util::future::join_all;
use leat_channel::{Failure, Log, LogError, Position};
use leat_dispatcher::{Outcome, Request, Retryability, Target};
use leat_event::Event;
use leat_platform::Backoff;
use parking_lot::Mutex;
use tokio::sync::{Semaphore, oneshot};
use tokio::time::{Instant, sleep, sleep_until, timeout};
use uuid::Uuid;

use crate::routing::PAGE_RECORDS;

/// New callers join a watch for this long. The next one then also covers any new partitions.
const WATCH_LIFETIME: Duration = Duration::from_secs(30);
static CALLERS: Semaphore = Semaphore::const_new(10_000);

/// Finds the Broker's log, while that is open.
pub type FindLog = Box<dyn Fn() -> Option<Arc<dyn Log>> + Send + Sync>;

pub struct RequestReply {
    pub broker: Arc<dyn Target>,
    pub log: FindLog,
    pub correlation_attribute: String,
    pub reply_attribute: String,
    pub timeout: Duration,
    pub watch: CurrentWatch,
}

/// Nothing is read while nobody calls.
#[derive(Default)]
pub struct CurrentWatch(tokio::sync::Mutex<Weak<Watch>>);

struct Watch {
    log: Arc<dyn Log>,
    began: Instant,
    attribute: String,
    waiting: Mutex<HashMap<String, oneshot::Sender<Event>>>,
}

/// Takes a caller off the list, however its request ends.
struct Waiter(Arc<Watch>, String);

impl RequestReply {
    /// Returns a watch that sees every event that is stored from now on.
    async fn watch(&self) -> Result<Arc<Watch>, LogError> {
        let log = (self.log)().ok_or_else(|| LogError::new("its Broker is not ready"))?;
        let mut current = self.watch.0.lock().await;
        let is_current = |watch: &Arc<Watch>| {
            Arc::ptr_eq(&watch.log, &log) && watch.began.elapsed() < WATCH_LIFETIME
        };
        if let Some(watch) = current.upgrade().filter(is_current) {
            return Ok(watch);
        }
        let ends = log.known_ends().await?;
        let watch = Arc::new(Watch {
            log,
            began: Instant::now(),
            attribute: self.reply_attribute.clone(),
            waiting: Mutex::default(),
        });
        *current = Arc::downgrade(&watch);
        let running = watch.clone();
        tokio::spawn(async move {
            tokio::select! {
              _ = join_all(ends.into_iter().map(|end| running.follow(end))) => {}
              () = running.deserted() => {}
            }
        });
        Ok(watch)
    }

    async fn ask(&self, request: Request<'_>) -> Result<Event, Outcome> {
        let _place = CALLERS
            .try_acquire()
            .map_err(|_| Outcome::Unavailable("too many callers wait for replies".into()))?;
        let watch = self.watch().await.map_err(|why| Outcome::Unavailable(why.to_string()))?;
        let (waiter, (sender, reply)) =
            (Waiter(watch, Uuid::new_v4().to_string()), oneshot::channel());
        waiter.0.waiting.lock().insert(waiter.1.clone(), sender);
        let event = &request.event.clone().with_extension(&self.correlation_attribute, &waiter.1);
        match self.broker.deliver(Request { event, ..request }).await {
            Outcome::Accepted(_) => request
                .stopping
                .run_until_cancelled(reply)
                .await
                .and_then(Result::ok)
                .ok_or_else(Outcome::withdrawn),
            refusal => Err(refusal),
        }
    }
}

impl Watch {
    /// Returns once no caller has the watch, and none can join it.
    async fn deserted(self: &Arc<Self>) {
        sleep_until(self.began + WATCH_LIFETIME).await;
        while Arc::strong_count(self) > 1 {
            sleep(Duration::from_secs(1)).await;
        }
    }

    async fn follow(&self, mut from: Position) {
        let mut backoff = Backoff::default();
        loop {
            self.log.wait_for(from).await;
            let Ok(page) = self.log.read(from, PAGE_RECORDS).await else {
                backoff.wait().await;
                continue;
            };
            from.offset = page.next;
            for record in page.records {
                let caller = record
                    .event
                    .text(&self.attribute)
                    .and_then(|id| self.waiting.lock().remove(&*id));
                caller.map(|caller| caller.send(record.event));
            }
            tokio::task::yield_now().await;
        }
    }
}

impl Drop for Waiter {
    fn drop(&mut self) {
        self.0.waiting.lock().remove(&self.1);
    }
}

#[async_trait]
impl Target for RequestReply {
    async fn deliver(&self, request: Request<'_>) -> Outcome {
        match timeout(self.timeout, self.ask(request)).await {
            Ok(reply) => {
                reply.map_or_else(|refusal| refusal, |reply| Outcome::Accepted(vec![reply]))
            }
            Err(_) => {
                let Self { correlation_attribute: from, reply_attribute: to, timeout, .. } = self;
                let message = format!(
                    "no reply within {timeout:?}; a responder has to copy {from} to its reply's {to}"
                );
                Outcome::Failed(
                    Failure { status: Some(504), ..Failure::plain("", message) },
                    Retryability::Retry(None),
                )
            }
        }
    }

    fn address(&self) -> &str {
        ""
    }
}

impl std::fmt::Debug for RequestReply {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "RequestReply to {}", self.broker.address())
    }
}
