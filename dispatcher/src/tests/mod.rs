//! Tests a partition dispatcher over a memory log and scripted targets, on a paused clock.

mod controls;

use std::sync::Arc;
use std::time::Duration;

use ::http::HeaderValue;
use async_trait::async_trait;
use leat_channel::{
    DeadLetterStore, EventStore, Failure, Limits, LogError, MemoryLog, Offset, Origin, Ownership,
    Parked, ParkedFrom, Partition, Position, Progress, ResumeState, SubscriberId, SubscriberStore,
};
use leat_event::{Draft, Event};
use parking_lot::Mutex;
use tokio::time::{Instant, sleep};

use crate::*;

const MINUTE: Duration = Duration::from_secs(60);

#[derive(Debug, Clone, Copy)]
enum Answer {
    Accept,
    Reply,
    Fail(Retryability),
    /// A 503 that takes this long, with this `Retry-After`.
    Busy(Duration, Option<Duration>),
    Hang,
    AcceptSlowly,
}

const RETRY: Answer = Answer::Fail(Retryability::Retry(None));

type Script = Box<dyn Fn(&Event) -> Answer + Send + Sync>;

struct Sink {
    address: String,
    script: Script,
    started: Instant,
    seen: Mutex<Vec<(Duration, Event)>>,
}

#[async_trait]
impl Target for Sink {
    async fn deliver(&self, request: Request<'_>) -> Outcome {
        drop(request.rate_turn.map(|turn| turn.lock().take()));
        self.seen.lock().push((self.started.elapsed(), request.event.clone()));
        match (self.script)(request.event) {
            Answer::Accept => Outcome::Accepted(Vec::new()),
            Answer::Reply => Outcome::Accepted(vec![event(99)]),
            Answer::Fail(retryability) => Outcome::failed(&self.address, "no", retryability),
            Answer::Busy(delay, asked) => {
                sleep(delay).await;
                let failure =
                    Failure { status: Some(503), ..Failure::plain(&self.address, "busy") };
                Outcome::Failed(failure, Retryability::Retry(asked))
            }
            Answer::AcceptSlowly => {
                sleep(Duration::from_secs(1)).await;
                Outcome::Accepted(Vec::new())
            }
            Answer::Hang => request.in_time(self, std::future::pending()).await,
        }
    }

    fn address(&self) -> &str {
        &self.address
    }
}

impl std::fmt::Debug for Sink {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str(&self.address)
    }
}

impl Sink {
    fn new(script: impl Fn(&Event) -> Answer + Send + Sync + 'static) -> Arc<Self> {
        Arc::new(Self {
            address: format!("test://{}", fastrand::u64(..)),
            script: Box::new(script),
            started: Instant::now(),
            seen: Mutex::default(),
        })
    }

    fn ids(&self) -> Vec<u64> {
        self.seen.lock().iter().map(|(_, event)| event.id().parse().unwrap()).collect()
    }
}

fn event(number: u64) -> Event {
    let event = Draft::new(&number.to_string(), "/test", "t").unwrap().finish().unwrap();
    event.with_extension("partitionkey", &(number % 3).to_string())
}

fn route(subscriber: Arc<dyn Target>, retry: u32) -> Route {
    Route {
        identity: "".into(),
        subscriber,
        has_no_path: false,
        reply: None,
        dead_letter_sink: None,
        policy: Policy { retry, backoff_delay: Duration::from_secs(1), ..Policy::default() },
        concurrency: 4,
        order: Order::Unordered,
        controls: Controls::default(),
        namespace: HeaderValue::from_static("default"),
    }
}

struct Rig {
    log: Arc<MemoryLog>,
    subscriber: Arc<Subscriber>,
    events: u64,
}

