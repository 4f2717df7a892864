//! Routing over a memory log, on a paused clock.

use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use axum::http::HeaderValue;
use leat_channel::{Limits, MemoryLog, Offset, Partition, Position};
use leat_dispatcher::{Outcome, Policy, Request, Route, Target, Unresolved};
use leat_event::Draft;
use leat_filter::{Comparison, Filter};
use parking_lot::Mutex;

use crate::{Arrival, Channel, ChannelOptions, DataPlane};

#[derive(Debug, Default)]
struct Sink {
    delay: Duration,
    ids: Mutex<Vec<u64>>,
}

#[async_trait]
impl Target for Sink {
    async fn deliver(&self, request: Request<'_>) -> Outcome {
        tokio::time::sleep(self.delay).await;
        self.ids.lock().push(request.event.id().parse().unwrap());
        Outcome::Accepted(Vec::new())
    }

    fn address(&self) -> &str {
        "test://sink"
    }
}

impl Sink {
    fn sorted(&self) -> Vec<u64> {
        let mut ids = self.ids.lock().clone();
        ids.sort_unstable();
        ids
    }
}

pub(crate) fn new_log() -> Arc<MemoryLog> {
    Arc::new(MemoryLog::new(Limits {
        quota: 1 << 24,
        dead_letter_quota: 0,
        retention: Duration::ZERO,
    }))
}

pub(crate) fn open(plane: &DataPlane, log: &Arc<MemoryLog>) -> Arc<Channel> {
    let options = ChannelOptions {
        place: None,
        label: "test".into(),
        is_broker: false,
        volatile: false,
        has_common_rules: false,
        admits_producers: true,
        dedup_window: None,
        guard: None,
    };
    plane.add_channel("/test", log.clone(), options)
}

fn to(subscriber: Arc<dyn Target>) -> Route {
    let namespace = HeaderValue::from_static("default");
    let policy = Policy::default();
    Route {
        subscriber,
        has_no_path: false,
        identity: "".into(),
        reply: None,
        dead_letter_sink: None,
        policy,
        concurrency: 8,
        controls: Default::default(),
        order: Default::default(),
        namespace,
    }
}

pub(crate) fn nowhere() -> Route {
    to(Arc::new(Unresolved("absent".into())))
}

fn of_type(kind: &str) -> Filter {
    Filter::Compare { attribute: "type".into(), how: Comparison::Exact, value: kind.into() }
}

async fn post(channel: &Channel, numbers: std::ops::Range<u64>) {
    let event = |n: u64| Draft::new(&n.to_string(), "/s", ["even", "odd"][n as usize % 2]).unwrap();
    let events = numbers.map(|number| event(number).finish().unwrap()).collect();
    channel.append(events, Arrival::Posted).await.unwrap();
}

async fn advance(seconds: u64) {
    tokio::time::sleep(Duration::from_secs(seconds)).await;
}

#[tokio::test(start_paused = true)]
async fn a_slow_subscriber_delays_nobody_and_gets_each_event_once() {
    let channel = open(&DataPlane::default(), &new_log());
    let fast = Arc::new(Sink::default());
    let slow = Arc::new(Sink { delay: Duration::from_secs(1), ..Sink::default() });
    channel.subscribe(&"fast".into(), Filter::EVERYTHING, to(fast.clone())).await.unwrap();
    channel.subscribe(&"slow".into(), of_type("odd"), to(slow.clone())).await.unwrap();
    for round in 0..3 {
        post(&channel, round * 3000..(round + 1) * 3000).await;
        advance(1).await;
        assert_eq!(fast.sorted(), Vec::from_iter(0..(round + 1) * 3000));
        assert!(!channel.is_drained(&"slow".into()).await.unwrap());
        advance(100 + round * 200).await;
    }
    assert_eq!(slow.sorted(), Vec::from_iter((1..9000).step_by(2)));
    assert!(channel.is_drained(&"slow".into()).await.unwrap());
}

#[tokio::test(start_paused = true)]
async fn a_backlog_keeps_the_filter_it_arrived_under_through_restarts() {
    let (log, spec) = (new_log(), leat_channel::SubscriberSpec::from("s"));
    for (round, filter) in (0..).zip([of_type("even"), of_type("odd"), Filter::NOTHING]) {
        let plane = DataPlane::default();
        let channel = open(&plane, &log);
        channel.subscribe(&spec, filter, nowhere()).await.unwrap();
        post(&channel, round * 2000..(round + 1) * 2000).await;
        advance(20).await;
        plane.shut_down(std::future::pending()).await.unwrap();
    }
    let (channel, sink) = (open(&DataPlane::default(), &log), Arc::new(Sink::default()));
    channel.subscribe(&spec, Filter::NOTHING, nowhere()).await.unwrap();
    assert_eq!(
        channel.backlog(&spec.id, crate::inspect::Effort::Thorough).await.unwrap().events,
        2000
    );
    channel.subscribe(&spec, Filter::NOTHING, to(sink.clone())).await.unwrap();
    advance(5).await;
    assert_eq!(sink.sorted(), Vec::from_iter((0..2000).step_by(2).chain((2001..4000).step_by(2))));
    assert!(channel.is_drained(&spec.id).await.unwrap());
}

#[tokio::test(start_paused = true)]
async fn a_filter_change_splits_the_log_exactly_even_ahead_of_the_reader() {
    let (channel, sink, spec) =
        (open(&DataPlane::default(), &new_log()), Arc::new(Sink::default()), "s".into());
    channel.subscribe(&spec, of_type("even"), to(sink.clone())).await.unwrap();
    advance(1).await;
    post(&channel, 0..4).await;
    channel.subscribe(&spec, of_type("odd"), to(sink.clone())).await.unwrap();
    post(&channel, 4..8).await;
    advance(1).await;
    assert_eq!(sink.sorted(), [0, 2, 5, 7]);
}

#[tokio::test(start_paused = true)]
async fn a_subscriber_that_matches_nothing_holds_nothing() {
    let log = new_log();
    let channel = open(&DataPlane::default(), &log);
    channel.subscribe(&"s".into(), of_type("other"), nowhere()).await.unwrap();
    post(&channel, 0..100).await;
    advance(20).await;
    let start = Position { partition: Partition::FIRST, offset: Offset::ZERO };
    assert_eq!(leat_channel::EventStore::read(&*log, start, 10).await.unwrap().records, []);
}
