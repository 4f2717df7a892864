//! What every backend must do.

use std::path::PathBuf;

use leat_platform::files::{Disk, Files};

use super::*;

/// A backend under test.
pub(super) trait Backend: Sized {
    async fn new(limits: Limits) -> Self;

    fn log(&self) -> Arc<dyn Log>;

    /// Forgets whatever the backend would forget in a restart that keeps its events.
    async fn restart(&mut self) {}
}

struct Memory(Arc<MemoryLog>);

impl Backend for Memory {
    async fn new(limits: Limits) -> Self {
        Self(Arc::new(MemoryLog::new(limits)))
    }

    fn log(&self) -> Arc<dyn Log> {
        self.0.clone()
    }
}

pub(super) struct Sled {
    pub dir: tempfile::TempDir,
    limits: Limits,
    pub provider: SledProvider,
    log: Arc<dyn Log>,
}

impl Sled {
    pub async fn on(limits: Limits, files: impl Files) -> Self {
        let dir = tempfile::tempdir().unwrap();
        let provider = SledProvider::new(dir.path(), limits, None, files);
        let log = provider.open(&channel("log"), &()).await.unwrap();
        Self { dir, limits, provider, log }
    }

    pub fn path(&self, within: &str) -> PathBuf {
        self.dir.path().join("channels").join(channel("log").to_string()).join(within)
    }

    pub async fn stop(&self) {
        self.log.close().await;
        self.provider.close().await;
    }

    pub async fn try_restart(&mut self) -> Result<(), LogError> {
        self.stop().await;
        self.provider = SledProvider::new(self.dir.path(), self.limits, None, Disk);
        self.log = self.provider.open(&channel("log"), &()).await?;
        Ok(())
    }

    pub fn verify(&self) -> Inspection {
        ChannelFolders::new(self.dir.path()).verify().unwrap().remove(0).1.unwrap()
    }
}

impl Backend for Sled {
    async fn new(limits: Limits) -> Self {
        Self::on(limits, Disk).await
    }

    fn log(&self) -> Arc<dyn Log> {
        self.log.clone()
    }

    async fn restart(&mut self) {
        self.try_restart().await.unwrap();
    }
}

