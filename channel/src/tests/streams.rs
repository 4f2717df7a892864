//! The backends with streams under the contract, and what replicas of them do to each other.

use leat_platform::LeaseState;
use tokio::sync::mpsc::Receiver;

use super::contract::Backend;
use super::*;
use crate::backends::streams::Layout;

const TIMEOUT: Duration = Duration::from_secs(30);

pub(super) trait Server {
    fn spec(layout: Layout) -> ChannelSpec;
}

#[cfg(feature = "nats")]
pub(super) struct Nats;

#[cfg(feature = "nats")]
impl Server for Nats {
    fn spec(layout: Layout) -> ChannelSpec {
        use crate::backends::nats::{Connection, Spec};
        let urls = vec![std::env::var("NATS_URL").expect("see CONTRIBUTING.md")];
        let connection = Connection { urls, login: None, tls: None };
        ChannelSpec::Nats(
            Spec { connection, layout, first_stream: None, config: Default::default() }.into(),
        )
    }
}

#[cfg(feature = "rabbitmq")]
pub(super) struct Rabbitmq;

#[cfg(feature = "rabbitmq")]
impl Rabbitmq {
    pub fn connection() -> crate::backends::rabbitmq::Connection {
        use crate::backends::Secret;
        use crate::backends::rabbitmq::{Connection, Node};
        let url = std::env::var("RABBITMQ_URL").expect("see CONTRIBUTING.md");
        let amqp_port: u16 = url.rsplit(':').next().unwrap().parse().unwrap();
        Connection {
            nodes: vec![Node { host: "127.0.0.1".into(), amqp_port, stream_port: amqp_port - 120 }],
            virtual_host: "/".into(),
            login: Some(("guest".into(), Secret("guest".into()))),
            tls: None,
        }
    }
}

#[cfg(feature = "rabbitmq")]
impl Server for Rabbitmq {
    fn spec(layout: Layout) -> ChannelSpec {
        ChannelSpec::Rabbitmq(
            crate::backends::rabbitmq::Spec {
                connection: Self::connection(),
                layout,
                max_age: None,
                replicas: None,
                max_bytes: None,
            }
            .into(),
        )
    }
}

/// One replica of a channel that no other test uses.
pub(super) struct On<S> {
    spec: ChannelSpec,
    pub providers: Providers,
    log: Arc<dyn Log>,
    pub folder: tempfile::TempDir,
    server: std::marker::PhantomData<S>,
}

impl<S: Server> On<S> {
    async fn with(partitions: u32, limits: Limits) -> Self {
        Self::at(S::spec(Layout::new(&format!("test.{:x}", fastrand::u64(..)), partitions)), limits)
            .await
    }

    async fn at(spec: ChannelSpec, limits: Limits) -> Self {
        let folder = tempfile::tempdir().unwrap();
        let providers = Providers::new(&StorageSettings {
            data_dir: folder.path().into(),
            disk_limits: limits,
            total_disk_quota: None,
            memory_limits: limits,
            max_event_bytes: 1 << 20,
        });
        Self {
            log: open(&providers, &spec).await,
            spec,
            providers,
            folder,
            server: Default::default(),
        }
    }

    pub async fn another(&self) -> Self {
        Self::at(self.spec.clone(), ROOMY).await
    }
}

impl<S: Server> Backend for On<S> {
    async fn new(limits: Limits) -> Self {
        Self::with(1, limits).await
    }

    fn log(&self) -> Arc<dyn Log> {
        self.log.clone()
    }

    async fn restart(&mut self) {
        self.log.close().await;
        self.log = open(&self.providers, &self.spec).await;
    }
}

async fn open(providers: &Providers, spec: &ChannelSpec) -> Arc<dyn Log> {
    let (log, start) =
        (providers.open(&channel("log"), spec).await.unwrap(), std::time::Instant::now());
    while let Err(error) = log.health().into_result() {
        assert!(start.elapsed() < TIMEOUT, "{error}");
        tokio::time::sleep(Duration::from_millis(10)).await;
    }
    log
}

async fn next(ownership: &mut Receiver<Ownership>) -> Ownership {
    tokio::time::timeout(TIMEOUT, ownership.recv()).await.unwrap().unwrap()
}

async fn gained(ownership: &mut Receiver<Ownership>) -> (Partition, ResumeState) {
    loop {
        if let Ownership::Gained(partition, resume) = next(ownership).await {
            return (partition, resume);
        }
    }
}

pub(super) async fn a_partition_moves_with_its_last_checkpoint<S: Server>() {
    let first = On::<S>::with(2, ROOMY).await;
    let mut ours = first.log.subscribe(&"a".into()).await.unwrap();
    gained(&mut ours).await;
    gained(&mut ours).await;
    let second = first.another().await;
    let mut theirs = second.log.subscribe(&"a".into()).await.unwrap();
    let moved = loop {
        if let Ownership::Lost(partition, last) = next(&mut ours).await {
            last.send(checkpoint("a", 0, &[7], &[])).unwrap();
            break partition;
        }
    };
    let (partition, resume) = gained(&mut theirs).await;
    assert_eq!((partition, resume.progress.in_flight), (moved, vec![Offset::new(7)]));
    let stale =
        first.log.park(&"a".into(), Position { partition, offset: Offset::ZERO }, parked(1)).await;
    assert!(stale.unwrap_err().to_string().contains("another replica"));
    second.log.close().await;
    assert_eq!(gained(&mut ours).await.0, moved);
}

