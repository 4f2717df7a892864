//! Creates a log's topics, and keeps probing them: whether Kafka is reachable, whether they exist,
//! and which of their partitions can be read.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use futures_util::future::try_join_all;
use tokio::sync::watch;
use tokio::time::sleep;

use super::layout::BrokerId;
use super::topic_ids;
use super::topics::{Found, Topics};
use super::warnings::RETRYING;
use super::writer::Writer;
use crate::WarningKind::{Blocking, Degraded, Order};
use crate::backends::kafka::Role;
use crate::{LogError, Offset, Partition, Warning};

const PROBE_INTERVAL: Duration = Duration::from_secs(1);
/// A new topic takes a moment to reach every broker.
const CREATION_POLLS: usize = 100;
const CREATION_POLL_INTERVAL: Duration = Duration::from_millis(50);
/// A transaction that is open at two such checks in a row is reported.
const TRANSACTION_CHECK_INTERVAL: Duration = Duration::from_secs(20);
const TRANSACTION_CHECKS: &str = "transaction checks";
const GROWTH_WARNING_LIFETIME: Duration = Duration::from_secs(3600);
/// The most partitions that a warning lists.
const NAMED_PARTITIONS: usize = 10;
pub(super) const MISSING_TOPIC: &str = "missing topic";

/// The result of the latest probe, or `None` until the first has ended.
pub(super) type ProbeResult = Option<Result<(), LogError>>;

pub(super) async fn run(
    topics: Arc<Topics>,
    writer: Arc<Writer>,
    probe_result: watch::Sender<ProbeResult>,
) {
    let probe_cluster = async {
        loop {
            let was_good = *probe_result.borrow() == Some(Ok(()));
            let mut result = probe(&topics, &writer).await;
            if result.is_err() && was_good {
                // The probe is repeated, since one slow broker among several is not an outage.
                result = probe(&topics, &writer).await;
            }
            if result.is_ok() {
                topics.clients.errors.forget_error();
            }
            probe_result.send_replace(Some(result));
            sleep(PROBE_INTERVAL).await;
        }
    };
    tokio::join!(
        probe_cluster,
        probe_leaders(&topics),
        watch_transactions(&topics),
        topic_ids::watch(&topics)
    );
}

async fn probe(topics: &Arc<Topics>, writer: &Writer) -> Result<(), LogError> {
    let mut refreshed = Ok(());
    if let Some(tokens) = &topics.clients.tokens {
        refreshed = tokens.refresh().await;
        topics.warnings.note("token", Degraded, &refreshed);
        if !tokens.has_token() {
            return refreshed;
        }
    }
    // A token that has expired explains more than the failure that follows.
    read_layout(topics).await.or_else(|error| refreshed.and(Err(error)))?;
    if let Role::Writer(_) = topics.spec.role {
        writer.prepare().await?;
    }
    Ok(())
}

async fn read_layout(topics: &Arc<Topics>) -> Result<(), LogError> {
    let (mut leaders, mut absence, mut denied) = (BTreeMap::new(), None, Vec::new());
    let is_first = topics.partitions().is_empty();
    for topic in &topics.spec.topics {
        let before = topics.partition_count(topic);
        let led = match find_or_create(topics, topic, before > 0).await? {
            Found::Partitions(led) => led,
            Found::Missing => {
                absence =
                    Some(LogError::new(format!("the topic {topic} does not exist; create it")));
                continue;
            }
            Found::Denied => {
                let rights = if topics.spec.source.is_some() {
                    "Read on it"
                } else {
                    "Read and Write on it"
                };
                absence = Some(topics.denied(topic, rights));
                denied.extend(
                    (0..).filter_map(|number| topics.partition(topic, number)).take(before),
                );
                continue;
            }
        };
        if before == 0 && !is_first {
            // The consumer groups have yet to subscribe to it.
            topics.clients.errors.require_reopen(format!("the topic {topic} has appeared"));
        } else if (1..led.len()).contains(&before) {
            let cause = format!(
                "{topic} has grown from {before} to {} partitions, so new events of a key may overtake its older ones",
                led.len()
            );
            let next =
                "let the backlogs drain before a topic is grown; this warning ends after an hour";
            topics.warnings.set_for(
                GROWTH_WARNING_LIFETIME,
                "growth",
                Warning::new(Order, cause, next),
            );
        }
        let partitions = (0..).filter_map(|number| topics.partition(topic, number)).take(led.len());
        leaders.extend(partitions.zip(led));
    }
    if let Some(absence) = absence.clone().filter(|_| leaders.is_empty()) {
        return Err(absence);
    }
    topics.warnings.set(
        MISSING_TOPIC,
        absence.map(|why| {
            Warning::new(Blocking, why.to_string(), "the other topics are read meanwhile")
        }),
    );
    let mut unreachable: Vec<_> = leaders.keys().copied().collect();
    leaders.extend(denied.into_iter().map(|partition| (partition, None)));
    topics.layout.lock().leaders = leaders;
    unreachable.retain(|partition| !topics.is_reachable(*partition));
    topics.warnings.set(
        "leaders",
        named(topics, &unreachable).map(|names| {
            let cause = format!("no leader answers for {names}, so the events there wait");
            Warning::new(Blocking, cause, "bring their brokers back; the other partitions go on")
        }),
    );
    Ok(())
}

