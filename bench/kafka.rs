//! The Kafka channel beside the sled channel and beside the bare client. Kafka shares the rig's core.

use std::process::Command;
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use rdkafka::consumer::{Consumer, StreamConsumer};
use rdkafka::message::{Header, OwnedHeaders};
use rdkafka::producer::{FutureProducer, FutureRecord};
use rdkafka::{ClientConfig, Offset, TopicPartitionList};
use tempfile::TempDir;

use crate::load::{EXACT, Load, ROUNDS, TYPE, manifests, median};
use crate::rig::{RIG_CORE, Rig, SUBJECT_CORE, cpu_of, free_port, pinned};
use crate::takeover;

const SCRIPT: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/scripts/kafka");
/// The argument that makes this program act as the bare Kafka client.
pub const BARE: &str = "--bare-kafka-client";
/// The topic for the bare client. Leat creates it for a Broker named `bare`.
const TOPIC: &str = "knative-broker-default-bare";
const PARTITIONS: i32 = 10;

struct Kafka(TempDir, String);

impl Kafka {
    fn start() -> Result<Self> {
        let (dir, port) = (Rig::folder()?, free_port()?);
        let mut start = pinned(RIG_CORE, SCRIPT);
        start.arg("start").arg(dir.path()).arg(port.to_string());
        ensure!(
            start.env("CONTROLLER_PORT", free_port()?.to_string()).status()?.success(),
            "no Kafka"
        );
        Ok(Self(dir, format!("127.0.0.1:{port}")))
    }
}

impl Drop for Kafka {
    fn drop(&mut self) {
        let _ = Command::new(SCRIPT).arg("stop").arg(self.0.path()).status();
    }
}

pub async fn run(rig: &Rig) -> Result<()> {
    let (kafka, folders) = (Kafka::start()?, [Rig::folder()?, Rig::folder()?, Rig::folder()?]);
    let flags = ["--default-channel=kafka", "--kafka-bootstrap", &kafka.1];
    let one = manifests(1, EXACT, &rig.sink.url());
    drop(
        rig.leat(
            &folders[2],
            &manifests(0, EXACT, "").replace("name: default", "name: bare"),
            &flags,
        )
        .await?,
    );
    let (sled, on_kafka) =
        (rig.leat(&folders[0], &one, &[]).await?.0, rig.leat(&folders[1], &one, &flags).await?.0);
    // This first run lets Kafka's JIT compiler warm up.
    Load::USUAL.cost(rig, &on_kafka).await?;
    let mut costs = [const { Vec::new() }; 3];
    for _ in 0..ROUNDS {
        costs[0].push(Load::USUAL.cost(rig, &sled).await?);
        costs[1].push(Load::USUAL.cost(rig, &on_kafka).await?);
        let bare =
            pinned(SUBJECT_CORE, std::env::current_exe()?).args([BARE, &kafka.1]).output()?;
        costs[2].push(
            String::from_utf8(bare.stdout)?.trim().parse().context("the bare client failed")?,
        );
    }
    let [sled, leat, bare] = costs.map(median);
    println!(
        "| CPU per event: Kafka channel, 1 Trigger | {leat:.1} µs, {:.2}× the sled channel |",
        leat / sled
    );
    println!(
        "| CPU per event: bare rdkafka, produce and consume | {bare:.1} µs, {:.2}× the sled channel |",
        bare / sled
    );
    takeover::run(rig, "Kafka", &one, &flags, on_kafka).await?;
    let (folder, many) = (Rig::folder()?, manifests(200, EXACT, &rig.sink.url()));
    let (leat, _) = rig.leat(&folder, &many.replace("default", "many"), &flags).await?;
    // After this wait, the groups have formed.
    tokio::time::sleep(Duration::from_secs(10)).await;
    println!("| 200 Triggers on Kafka | {} threads, {} MiB |", leat.threads()?, leat.mib("VmRSS")?);
    Ok(())
}

/// Writes from 64 tasks as Leat would, reads all back, and prints its CPU for each record.
pub async fn bare_client(bootstrap: &str) -> Result<()> {
    let config = |settings: &[(&str, &str)]| -> ClientConfig {
        let all = settings.iter().copied().chain([("bootstrap.servers", bootstrap)]);
        all.map(|(name, value)| (name.to_owned(), value.to_owned())).collect()
    };
    let producer: Arc<FutureProducer> =
        Arc::new(config(&[("enable.idempotence", "true"), ("linger.ms", "1")]).create()?);
    let consumer: StreamConsumer =
        config(&[("group.id", "bare"), ("enable.auto.commit", "false")]).create()?;
    let mut ends = TopicPartitionList::new();
    ends.add_partition_range(TOPIC, 0, PARTITIONS - 1);
    ends.set_all_offsets(Offset::End)?;
    consumer.assign(&consumer.offsets_for_times(ends, Duration::from_secs(10))?)?;
    let before = cpu_of(std::process::id())?;
    for _ in 0..64 {
        tokio::spawn(produce(producer.clone()));
    }
    let (started, mut records) = (Instant::now(), 0);
    while started.elapsed().as_secs() < Load::USUAL.seconds.into() {
        consumer.recv().await?;
        records += 1;
    }
    println!("{}", (cpu_of(std::process::id())? - before).as_secs_f64() * 1e6 / f64::from(records));
    Ok(())
}

async fn produce(producer: Arc<FutureProducer>) {
    let attributes =
        [("ce_specversion", "1.0"), ("ce_id", "1"), ("ce_source", "/bench"), ("ce_type", TYPE)];
    loop {
        let add = |all: OwnedHeaders, (key, value)| all.insert(Header { key, value: Some(value) });
        let headers = attributes.into_iter().fold(OwnedHeaders::new(), add);
        let record = FutureRecord::<(), _>::to(TOPIC).payload(&[b'x'; 1024]).headers(headers);
        let _ = producer.send(record, Duration::ZERO).await;
    }
}
