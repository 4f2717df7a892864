use super::*;

const SECOND: Duration = Duration::from_secs(1);
const DOWN: Answer = Answer::Fail(Retryability::Unreachable);

impl Sink {
    /// Fails the event with that id for ever.
    fn failing_on(id: &'static str, failure: Answer) -> Arc<Self> {
        Self::new(move |event| if event.id() == id { failure } else { Answer::Accept })
    }

    fn millis(&self) -> Vec<u128> {
        self.seen.lock().iter().map(|(at, _)| at.as_millis()).collect()
    }

    fn of_key(&self, key: u64) -> Vec<u64> {
        self.ids().into_iter().filter(|id| id % 3 == key).collect()
    }
}

fn by_key(sink: &Arc<Sink>, retry: u32) -> Route {
    Route { order: Order::Key, ..route(sink.clone(), retry) }
}

fn with(controls: Controls, sink: &Arc<Sink>, retry: u32) -> Route {
    Route { controls, ..route(sink.clone(), retry) }
}

#[tokio::test(start_paused = true)]
async fn a_failing_key_holds_back_only_itself_until_it_is_dead_lettered() {
    let sink = Sink::failing_on("3", RETRY);
    let (rig, dispatcher) = run(by_key(&sink, 2), 12).await;
    assert_eq!([sink.of_key(0), sink.of_key(1)], [vec![0, 3, 3, 3, 6, 9], vec![1, 4, 7, 10]]);
    assert_eq!(sink.millis().iter().filter(|at| **at == 0).count(), 10);
    assert_eq!((rig.dead_attempts().await, dispatcher.unsettled()), (vec![3], 0));
}

#[tokio::test(start_paused = true)]
async fn followers_count_toward_the_bound_and_keep_their_places_through_a_restart() {
    let sink = Sink::failing_on("0", RETRY);
    let rig = Rig::new(by_key(&sink, 100), 30, 1 << 20).await;
    let dispatcher = rig.dispatcher(4).await;
    sleep(MINUTE).await;
    assert_eq!(
        (dispatcher.snapshot(Offset::ZERO).blocked_by_key, sink.of_key(1)),
        ([3, 6, 9].map(Offset::new).into(), vec![1, 4, 7])
    );
    rig.save(&dispatcher).await;
    drop(dispatcher);
    let _dispatcher = rig.dispatcher(100).await;
    sleep(MINUTE).await;
    assert!(sink.of_key(0).iter().all(|id| *id == 0) && sink.of_key(1).len() == 10);
    let mended = Sink::new(|_| Answer::AcceptSlowly);
    rig.subscriber.set_route(by_key(&mended, 0));
    sleep(MINUTE).await;
    assert_eq!((mended.ids(), mended.millis()[9]), ((0..30).step_by(3).collect(), 9000));
}

#[tokio::test(start_paused = true)]
async fn the_order_can_be_changed_while_events_wait() {
    let sink = Sink::new(|_| RETRY);
    let (rig, dispatcher) = run(route(sink.clone(), 100), 9).await;
    let mended = Sink::new(|_| Answer::AcceptSlowly);
    rig.subscriber.set_route(by_key(&mended, 0));
    sleep(SECOND / 2).await;
    assert_eq!(mended.ids(), [0, 1, 2]);
    rig.subscriber.set_route(route(mended.clone(), 0));
    sleep(60 * MINUTE).await;
    assert_eq!((mended.ids().len(), dispatcher.unsettled()), (9, 0));
}

#[tokio::test(start_paused = true)]
async fn a_rate_paces_retries_too_and_a_new_one_applies_at_once() {
    let sink = Sink::failing_on("0", RETRY);
    let paced = |interval| with(Controls { interval, ..Controls::default() }, &sink, 2);
    let (rig, _dispatcher) = run(paced(25 * SECOND), 5).await;
    assert_eq!(sink.millis(), [0, 25_000, 50_000]);
    // The interval is longer than any backoff with its jitter, so that the rate alone decides.
    rig.subscriber.set_route(paced(3 * SECOND));
    sleep(MINUTE).await;
    assert_eq!(sink.millis()[3..], [60_000, 63_000, 66_000, 69_000]);
}

