//! The Kafka backend under the contract, and what only Kafka can bring about.

use leat_event::http::Format;
use leat_platform::{Lease, LeaseError, LeaseState};
use rdkafka::ClientConfig;
use rdkafka::admin::{AdminClient, AdminOptions, NewPartitions};
use rdkafka::client::DefaultClientContext;
use rdkafka::mocking::MockCluster;
use rdkafka::producer::{BaseProducer, BaseRecord, DefaultProducerContext, Producer};

use super::contract::Backend;
use super::*;
use crate::backends::kafka::{Cluster, Role, Spec, TopicConfig};

const TIMEOUT: Duration = Duration::from_secs(60);

pub(super) struct Real {
    spec: Spec,
    log: Arc<dyn Log>,
}

impl Real {
    async fn at(bootstrap: String, topic: &str) -> Self {
        let spec = Spec {
            cluster: Cluster { bootstrap, ..Cluster::default() },
            topics: vec![topic.to_owned()],
            topic_config: Some(TopicConfig { partitions: 1, ..TopicConfig::default() }),
            role: Role::Writer(Format::Binary),
            owner: "test".into(),
            dead_letter_topic: format!("{topic}.dead"),
            max_event_bytes: 1 << 20,
            source: None,
        };
        Self { log: open(&spec).await, spec }
    }

    fn client(&self) -> ClientConfig {
        ClientConfig::new().set("bootstrap.servers", &self.spec.cluster.bootstrap).clone()
    }

    fn admin(&self) -> AdminClient<DefaultClientContext> {
        self.client().create().unwrap()
    }
}

async fn open(spec: &Spec) -> Arc<dyn Log> {
    let log =
        crate::backends::kafka::open::open_with(spec.clone(), Arc::new(|record| record.event()))
            .await
            .unwrap();
    until(|| log.health() == Health::Good).await;
    log
}