impl Rig {
    async fn new(route: Route, events: u64, dead_letter_quota: u64) -> Self {
        let log = Arc::new(MemoryLog::new(Limits {
            quota: 1 << 26,
            dead_letter_quota,
            retention: MINUTE,
        }));
        log.subscribe(&"s".into()).await.unwrap();
        log.append((0..events).map(event).collect(), Origin::Producer).await.unwrap();
        Self {
            subscriber: Subscriber::new("s".into(), "s".into(), storage(&log), route),
            log,
            events,
        }
    }

    async fn resume(&self) -> ResumeState {
        match self.log.subscribe(&"s".into()).await.unwrap().recv().await {
            Some(Ownership::Gained(_, resume)) => resume,
            other => panic!("{other:?}"),
        }
    }

    /// Starts a dispatcher from the log's saved state, as a restart would.
    async fn dispatcher(&self, parked_limit: usize) -> PartitionDispatcher {
        let resume = ResumeState { parked_limit, ..self.resume().await };
        let from = Position { partition: Partition::FIRST, offset: resume.progress.next };
        let dispatcher = PartitionDispatcher::start(
            self.subscriber.clone(),
            Partition::FIRST,
            resume,
            Arc::default(),
        );
        for record in self.log.read(from, 500).await.unwrap().records {
            assert!(dispatcher.offer(&record));
        }
        dispatcher
    }

    async fn save(&self, dispatcher: &PartitionDispatcher) {
        self.log
            .checkpoint(Partition::FIRST, vec![dispatcher.checkpoint(Offset::new(self.events))])
            .await
            .unwrap();
    }

    async fn dead_attempts(&self) -> Vec<u32> {
        let letters = self.log.dead_letters(None, 100).await.unwrap();
        letters.iter().map(|(_, letter)| letter.failed_delivery.attempts).collect()
    }
}

async fn run(route: Route, events: u64) -> (Rig, PartitionDispatcher) {
    let rig = Rig::new(route, events, 1 << 20).await;
    let dispatcher = rig.dispatcher(100).await;
    sleep(MINUTE).await;
    (rig, dispatcher)
}

#[tokio::test(start_paused = true)]
async fn retries_back_off_and_end_in_the_queue() {
    let sink = Sink::new(|_| RETRY);
    let (rig, dispatcher) = run(route(sink.clone(), 3), 1).await;
    let seconds: Vec<_> = sink.seen.lock().iter().map(|(at, _)| at.as_secs()).collect();
    assert_eq!(seconds, [0, 1, 3, 7]);
    assert_eq!(rig.dead_attempts().await, [4]);
    assert_eq!(
        (dispatcher.unsettled(), dispatcher.checkpoint(Offset::new(1)).released),
        (0, vec![Offset::ZERO])
    );
}

#[tokio::test(start_paused = true)]
async fn a_restart_before_any_checkpoint_keeps_the_count() {
    let sink = Sink::new(|_| RETRY);
    let rig = Rig::new(route(sink.clone(), 3), 1, 1 << 20).await;
    for lifetime in [0.5, 1.5, 60.0] {
        let _dispatcher = rig.dispatcher(100).await;
        sleep(Duration::from_secs_f64(lifetime)).await;
    }
    assert_eq!((sink.ids().len(), rig.dead_attempts().await), (4, vec![4]));
}

#[tokio::test(start_paused = true)]
async fn a_hung_delivery_blocks_nothing_and_alone_is_repeated_after_a_restart() {
    let sink = Sink::new(|event| if event.id() == "1" { Answer::Hang } else { Answer::Accept });
    let (rig, dispatcher) = run(route(sink.clone(), 3), 50).await;
    assert_eq!(
        dispatcher.checkpoint(Offset::new(50)).progress,
        Progress { next: Offset::new(50), in_flight: vec![Offset::new(1)] }
    );
    rig.save(&dispatcher).await;
    drop(dispatcher);
    let _dispatcher = rig.dispatcher(100).await;
    sleep(MINUTE).await;
    assert_eq!(sink.ids(), (0..50).chain([1]).collect::<Vec<_>>());
}