#[tokio::test(start_paused = true)]
async fn a_pause_spends_nothing_and_holds_even_those_that_waited_for_their_turn() {
    let sink = Sink::new(|_| Answer::Accept);
    let (rig, dispatcher) =
        run(with(Controls { interval: 2 * MINUTE, ..Controls::default() }, &sink, 0), 9).await;
    rig.subscriber.set_route(with(Controls { is_paused: true, ..Controls::default() }, &sink, 0));
    sleep(60 * MINUTE).await;
    assert_eq!((sink.ids(), dispatcher.unsettled()), (vec![0], 8));
    rig.subscriber.set_route(route(sink.clone(), 0));
    sleep(SECOND).await;
    assert_eq!((sink.ids().len(), rig.dead_attempts().await), (9, vec![]));
}

#[tokio::test(start_paused = true)]
async fn a_sink_that_is_down_gets_one_probe_at_a_time_and_then_more_and_more() {
    let back = Instant::now() + MINUTE;
    let sink = Sink::new(move |_| if Instant::now() < back { DOWN } else { Answer::AcceptSlowly });
    let route = Route {
        concurrency: 8,
        ..with(Controls { holds_when_down: true, ..Controls::default() }, &sink, 0)
    };
    let (rig, dispatcher) = run(route, 40).await;
    assert!(rig.subscriber.is_holding());
    assert_eq!(
        sink.millis(),
        [0, 100, 300, 700, 1500, 3100, 6300, 12_700, 22_700, 32_700, 42_700, 52_700]
    );
    sleep(MINUTE).await;
    let waves: Vec<_> = sink.millis()[12..].chunk_by(PartialEq::eq).map(<[_]>::len).collect();
    assert_eq!(waves[..5], [1, 2, 4, 8, 8]);
    assert_eq!((dispatcher.unsettled(), rig.dead_attempts().await), (0, vec![]));
}

fn holding() -> Controls {
    Controls { holds_when_down: true, ..Controls::default() }
}

#[tokio::test(start_paused = true)]
async fn events_that_take_the_sink_down_each_time_keep_no_other_from_it() {
    let sink = Sink::new(|event| if event.id().len() == 1 { DOWN } else { Answer::Accept });
    let (rig, dispatcher) = run(Route { concurrency: 1, ..with(holding(), &sink, 0) }, 40).await;
    sleep(2 * MINUTE).await;
    assert_eq!((dispatcher.unsettled(), rig.dead_attempts().await), (10, vec![]));
}

#[tokio::test(start_paused = true)]
async fn a_sink_that_is_down_half_the_time_costs_no_attempt() {
    let random = Mutex::new(fastrand::Rng::with_seed(1));
    let sink = Sink::new(move |_| if random.lock().bool() { DOWN } else { Answer::Accept });
    let (rig, dispatcher) = run(with(holding(), &sink, 0), 60).await;
    sleep(10 * MINUTE).await;
    assert_eq!((dispatcher.unsettled(), rig.dead_attempts().await), (0, vec![]));
}

#[tokio::test(start_paused = true)]
async fn an_order_that_is_asked_for_during_an_outage_holds_afterwards() {
    let back = Instant::now() + 2 * MINUTE;
    let sink = Sink::new(move |_| if Instant::now() < back { DOWN } else { Answer::AcceptSlowly });
    let (rig, _dispatcher) = run(Route { concurrency: 64, ..with(holding(), &sink, 0) }, 30).await;
    rig.subscriber.set_route(Route { order: Order::Key, ..with(holding(), &sink, 0) });
    sleep(MINUTE).await;
    sink.seen.lock().clear();
    sleep(MINUTE).await;
    assert_eq!(sink.of_key(1), (1..30).step_by(3).collect::<Vec<_>>());
}

#[tokio::test(start_paused = true)]
async fn what_waits_for_its_rate_does_not_pass_a_breaker_that_has_opened() {
    let sink = Sink::new(|_| Answer::Hang);
    let mut route = with(Controls { interval: SECOND, ..holding() }, &sink, 0);
    route.policy.timeout = SECOND * 3 / 2;
    let _running = run(route, 9).await;
    assert!(
        sink.millis()[2..].windows(2).all(|pair| pair[1] - pair[0] > 1500),
        "{:?}",
        sink.millis()
    );
}