async fn find_or_create(
    topics: &Arc<Topics>,
    topic: &str,
    has_existed: bool,
) -> Result<Found, LogError> {
    let mut found = topics.find(topic).await?;
    match (&found, &topics.spec.topic_config) {
        (Found::Missing, _) if has_existed => return Err(topics.note_deletion(topic)),
        (Found::Missing, Some(config)) => topics.create(topic, config).await?,
        _ => return Ok(found),
    }
    for _ in 0..CREATION_POLLS {
        found = topics.find(topic).await?;
        if !matches!(found, Found::Missing) {
            break;
        }
        sleep(CREATION_POLL_INTERVAL).await;
    }
    Ok(found)
}

/// Keeps asking the brokers that have not answered.
async fn probe_leaders(topics: &Arc<Topics>) {
    loop {
        sleep(PROBE_INTERVAL).await;
        let silent: Vec<BrokerId> = topics.layout.lock().silent.iter().copied().collect();
        let probed =
            try_join_all(silent.into_iter().map(|leader| topics.probe_leader(leader))).await;
        topics.warnings.note("leader probes", Degraded, &probed);
    }
}

/// Reports a transaction that another program leaves open, since no later record can be read until
/// it ends. Only a topic that others write, and that Leat reads, is watched.
async fn watch_transactions(topics: &Arc<Topics>) {
    let mut earlier: BTreeMap<Partition, Offset> = BTreeMap::new();
    while topics.spec.topic_config.is_none() {
        sleep(TRANSACTION_CHECK_INTERVAL).await;
        if topics.group.get().is_none() {
            continue;
        }
        let open = async {
            let mut reachable = topics.partitions();
            reachable.retain(|partition| topics.is_reachable(*partition));
            // The watermarks are read first, so that a later record is not taken for a hidden one.
            let watermarks = topics.high_watermarks(reachable.clone()).await?;
            let mut ends = topics.offsets(&reachable, rdkafka::Offset::End).await?;
            ends.retain(|end| {
                watermarks
                    .iter()
                    .any(|high| high.partition == end.partition && high.offset > end.offset)
            });
            Ok(BTreeMap::from_iter(ends.into_iter().map(|end| (end.partition, end.offset))))
        };
        let open: Result<_, LogError> = open.await;
        match &open {
            Ok(_) => topics.warnings.set(TRANSACTION_CHECKS, None),
            // One check fails whenever a leader has moved since the last.
            Err(error) => {
                let warning = Warning::new(Degraded, error.to_string(), RETRYING);
                topics.warnings.set_after(
                    3 * TRANSACTION_CHECK_INTERVAL,
                    TRANSACTION_CHECKS,
                    warning,
                );
            }
        }
        let open = open.unwrap_or_default();
        let stuck: Vec<_> = open
            .iter()
            .filter(|(at, end)| earlier.get(at) == Some(end))
            .map(|(at, _)| *at)
            .collect();
        topics.warnings.set(
            "transactions",
            named(topics, &stuck).map(|names| {
                let cause = format!("an open transaction hides the later records of {names}");
                Warning::new(Blocking, cause, format!("have its producer end it; {RETRYING}"))
            }),
        );
        earlier = open;
    }
}

/// Names partitions as Kafka's tools do, or returns `None` if there are none.
fn named(topics: &Topics, partitions: &[Partition]) -> Option<String> {
    let name = |partition: &Partition| {
        let (topic, number) = topics.locate(*partition);
        format!("{topic}-{number}")
    };
    let more = if partitions.len() > NAMED_PARTITIONS { " and more" } else { "" };
    let names: Vec<_> = partitions.iter().take(NAMED_PARTITIONS).map(name).collect();
    (!names.is_empty()).then(|| format!("the partition(s) {}{more}", names.join(", ")))
}