#[tokio::test(start_paused = true)]
async fn the_window_is_bounded_and_a_timeout_is_a_failed_attempt() {
    let sink = Sink::new(|_| Answer::Hang);
    let (rig, _dispatcher) = run(route(sink.clone(), 0), 10).await;
    assert_eq!(sink.ids(), [0, 1, 2, 3]);
    sleep(31 * MINUTE).await;
    assert_eq!(rig.dead_attempts().await, [1; 10]);
}

#[tokio::test(start_paused = true)]
async fn at_the_parked_bound_only_retries_run() {
    let sink = Sink::new(|_| RETRY);
    let rig = Rig::new(route(sink.clone(), 100), 20, 1 << 20).await;
    let _dispatcher = rig.dispatcher(6).await;
    sleep(MINUTE).await;
    assert_eq!(rig.resume().await.parked.count, 6);
    assert_eq!((sink.ids().len(), sink.ids().into_iter().max()), (6 * 6, Some(5)));
}

#[tokio::test(start_paused = true)]
async fn waiting_for_an_address_spends_no_attempt() {
    let (rig, dispatcher) = run(route(Arc::new(Unresolved("gone".into())), 0), 10).await;
    assert_eq!(rig.subscriber.reachability(), Reachability::Failing("gone".into()));
    let sink = Sink::new(|_| Answer::Accept);
    rig.subscriber.set_route(route(sink.clone(), 0));
    sleep(Duration::from_millis(1)).await;
    assert_eq!(
        (sink.ids().len(), dispatcher.unsettled(), rig.dead_attempts().await),
        (10, 0, vec![])
    );
}

#[tokio::test(start_paused = true)]
async fn a_failing_dead_letter_sink_is_retried_and_then_passed_over() {
    let (sink, dead) = (Sink::new(|_| Answer::Fail(Retryability::Permanent)), Sink::new(|_| RETRY));
    let route = Route { dead_letter_sink: Some(dead.clone()), ..route(sink.clone(), 2) };
    let (rig, _dispatcher) = run(route, 1).await;
    assert_eq!((sink.ids().len(), dead.ids().len()), (1, 3));
    assert_eq!(dead.seen.lock()[0].1.text("knativeerrorcode").unwrap(), "500");
    assert_eq!(rig.log.dead_letters(None, 9).await.unwrap()[0].1.event, event(0));
}

#[tokio::test(start_paused = true)]
async fn with_the_queue_full_an_event_stays_parked_until_there_is_a_sink() {
    let sink = Sink::new(|_| RETRY);
    let rig = Rig::new(route(sink.clone(), 0), 1, 0).await;
    let dispatcher = rig.dispatcher(100).await;
    sleep(MINUTE).await;
    rig.save(&dispatcher).await;
    assert_eq!((sink.ids().len(), rig.resume().await.parked.count), (1, 1));

    let dead = Sink::new(|_| Answer::Accept);
    rig.subscriber.set_route(Route { dead_letter_sink: Some(dead.clone()), ..route(sink, 0) });
    sleep(MINUTE).await;
    assert_eq!((dead.ids(), dispatcher.unsettled()), (vec![0], 0));
}

#[tokio::test(start_paused = true)]
async fn a_reply_has_attempts_of_its_own_and_then_fails_its_cause() {
    let (sink, onward) = (Sink::new(|_| Answer::Reply), Sink::new(|_| RETRY));
    let (rig, _dispatcher) =
        run(Route { reply: Some(onward.clone()), ..route(sink.clone(), 1) }, 1).await;
    assert_eq!((sink.ids(), onward.ids()), (vec![0], vec![99, 99]));
    assert_eq!(rig.dead_attempts().await, [2]);
}