async fn until(mut holds: impl FnMut() -> bool) {
    let wait = async {
        while !holds() {
            tokio::time::sleep(Duration::from_millis(10)).await;
        }
    };
    tokio::time::timeout(TIMEOUT, wait).await.unwrap();
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs Kafka at KAFKA_BOOTSTRAP"]
async fn a_lease_has_one_holder_and_passes_its_note_on() {
    async fn held(lease: &mut Box<dyn Lease>) -> Option<String> {
        let acquire = async {
            loop {
                if let LeaseState::Held { note } = lease.renew(Duration::from_millis(50)).await {
                    return note;
                }
            }
        };
        tokio::time::timeout(TIMEOUT, acquire).await.unwrap()
    }
    let (Real { spec, .. }, limits) = (Real::new(ROOMY).await, ROOMY);
    let settings = StorageSettings {
        total_disk_quota: None,
        data_dir: "".into(),
        disk_limits: limits,
        memory_limits: limits,
        max_event_bytes: 0,
    };
    let name = format!("{}-lease", spec.topics[0]);
    let (providers, spec) =
        (Providers::new(&settings), LeaseSpec { name, channel: ChannelSpec::Kafka(spec.into()) });
    let [mut first, mut second] = [(); 2].map(|()| providers.lease(&spec).unwrap());
    assert_eq!(held(&mut first).await, None);
    assert_eq!(second.save_note("mine".into()).await, Err(LeaseError::NotHeld));
    first.save_note("so far".into()).await.unwrap();
    drop(first);
    assert_eq!(held(&mut second).await.as_deref(), Some("so far"));
}

impl Backend for Real {
    async fn new(_: Limits) -> Self {
        let bootstrap = std::env::var("KAFKA_BOOTSTRAP").expect("see CONTRIBUTING.md");
        Self::at(bootstrap, &format!("contract-{:x}", fastrand::u64(..))).await
    }

    fn log(&self) -> Arc<dyn Log> {
        self.log.clone()
    }

    async fn restart(&mut self) {
        self.log.close().await;
        self.log = open(&self.spec).await;
    }
}

pub(super) struct Mock(Real, MockCluster<'static, DefaultProducerContext>);

impl Backend for Mock {
    async fn new(_: Limits) -> Self {
        let cluster = MockCluster::new(1).unwrap();
        for topic in ["events", "events.dead", "events.leat-state"] {
            cluster.create_topic(topic, 1, 1).unwrap();
        }
        Self(Real::at(cluster.bootstrap_servers(), "events").await, cluster)
    }

    fn log(&self) -> Arc<dyn Log> {
        self.0.log()
    }

    async fn restart(&mut self) {
        self.0.restart().await;
    }
}

#[tokio::test]
#[ignore = "needs Kafka at KAFKA_BOOTSTRAP"]
async fn transactions_leave_gaps_and_aborted_records_are_not_read() {
    let mut kafka = Real::new(ROOMY).await;
    let topic = kafka.spec.topics[0].clone();
    let producer: BaseProducer = kafka.client().set("transactional.id", &topic).create().unwrap();
    producer.init_transactions(TIMEOUT).unwrap();
    let log = kafka.log();
    let _ = tokio::time::timeout(Duration::from_millis(500), log.wait_for(at(0))).await;
    for (value, commits) in [("first", true), ("aborted", false), ("last", true)] {
        producer.begin_transaction().unwrap();
        producer.send(BaseRecord::<(), _>::to(&topic).payload(value)).unwrap();
        producer.flush(TIMEOUT).unwrap();
        if commits {
            producer.commit_transaction(TIMEOUT)
        } else {
            producer.abort_transaction(TIMEOUT)
        }
        .unwrap();
    }
    // The first round reads from the tail's cache, and the second from `History`.
    for _ in 0..2 {
        kafka.log().wait_for(at(5)).await;
        let records = read_all(&*kafka.log(), Offset::ZERO).await;
        let read: Vec<_> =
            records.iter().map(|r| (r.offset.get(), r.event.data().unwrap().clone())).collect();
        assert_eq!(read, [(0, "first".into()), (4, "last".into())]);
        assert!(records.iter().all(|record| record.defect.is_some()));
        kafka.restart().await;
    }
}

#[tokio::test]
#[ignore = "needs Kafka at KAFKA_BOOTSTRAP"]
async fn reading_goes_on_past_what_retention_took() {
    let mut kafka = Real::new(ROOMY).await;
    append(&*kafka.log(), 0..5).await;
    let mut cut = rdkafka::TopicPartitionList::new();
    cut.add_partition_offset(&kafka.spec.topics[0], 0, rdkafka::Offset::Offset(3)).unwrap();
    kafka.admin().delete_records(&cut, &AdminOptions::new()).await.unwrap();
    kafka.restart().await;
    assert_eq!(numbers(&read_all(&*kafka.log(), Offset::ZERO).await), [3, 4]);
}

#[tokio::test]
#[ignore = "needs Kafka at KAFKA_BOOTSTRAP"]
async fn a_partition_that_is_added_is_read_from_its_first_record() {
    let mut kafka = Real::new(ROOMY).await;
    let topic = kafka.spec.topics[0].clone();
    let subscriber = SubscriberSpec::in_group("a", topic.clone());
    drop(kafka.log().subscribe(&subscriber).await.unwrap());
    let more = NewPartitions::new(&topic, 2);
    kafka.admin().create_partitions([&more], &AdminOptions::new()).await.unwrap();
    while kafka.log().ends().await.map_or(0, |ends| ends.len()) < 2 {
        tokio::time::sleep(Duration::from_millis(50)).await;
    }
    let producer: BaseProducer = kafka.client().create().unwrap();
    producer.send(BaseRecord::<(), _>::to(&topic).partition(1).payload("early")).unwrap();
    producer.flush(TIMEOUT).unwrap();
    kafka.restart().await;
    assert_eq!(kafka.log().end(Partition::new(1)).await.unwrap(), Offset::new(1));
    let mut changes = kafka.log().subscribe(&subscriber).await.unwrap();
    changes.recv().await;
    let Some(Ownership::Gained(partition, resume)) = changes.recv().await else {
        panic!("not gained")
    };
    assert_eq!((partition, resume.progress.next), (Partition::new(1), Offset::ZERO));
}

#[tokio::test]
#[ignore = "needs Kafka at KAFKA_BOOTSTRAP"]
async fn a_deleted_topic_makes_the_log_need_reopening() {
    let kafka = Real::new(ROOMY).await;
    kafka.admin().delete_topics(&[&kafka.spec.topics[0]], &AdminOptions::new()).await.unwrap();
    until(|| matches!(kafka.log().health(), Health::NeedsReopen(_))).await;
}

#[tokio::test]
async fn a_dead_letter_that_fits_no_record_keeps_its_data_until_it_leaves() {
    let mut kafka = Mock::new(ROOMY).await;
    let mut draft = Draft::new("1", "/test", "t").unwrap();
    draft.data((0..3_000_001_u32).map(|at| (at % 251) as u8).collect::<Vec<_>>());
    let large = DeadLetter { event: draft.finish().unwrap(), ..letter(1) };
    for letter in [letter(0), large.clone(), letter(2)] {
        kafka.log().dead_letter(letter).await.unwrap();
    }
    kafka.restart().await;
    let log = kafka.log();
    let (numbers, kept): (Vec<_>, Vec<_>) =
        log.dead_letters(None, 9).await.unwrap().into_iter().unzip();
    assert!(kept == [letter(0), large.clone(), letter(2)]);
    assert_eq!(log.dead_letter_counts().await.unwrap()["a"], 3);

    log.record_fates(vec![(Some(numbers[1]), Fate::new(FateKind::Purged, large.failed_delivery))])
        .await
        .unwrap();
    assert_eq!(log.dead_letters(None, 9).await.unwrap().len(), 2);
    // Each of the 23 parts has its tombstone, as has the letter.
    let producer: BaseProducer = kafka.0.client().create().unwrap();
    let (_, end) = producer.client().fetch_watermarks("events.dead", 0, TIMEOUT).unwrap();
    assert_eq!(end, 2 + 2 * 24);
}

#[tokio::test]
async fn a_commit_that_kafka_never_answers_ends_in_an_error_and_blocks_no_later_one() {
    let (kafka, id) = (Mock::new(ROOMY).await, "a".into());
    let log = kafka.log();
    resume(&*log, "a").await;
    kafka.1.broker_round_trip_time(1, Duration::from_secs(600)).unwrap();
    let saved =
        tokio::time::timeout(TIMEOUT, log.save_filter_history(&id, Partition::FIRST, "{}".into()))
            .await;
    kafka.1.broker_round_trip_time(1, Duration::ZERO).unwrap();
    kafka.1.broker_down(1).and_then(|()| kafka.1.broker_up(1)).unwrap();
    assert!(saved.unwrap().unwrap_err().to_string().contains("cannot reach Kafka"));
    let again = async {
        while log.save_filter_history(&id, Partition::FIRST, "{}".into()).await.is_err() {
            tokio::time::sleep(Duration::from_millis(100)).await;
        }
    };
    tokio::time::timeout(TIMEOUT, again).await.unwrap();
    log.close().await;
}