#[tokio::test(start_paused = true)]
async fn events_that_draw_a_503_keep_later_ones_waiting_only_for_seconds() {
    for (order, busy, seconds) in [
        (Order::Unordered, Answer::Busy(Duration::ZERO, None), 3),
        (Order::Key, Answer::Busy(Duration::ZERO, None), 3),
        (Order::Unordered, Answer::Busy(2 * SECOND, None), 8),
        (Order::Unordered, Answer::Busy(Duration::ZERO, Some(5 * SECOND)), 8),
    ] {
        let is_poison = |event: &Event| event.id().parse::<u64>().unwrap() < 200;
        let sink = Sink::new(move |event| if is_poison(event) { busy } else { Answer::Accept });
        let rig =
            Rig::new(Route { order, concurrency: 64, ..with(holding(), &sink, 0) }, 0, 1 << 20)
                .await;
        let keyed = |number: u64| event(number).with_extension("partitionkey", &number.to_string());
        rig.log.append((0..300).map(keyed).collect(), Origin::Producer).await.unwrap();
        let dispatcher = rig.dispatcher(10_000).await;
        sleep(seconds * SECOND).await;
        assert_eq!((dispatcher.unsettled(), rig.dead_attempts().await), (200, vec![]));

        // Once only the failing events are left, a new one does not wait for their pause.
        sleep(10 * MINUTE).await;
        rig.log.append(vec![keyed(300)], Origin::Producer).await.unwrap();
        let at = Position { partition: Partition::FIRST, offset: Offset::new(300) };
        assert!(dispatcher.offer(&rig.log.read(at, 1).await.unwrap().records[0]));
        sleep(if seconds == 3 { SECOND / 2 } else { 12 * SECOND }).await;
        assert!(sink.ids().contains(&300), "{busy:?}");
    }
}

/// Starts dispatchers for three partitions of one subscriber, with three events in each.
async fn on_three_partitions(route: Route) -> (Rig, Vec<PartitionDispatcher>) {
    let (rig, mut dispatchers) = (Rig::new(route, 3, 1 << 20).await, Vec::new());
    for _ in 0..3 {
        dispatchers.push(rig.dispatcher(100).await);
    }
    (rig, dispatchers)
}

#[tokio::test(start_paused = true)]
async fn the_concurrency_limit_holds_across_partitions_and_new_routes() {
    let sink = Sink::new(|_| Answer::AcceptSlowly);
    let limited = |concurrency| Route { concurrency, ..route(sink.clone(), 0) };
    let (rig, _dispatchers) = on_three_partitions(limited(3)).await;
    for _ in 0..100 {
        sleep(SECOND / 10).await;
        rig.subscriber.set_route(limited(1));
    }
    assert_eq!(sink.millis(), [0, 0, 0, 1000, 2000, 3000, 4000, 5000, 6000]);
}

#[tokio::test(start_paused = true)]
async fn what_waits_for_a_slot_obeys_a_later_pause_and_rate() {
    let sink = Sink::new(|_| Answer::AcceptSlowly);
    let single = |controls| Route { concurrency: 1, ..with(controls, &sink, 0) };
    let (rig, _dispatchers) = on_three_partitions(single(Controls::default())).await;
    sleep(SECOND / 2).await;
    rig.subscriber.set_route(single(Controls { is_paused: true, ..Controls::default() }));
    sleep(MINUTE - SECOND / 2).await;
    rig.subscriber.set_route(single(Controls { interval: 25 * SECOND, ..Controls::default() }));
    sleep(MINUTE).await;
    assert_eq!(sink.millis(), [0, 60_000, 85_000, 110_000]);
}

#[tokio::test(start_paused = true)]
async fn a_target_that_starts_late_gets_no_burst_beyond_the_rate() {
    #[derive(Debug)]
    struct Cold(Instant, Arc<Sink>);

    #[async_trait]
    impl Target for Cold {
        async fn deliver(&self, request: Request<'_>) -> Outcome {
            tokio::time::sleep_until(self.0).await;
            request.in_time(self, self.1.deliver(request)).await
        }

        fn address(&self) -> &str {
            "test://cold"
        }
    }

    let sink = Sink::new(|_| Answer::Accept);
    let subscriber = Arc::new(Cold(Instant::now() + 10 * SECOND, sink.clone()));
    let paced = with(Controls { interval: SECOND, ..Controls::default() }, &sink, 0);
    let _running = run(Route { subscriber, ..paced }, 3).await;
    assert_eq!(sink.millis(), [10_000, 11_000, 12_000]);
}