pub(super) async fn a_large_state_comes_back_from_its_snapshots<S: Server>() {
    let backend = On::<S>::new(ROOMY).await;
    let (log, id) = (backend.log(), SubscriberId::from("a"));
    resume(&*log, "a").await;
    log.append((0..8000).map(event).collect(), Origin::Producer).await.unwrap();
    // This writes enough for several snapshots, each of several parts.
    for attempts in 1..=4 {
        let mut entry = parked(attempts);
        Arc::make_mut(&mut entry.failure).response = noise(200);
        let parks = (0..8000).map(|offset| log.park(&id, at(offset), entry.clone()));
        futures_util::future::try_join_all(parks).await.unwrap();
        log.trim().await.unwrap();
    }
    log.checkpoint(Partition::FIRST, vec![checkpoint("a", 0, &[], &[0, 1])]).await.unwrap();
    assert_eq!(
        log.parked(&id, Partition::FIRST, ParkedFrom::Offset(Offset::ZERO), 1).await.unwrap()[0].0,
        Offset::new(2)
    );
    let other = backend.another().await;
    let all = other.log.parked(&id, Partition::FIRST, ParkedFrom::Offset(Offset::ZERO), 9000).await;
    assert_eq!((all.unwrap().len(), other.log.losses().await.len()), (7998, 0));
}

pub(super) async fn large_letters_survive_and_an_emptied_queue_takes_new_ones<S: Server>() {
    let backend = On::<S>::new(ROOMY).await;
    let (log, other) = (backend.log(), backend.another().await);
    let large =
        |number| DeadLetter { event: event(number).with_data(noise(400_000)), ..letter(number) };
    for round in [0, 10] {
        let adds = (round..round + 6)
            .map(|number| [&log, &other.log][number as usize % 2].dead_letter(large(number)));
        futures_util::future::try_join_all(adds).await.unwrap();
        let (mut letters, mut after) = (Vec::new(), None);
        while let page @ [.., (last, _)] = &log.dead_letters(after, 100).await.unwrap()[..] {
            after = Some(*last);
            letters.extend_from_slice(page);
        }
        letters.sort_by_key(|(_, letter)| letter.failed_delivery.position.offset);
        assert!(letters.iter().map(|(_, letter)| letter.clone()).eq((round..round + 6).map(large)));
        for (number, letter) in letters {
            log.record_fates(vec![(
                Some(number),
                Fate::new(FateKind::Purged, letter.failed_delivery),
            )])
            .await
            .unwrap();
            log.trim().await.unwrap();
            other.log.dead_letters(None, 9).await.unwrap();
        }
    }
    assert_eq!(
        (log.dead_letter_counts().await.unwrap().len(), log.losses().await),
        (0, Vec::new())
    );
}

pub(super) async fn a_lease_passes_on_with_its_note<S: Server>() {
    let backend = On::<S>::new(ROOMY).await;
    let name = format!("test-{:x}", fastrand::u64(..));
    let spec = LeaseSpec { channel: S::spec(Layout::of_lease(&name)), name };
    for (expected, note) in [(None, "first"), (Some("first".to_owned()), "second")] {
        let mut lease = backend.another().await.providers.lease(&spec).unwrap();
        let held = async {
            loop {
                if let LeaseState::Held { note } = lease.renew(Duration::from_millis(50)).await {
                    return note;
                }
            }
        };
        assert_eq!(tokio::time::timeout(TIMEOUT, held).await.unwrap(), expected);
        lease.save_note(note.into()).await.unwrap();
    }
}

#[cfg(feature = "nats")]
#[tokio::test]
#[ignore = "needs NATS at NATS_URL"]
async fn on_nats_only_settled_events_expire() {
    let backend = On::<Nats>::new(Limits { retention: Duration::ZERO, ..ROOMY }).await;
    let log = backend.log();
    resume(&*log, "a").await;
    append(&*log, 0..6).await;
    for (next, in_flight, first_kept) in [(0, &[][..], 0), (5, &[2], 2), (6, &[], 6)] {
        log.checkpoint(Partition::FIRST, vec![checkpoint("a", next, in_flight, &[])])
            .await
            .unwrap();
        log.save_filter_history(&"a".into(), Partition::FIRST, "stores the progress too".into())
            .await
            .unwrap();
        log.end(Partition::FIRST).await.unwrap();
        log.trim().await.unwrap();
        let other = backend.another().await;
        assert_eq!(
            numbers(&read_all(&*other.log, Offset::ZERO).await),
            Vec::from_iter(first_kept..6)
        );
    }
    assert_eq!(log.losses().await, []);
}