#[tokio::test(start_paused = true)]
async fn a_subscriber_and_its_reply_may_each_fail_once_with_one_retry() {
    let second_works = |answer: Answer| {
        let has_failed = Mutex::new(false);
        Sink::new(
            move |_| if std::mem::replace(&mut has_failed.lock(), true) { answer } else { RETRY },
        )
    };
    let (sink, onward) = (second_works(Answer::Reply), second_works(Answer::Accept));
    let (rig, dispatcher) =
        run(Route { reply: Some(onward.clone()), ..route(sink.clone(), 1) }, 1).await;
    assert_eq!((sink.ids(), onward.ids()), (vec![0, 0], vec![99, 99]));
    assert_eq!((dispatcher.unsettled(), rig.dead_attempts().await), (0, vec![]));
}

#[tokio::test(start_paused = true)]
async fn a_new_address_gets_hung_and_parked_deliveries_at_once() {
    let old = Sink::new(|event| if event.id() == "0" { RETRY } else { Answer::Hang });
    let mut slow = route(old, 1);
    slow.policy.backoff_delay = 30 * MINUTE;
    let (rig, dispatcher) = run(slow, 10).await;
    let new = Sink::new(|_| Answer::Accept);
    rig.subscriber.set_route(route(new.clone(), 0));
    sleep(Duration::from_millis(1)).await;
    assert_eq!(
        (new.ids().len(), dispatcher.unsettled(), rig.dead_attempts().await),
        (10, 0, vec![])
    );
}

#[tokio::test(start_paused = true)]
async fn a_new_dead_letter_sink_takes_over_from_one_that_hangs() {
    let sink = Sink::new(|_| RETRY);
    let with =
        |dead: &Arc<Sink>| Route { dead_letter_sink: Some(dead.clone()), ..route(sink.clone(), 0) };
    let (rig, dispatcher) = run(with(&Sink::new(|_| Answer::Hang)), 10).await;
    let mended = Sink::new(|_| Answer::Accept);
    rig.subscriber.set_route(with(&mended));
    sleep(Duration::from_millis(1)).await;
    assert_eq!((mended.ids().len(), dispatcher.unsettled()), (10, 0));
}

#[tokio::test(start_paused = true)]
async fn in_strict_order_a_failing_event_holds_the_rest_back_also_after_a_restart() {
    let sink = Sink::new(|event| if event.id() == "1" { RETRY } else { Answer::Accept });
    let rig = Rig::new(Route { order: Order::Strict, ..route(sink.clone(), 3) }, 4, 1 << 20).await;
    let dispatcher = rig.dispatcher(100).await;
    sleep(Duration::from_secs(2)).await;
    rig.save(&dispatcher).await;
    drop(dispatcher);
    let _dispatcher = rig.dispatcher(100).await;
    sleep(MINUTE).await;
    assert_eq!(sink.ids(), [0, 1, 1, 1, 1, 2, 3]);
    assert_eq!(rig.dead_attempts().await, [4]);
}

#[derive(Debug)]
struct Retries(Arc<MemoryLog>);

#[async_trait]
impl RetryStore for Retries {
    async fn park(&self, id: &SubscriberId, at: Position, parked: Parked) -> Result<(), LogError> {
        self.0.park(id, at, parked).await
    }

    async fn parked(
        &self,
        id: &SubscriberId,
        partition: Partition,
        from: ParkedFrom,
        max: usize,
    ) -> Result<Vec<(Offset, Parked)>, LogError> {
        self.0.parked(id, partition, from, max).await
    }
}

fn storage(log: &Arc<MemoryLog>) -> Storage {
    let retries = Arc::new(Retries(log.clone()));
    Storage { events: log.clone(), dead_letters: log.clone(), retries, attempts: None }
}

/// Starts a dispatcher with no limit on parked deliveries, and feeds it all the rig's events.
async fn feed(rig: &Rig) -> PartitionDispatcher {
    let resume = rig.resume().await;
    let mut from = Position { partition: Partition::FIRST, offset: resume.progress.next };
    let dispatcher = PartitionDispatcher::start(
        rig.subscriber.clone(),
        Partition::FIRST,
        resume,
        Arc::default(),
    );
    while from.offset.get() < rig.events {
        let page = rig.log.read(from, 100).await.unwrap();
        dispatcher.room().await;
        assert!(page.records.iter().all(|record| dispatcher.offer(record)));
        from.offset = page.next;
    }
    dispatcher
}