macro_rules! cases {
    ($module:ident, $backend:ty, $mark:meta, [$($case:ident),* $(,)?]) => {
        mod $module {
            use super::*;
            $(#[tokio::test] #[$mark] async fn $case() { super::$case::<$backend>().await })*
        }
    };
}

macro_rules! contract {
    ($module:ident, $backend:ty, $mark:meta) => {
        cases!(
            $module,
            $backend,
            $mark,
            [
                events_read_back_in_order_from_any_offset,
                concurrent_batches_stay_whole,
                a_waiting_reader_wakes_on_append,
                a_new_subscriber_starts_at_the_end_and_keeps_its_offset,
                progress_and_parked_deliveries_come_back,
                a_checkpoint_moves_only_those_it_names,
                a_delivery_is_dead_lettered_once,
                letters_leave_the_queue_and_their_fates_are_kept,
                a_filter_history_outlives_a_restart,
                a_new_subscriber_starts_where_it_asks_with_its_filter_history,
                metadata_is_replaced_and_removed,
            ]
        );
    };
}

/// Backends that enforce [`Limits`] themselves.
macro_rules! local_contract {
    ($module:ident, $backend:ty) => {
        cases!(
            $module,
            $backend,
            cfg(test),
            [
                a_full_log_refuses_producers_first_and_names_the_holder,
                only_settled_events_expire,
                a_parked_event_does_not_fill_the_log_with_settled_ones,
                a_full_dead_letter_queue_refuses,
                thinning_keeps_just_what_is_parked_in_flight_or_wanted,
                retries_count_toward_the_quota,
                only_so_many_fates_are_kept_and_the_rest_are_not_guessed,
                a_time_is_found_among_the_records,
                all_is_forgotten_of_a_subscriber_that_goes,
            ]
        );
    };
}

/// Backends with streams.
#[cfg(any(feature = "nats", feature = "rabbitmq"))]
macro_rules! stream_contract {
    ($module:ident, $server:ty, $mark:meta) => {
        mod $module {
            use super::streams::*;
            use super::*;

            contract!(common, On<$server>, $mark);
            cases!(times, On<$server>, $mark, [a_time_is_found_among_the_records]);
            cases!(
                replicas,
                $server,
                $mark,
                [
                    a_partition_moves_with_its_last_checkpoint,
                    a_large_state_comes_back_from_its_snapshots,
                    large_letters_survive_and_an_emptied_queue_takes_new_ones,
                    a_lease_passes_on_with_its_note,
                ]
            );
        }
    };
}

contract!(memory, Memory, cfg(test));
contract!(sled, Sled, cfg(test));
#[cfg(feature = "kafka")]
contract!(mock_kafka, kafka::Mock, cfg(test));
#[cfg(feature = "kafka")]
contract!(real_kafka, kafka::Real, ignore = "needs Kafka at KAFKA_BOOTSTRAP");
#[cfg(feature = "nats")]
stream_contract!(nats, streams::Nats, ignore = "needs NATS at NATS_URL");
#[cfg(feature = "rabbitmq")]
stream_contract!(rabbitmq, streams::Rabbitmq, ignore = "needs RabbitMQ at RABBITMQ_URL");
local_contract!(memory_limits, Memory);
local_contract!(sled_limits, Sled);

async fn events_read_back_in_order_from_any_offset<B: Backend>() {
    let mut backend = B::new(ROOMY).await;
    backend.log().append((0..700).map(event).collect(), Origin::Producer).await.unwrap();
    backend.restart().await;
    let log = backend.log();
    append(&*log, 700..705).await;
    let records = read_all(&*log, Offset::ZERO).await;
    assert_eq!(numbers(&records), Vec::from_iter(0..705));
    for index in [650, 0, 333, 699, 704] {
        let page = log.read(at(records[index].offset.get()), 1).await.unwrap();
        assert_eq!(page.records, [records[index].clone()]);
        assert_eq!(page.records[0].event, event(index as u64));
    }
    let end = log.end(Partition::FIRST).await.unwrap();
    assert_eq!(log.read(at(end.get()), 10).await.unwrap(), Page { records: Vec::new(), next: end });
}

async fn concurrent_batches_stay_whole<B: Backend>() {
    let backend = B::new(ROOMY).await;
    let mut appends = tokio::task::JoinSet::new();
    for batch in 0..50 {
        let (log, events) = (backend.log(), (batch * 3..batch * 3 + 3).map(event).collect());
        appends.spawn(async move { log.append(events, Origin::Producer).await.unwrap() });
    }
    appends.join_all().await;
    let mut read = numbers(&read_all(&*backend.log(), Offset::ZERO).await);
    assert!(read.chunks(3).all(|batch| batch == [batch[0], batch[0] + 1, batch[0] + 2]));
    read.sort_unstable();
    assert_eq!(read, Vec::from_iter(0..150));
}

async fn a_waiting_reader_wakes_on_append<B: Backend>() {
    let backend = B::new(ROOMY).await;
    let log = backend.log();
    let reader = async {
        log.wait_for(at(0)).await;
        log.read(at(0), 10).await.unwrap().records
    };
    let (records, ()) = tokio::join!(reader, append(&*log, 7..8));
    assert_eq!(numbers(&records), [7]);
}

async fn a_new_subscriber_starts_at_the_end_and_keeps_its_offset<B: Backend>() {
    let mut backend = B::new(ROOMY).await;
    append(&*backend.log(), 0..3).await;
    let start = resume(&*backend.log(), "a").await.progress.next;
    append(&*backend.log(), 3..5).await;
    backend.restart().await;
    let log = backend.log();
    assert_eq!(resume(&*log, "a").await.progress.next, start);
    assert_eq!(numbers(&read_all(&*log, start).await), [3, 4]);
}

async fn progress_and_parked_deliveries_come_back<B: Backend>() {
    let mut backend = B::new(ROOMY).await;
    let log = backend.log();
    resume(&*log, "a").await;
    append(&*log, 0..10).await;
    for (offset, attempts) in [(1, 1), (2, 1), (2, 2), (9, 1)] {
        log.park(&"a".into(), at(offset), parked(attempts)).await.unwrap();
    }
    log.checkpoint(Partition::FIRST, vec![checkpoint("a", 8, &[5], &[1])]).await.unwrap();
    backend.restart().await;
    let resumed = resume(&*backend.log(), "a").await;
    assert_eq!(
        resumed.progress,
        Progress { next: Offset::new(8), in_flight: vec![Offset::new(5)] }
    );
    assert_eq!(
        (resumed.parked.count, resumed.parked.offsets),
        (2, Offset::new(2)..Offset::new(10))
    );
    let log = backend.log();
    let sooner = Parked { due: parked(1).parked_at, stage: Stage::DeadLetterQueue, ..parked(1) };
    log.park(&"a".into(), at(9), sooner.clone()).await.unwrap();
    let page =
        async |from, max| log.parked(&"a".into(), Partition::FIRST, from, max).await.unwrap();
    let [second, ninth] = [(Offset::new(2), parked(2)), (Offset::new(9), sooner)];
    assert_eq!(page(ParkedFrom::Offset(Offset::ZERO), 9).await, [second.clone(), ninth.clone()]);
    assert_eq!(page(ParkedFrom::Due(ninth.1.due, Offset::new(10)), 9).await, [second]);
    assert_eq!(page(ParkedFrom::Due(Timestamp::MIN, Offset::ZERO), 1).await, [ninth]);
    assert_eq!(log.subscriber_states(&"a".into()).await.unwrap()[0].1.parked.given_up, 1);
}

async fn a_checkpoint_moves_only_those_it_names<B: Backend>() {
    let mut backend = B::new(ROOMY).await;
    let log = backend.log();
    resume(&*log, "a").await;
    resume(&*log, "b").await;
    append(&*log, 0..6).await;
    let both = vec![checkpoint("a", 2, &[], &[]), checkpoint("b", 2, &[], &[])];
    log.checkpoint(Partition::FIRST, both).await.unwrap();
    backend.restart().await;
    let log = backend.log();
    resume(&*log, "a").await;
    let with_stranger = vec![checkpoint("a", 4, &[], &[]), checkpoint("c", 1, &[], &[])];
    log.checkpoint(Partition::FIRST, with_stranger).await.unwrap();
    backend.restart().await;
    for (id, next) in [("a", 4), ("b", 2), ("c", 6)] {
        assert_eq!(resume(&*backend.log(), id).await.progress.next, Offset::new(next), "{id}");
    }
}

async fn a_delivery_is_dead_lettered_once<B: Backend>() {
    let mut backend = B::new(ROOMY).await;
    for number in [0, 1, 0] {
        backend.log().dead_letter(letter(number)).await.unwrap();
    }
    backend.restart().await;
    let log = backend.log();
    log.dead_letter(letter(1)).await.unwrap();
    let first = log.dead_letters(None, 1).await.unwrap();
    let rest = log.dead_letters(Some(first[0].0), 10).await.unwrap();
    let letters: Vec<_> = first.into_iter().chain(rest).map(|(_, letter)| letter).collect();
    assert_eq!(letters, [letter(0), letter(1)]);
}

async fn letters_leave_the_queue_and_their_fates_are_kept<B: Backend>() {
    let mut backend = B::new(ROOMY).await;
    resume(&*backend.log(), "a").await;
    for number in 0..3 {
        backend.log().dead_letter(letter(number)).await.unwrap();
    }
    let (number, second) = backend.log().dead_letters(None, 9).await.unwrap().remove(1);
    let fates = [
        Fate::new(FateKind::Purged, second.failed_delivery),
        Fate::new(FateKind::SentToSink, letter(7).failed_delivery),
    ];
    backend
        .log()
        .record_fates([Some(number), None].into_iter().zip(fates.clone()).collect())
        .await
        .unwrap();
    backend.restart().await;
    let (log, stored_at) = (backend.log(), letter(0).failed_delivery.stored_at);
    let left = async || {
        log.dead_letters(None, 9)
            .await
            .unwrap()
            .into_iter()
            .map(|(_, letter)| letter)
            .collect::<Vec<_>>()
    };
    assert_eq!(left().await, [letter(0), letter(2)]);
    assert_eq!(log.dead_letter_counts().await.unwrap(), [("a".into(), 2)].into());
    let [purged, sent] = fates.map(FateLookup::Found);
    for (offset, expected) in [(1, purged), (7, sent), (8, FateLookup::NeverFailed)] {
        assert_eq!(log.fate(&"a".into(), at(offset), stored_at).await.unwrap(), expected);
    }
    log.dead_letter(letter(1)).await.unwrap();
    assert_eq!(left().await, [letter(0), letter(2), letter(1)]);
}

async fn only_so_many_fates_are_kept_and_the_rest_are_not_guessed<B: Backend>() {
    let mut backend = B::new(ROOMY).await;
    resume(&*backend.log(), "a").await;
    let fates = (1..=10_001)
        .map(|number| (None, Fate::new(FateKind::SentToSink, letter(2 * number).failed_delivery)));
    backend.log().record_fates(fates.collect()).await.unwrap();
    backend.restart().await;
    let fate = async |offset| {
        backend
            .log()
            .fate(&"a".into(), at(offset), letter(0).failed_delivery.stored_at)
            .await
            .unwrap()
    };
    assert_eq!([fate(2).await, fate(5).await], [FateLookup::Forgotten, FateLookup::NeverFailed]);
}

async fn a_time_is_found_among_the_records<B: Backend>() {
    let backend = B::new(ROOMY).await;
    let log = backend.log();
    append(&*log, 0..40).await;
    let records = read_all(&*log, Offset::ZERO).await;
    for time in
        records.iter().map(|record| record.stored_at).chain([Timestamp::UNIX_EPOCH, Timestamp::MAX])
    {
        let first = records.partition_point(|record| record.stored_at < time);
        assert_eq!(log.positions_at(time).await.unwrap(), [at(first as u64)]);
    }
}

async fn fill(log: &dyn Log, origin: Origin) -> (u64, AppendError) {
    for accepted in 0..1000 {
        if let Err(refusal) = log.append(vec![event(accepted)], origin).await {
            return (accepted, refusal);
        }
    }
    panic!("the quota never took effect");
}

async fn a_full_log_refuses_producers_first_and_names_the_holder<B: Backend>() {
    let backend = B::new(Limits { quota: 100_000, ..ROOMY }).await;
    let log = backend.log();
    resume(&*log, "fast").await;
    resume(&*log, "slow").await;
    append(&*log, 0..1).await;
    log.checkpoint(Partition::FIRST, vec![checkpoint("fast", 1, &[], &[])]).await.unwrap();

    let (accepted, refusal) = fill(&*log, Origin::Producer).await;
    assert!((60..80).contains(&accepted), "{accepted}");
    assert!(refusal.to_string().contains("slow holds"), "{refusal}");
    let (more, _) = fill(&*log, Origin::Internal).await;
    let (replies, _) = fill(&*log, Origin::Subscriber).await;
    assert!([more, replies].iter().all(|count| (7..12).contains(count)), "{more} {replies}");
    assert_eq!(read_all(&*log, Offset::ZERO).await.len() as u64, 1 + accepted + more + replies);

    let end = log.end(Partition::FIRST).await.unwrap();
    let settled =
        vec![checkpoint("fast", end.get(), &[], &[]), checkpoint("slow", end.get(), &[], &[])];
    log.checkpoint(Partition::FIRST, settled).await.unwrap();
    assert!(fill(&*log, Origin::Producer).await.0 >= accepted);
    let oversized = log.append((0..200).map(event).collect(), Origin::Producer).await;
    assert!(matches!(oversized, Err(AppendError::TooLarge { .. })));
}

async fn only_settled_events_expire<B: Backend>() {
    let mut backend = B::new(Limits { retention: Duration::ZERO, ..ROOMY }).await;
    let log = backend.log();
    resume(&*log, "a").await;
    for number in 0..4 {
        append(&*log, number..number + 1).await;
        log.trim().await.unwrap();
    }
    log.park(&"a".into(), at(1), parked(1)).await.unwrap();
    for (in_flight, released, kept) in
        [(&[2][..], &[][..], &[1, 2][..]), (&[2], &[1], &[2]), (&[], &[], &[])]
    {
        log.checkpoint(Partition::FIRST, vec![checkpoint("a", 4, in_flight, released)])
            .await
            .unwrap();
        log.trim().await.unwrap();
        assert_eq!(numbers(&read_all(&*log, Offset::ZERO).await), kept);
    }
    log.unsubscribe(&"a".into()).await.unwrap();
    backend.restart().await;
    assert_eq!(backend.log().end(Partition::FIRST).await.unwrap(), Offset::new(4));
}

async fn a_full_dead_letter_queue_refuses<B: Backend>() {
    let backend = B::new(Limits { dead_letter_quota: 2000, ..ROOMY }).await;
    backend.log().dead_letter(letter(0)).await.unwrap();
    assert!(matches!(
        backend.log().dead_letter(letter(1)).await,
        Err(AppendError::DeadLettersFull)
    ));
}

async fn a_filter_history_outlives_a_restart<B: Backend>() {
    let mut backend = B::new(ROOMY).await;
    resume(&*backend.log(), "a").await;
    for filter_history in
        ["short".to_owned(), "long".repeat(10_000), noise(10_000), "short again".to_owned()]
    {
        backend
            .log()
            .save_filter_history(&"a".into(), Partition::FIRST, filter_history.clone())
            .await
            .unwrap();
        backend.restart().await;
        assert_eq!(resume(&*backend.log(), "a").await.filter_history, Some(filter_history));
    }
}

async fn a_new_subscriber_starts_where_it_asks_with_its_filter_history<B: Backend>() {
    let mut backend = B::new(ROOMY).await;
    append(&*backend.log(), 0..5).await;
    let (start, filter_history) = (Start::At([at(2)].into()), Some("first".to_owned()));
    let subscriber =
        SubscriberSpec { start, filter_history, ..subscriber_spec(&*backend.log(), "a") };
    backend.log().subscribe(&subscriber).await.unwrap();
    backend.restart().await;
    let resumed = resume(&*backend.log(), "a").await;
    assert_eq!(
        (resumed.progress.next, resumed.filter_history),
        (Offset::new(2), subscriber.filter_history)
    );
}

async fn metadata_is_replaced_and_removed<B: Backend>() {
    let mut backend = B::new(ROOMY).await;
    assert_eq!(backend.log().metadata("key").await.unwrap(), None);
    backend.log().save_metadata("other", Some("kept".into())).await.unwrap();
    for text in [Some("first".to_owned()), Some("second".to_owned()), None] {
        backend.log().save_metadata("key", text.clone()).await.unwrap();
        backend.restart().await;
        assert_eq!(backend.log().metadata("key").await.unwrap(), text);
    }
    assert_eq!(backend.log().metadata("other").await.unwrap().as_deref(), Some("kept"));
}

async fn all_is_forgotten_of_a_subscriber_that_goes<B: Backend>() {
    let mut backend = B::new(ROOMY).await;
    resume(&*backend.log(), "a").await;
    append(&*backend.log(), 0..2).await;
    backend.log().save_filter_history(&"a".into(), Partition::FIRST, "rules".into()).await.unwrap();
    backend.log().park(&"a".into(), at(0), parked(1)).await.unwrap();
    backend.restart().await;
    backend.log().unsubscribe(&"a".into()).await.unwrap();
    resume(&*backend.log(), "a").await;
    backend.restart().await;
    let anew = resume(&*backend.log(), "a").await;
    assert_eq!(
        (anew.progress.next, anew.parked.count, anew.filter_history),
        (Offset::new(2), 0, None)
    );
}

async fn a_parked_event_does_not_fill_the_log_with_settled_ones<B: Backend>() {
    let mut backend = B::new(Limits { quota: 100_000, ..ROOMY }).await;
    let log = backend.log();
    resume(&*log, "a").await;
    append(&*log, 0..2).await;
    log.park(&"a".into(), at(1), parked(1)).await.unwrap();
    for start in (2..302).step_by(30) {
        append(&*log, start..start + 30).await;
        log.checkpoint(Partition::FIRST, vec![checkpoint("a", start + 30, &[], &[])])
            .await
            .unwrap();
    }
    backend.restart().await;
    let kept = numbers(&read_all(&*backend.log(), Offset::ZERO).await);
    assert!(kept.contains(&1) && kept.ends_with(&[300, 301]) && kept.is_sorted(), "{kept:?}");
}

/// Wants the events whose offsets are multiples of its number.
pub(super) struct Every(pub u64);

#[async_trait::async_trait]
impl Audience for Every {
    fn end(&self) -> Offset {
        Offset::MAX
    }

    fn needs_room(&self) -> bool {
        true
    }

    async fn wanted(&self, records: Vec<Record>, unread: &[(SubscriberId, Offset)]) -> Vec<Offset> {
        let is_wanted = |offset: &Offset| {
            offset.get().is_multiple_of(self.0) && unread.iter().any(|(_, from)| from <= offset)
        };
        records.iter().map(|record| record.offset).filter(is_wanted).collect()
    }
}

async fn thinning_keeps_just_what_is_parked_in_flight_or_wanted<B: Backend>() {
    let mut backend = B::new(Limits { quota: 400_000, ..ROOMY }).await;
    let log = backend.log();
    resume(&*log, "paused").await;
    resume(&*log, "busy").await;
    for number in 0..1500 {
        while log.append(vec![event(number)], Origin::Producer).await.is_err() {
            assert!(log.thin(&Every(100)).await.unwrap(), "no room for {number}");
        }
        if number % 100 == 7 {
            log.park(&"busy".into(), at(number), parked(1)).await.unwrap();
        }
        if number % 50 == 49 {
            log.checkpoint(Partition::FIRST, vec![checkpoint("busy", number, &[3], &[])])
                .await
                .unwrap();
        }
    }
    backend.restart().await;
    let mut kept = numbers(&read_all(&*backend.log(), Offset::ZERO).await);
    kept.retain(|number| *number < 1000);
    assert_eq!(kept, Vec::from_iter((0..1000).filter(|n| *n == 3 || [0, 7].contains(&(n % 100)))));
    assert_eq!(backend.log().losses().await, []);
}

async fn retries_count_toward_the_quota<B: Backend>() {
    let mut backend = B::new(Limits { quota: 100_000, ..ROOMY }).await;
    let (log, id) = (backend.log(), SubscriberId::from("a"));
    resume(&*log, "a").await;
    append(&*log, 0..1).await;
    let with_page = |number: u64| {
        let mut parked = parked(1);
        Arc::make_mut(&mut parked.failure).response = format!("{number:01000}");
        parked
    };
    for number in 0..200 {
        log.park(&id, at(number), with_page(0)).await.unwrap();
    }
    assert!((20_000..25_000).contains(&log.usage().unwrap().held), "equal failures are kept once");
    let mut count = 200;
    while log.park(&id, at(count), with_page(count)).await.is_ok() {
        count += 1;
    }
    assert!((250..280).contains(&count), "{count}");
    log.park(&id, at(0), parked(2)).await.unwrap();
    assert!(log.append(vec![event(1)], Origin::Producer).await.is_err());
    backend.restart().await;
    let all = Vec::from_iter(0..count);
    backend
        .log()
        .checkpoint(Partition::FIRST, vec![checkpoint("a", count, &[], &all)])
        .await
        .unwrap();
    assert!(backend.log().usage().unwrap().held < 2000);
    append(&*backend.log(), 1..2).await;
}