#[tokio::test(start_paused = true)]
async fn retries_beyond_memory_each_get_their_attempts_and_stop_no_new_event() {
    let sink = Sink::new(|event| if event.id() == "10499" { Answer::Accept } else { RETRY });
    let rig = Rig::new(route(sink.clone(), 2), 10_500, 1 << 26).await;
    let dispatcher = feed(&rig).await;
    sleep(Duration::from_millis(100)).await;
    assert_eq!((sink.ids().len(), dispatcher.parked()), (10_500, 10_499));
    sleep(60 * MINUTE).await;
    assert_eq!((sink.ids().len(), dispatcher.unsettled()), (3 * 10_499 + 1, 0));
    assert_eq!(rig.log.dead_letter_counts().await.unwrap()["s"], 10_499);
}

#[tokio::test(start_paused = true)]
async fn a_new_address_gets_the_retries_beyond_memory_at_once_in_any_order() {
    for order in [Order::Unordered, Order::Key, Order::Strict] {
        let mut failing = route(Sink::new(|_| RETRY), 9);
        failing.policy.backoff_delay = 30 * MINUTE;
        let rig = Rig::new(failing, 1500, 0).await;
        let first = feed(&rig).await;
        sleep(MINUTE).await;
        rig.save(&first).await;
        drop(first);
        let dispatcher = feed(&rig).await;
        sleep(MINUTE).await;
        let mended = Sink::new(|_| Answer::Accept);
        rig.subscriber.set_route(Route { order, ..route(mended.clone(), 0) });
        sleep(MINUTE).await;
        let mut ids = mended.ids();
        ids.sort_by_key(|id| match order {
            Order::Unordered => *id,
            Order::Key => id % 3,
            Order::Strict => 0,
        });
        assert_eq!((ids.len(), dispatcher.unsettled()), (1500, 0), "{order:?}");
        assert!(ids.chunks(500).all(|some| some.is_sorted_by(|one, next| one < next)), "{order:?}");
    }
}

#[tokio::test(start_paused = true)]
async fn retries_that_an_order_kept_in_memory_stop_no_new_event_once_it_is_dropped() {
    let sink = Sink::new(|event| if event.id() == "1500" { Answer::Accept } else { RETRY });
    let mut failing = route(sink.clone(), 9);
    failing.policy.backoff_delay = 30 * MINUTE;
    let rig = Rig::new(failing.clone(), 1500, 0).await;
    let dispatcher = feed(&rig).await;
    for order in [Order::Strict, Order::Unordered] {
        sleep(MINUTE).await;
        rig.subscriber.set_route(Route { order, ..failing.clone() });
    }
    rig.log.append(vec![event(1500)], Origin::Producer).await.unwrap();
    let last = Position { partition: Partition::FIRST, offset: Offset::new(1500) };
    assert!(dispatcher.offer(&rig.log.read(last, 1).await.unwrap().records[0]));
    sleep(MINUTE).await;
    assert_eq!(sink.ids().last(), Some(&1500));
}

#[tokio::test(start_paused = true)]
async fn a_new_address_gets_the_retries_at_once_after_a_restart_too() {
    let mut failing = route(Sink::new(|_| RETRY), 9);
    failing.policy.backoff_delay = 30 * MINUTE;
    let rig = Rig::new(failing, 1500, 0).await;
    let first = feed(&rig).await;
    sleep(MINUTE).await;
    rig.save(&first).await;
    drop(first);
    let mended = Sink::new(|_| Answer::Accept);
    rig.subscriber.set_route(route(mended.clone(), 0));
    let dispatcher = feed(&rig).await;
    sleep(MINUTE).await;
    assert_eq!((mended.ids().len(), dispatcher.unsettled()), (1500, 0));
}
