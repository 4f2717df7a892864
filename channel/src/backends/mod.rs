//! The backends, each with its provider. This is the only file of the data plane that lists them.

pub mod foreign;
mod group_lease;
mod history;
pub mod kafka;
pub(crate) mod local;
pub mod nats;
pub mod rabbitmq;
mod security;
pub mod streams;

use std::path::PathBuf;
use std::sync::Arc;

use leat_platform::Lease;
use leat_platform::files::Disk;

pub use self::foreign::{FEED_BATCH, Feed, Mapping};
pub use self::history::HISTORY_RETENTION;
use self::kafka::KafkaProvider;
use self::local::{Limits, MemoryProvider, SledProvider};
use self::nats::Nats;
use self::rabbitmq::Rabbitmq;
pub use self::security::{Secret, Tls};
use self::streams::{Identities, StreamProvider};
use crate::{ChannelName, Log, LogError, Provider};

/// Says which backend holds a channel's events, and where.
#[derive(Debug, Clone, PartialEq, Eq)]
pub enum ChannelSpec {
    Memory,
    Sled,
    Kafka(Box<kafka::Spec>),
    Nats(Box<nats::Spec>),
    Rabbitmq(Box<rabbitmq::Spec>),
}

/// Says which queue or consumer a source reads.
#[derive(Debug, Clone, PartialEq, Eq)]
pub enum FeedSpec {
    Nats(nats::FeedSpec),
    Rabbitmq(rabbitmq::FeedSpec),
}

impl FeedSpec {
    /// Keeps to the stream that `feed` has found. If that is deleted, Leat must not take its subject from
    /// whoever is about to create it again.
    pub fn keep_to(&mut self, feed: &dyn Feed) {
        if let (Self::Nats(spec), Some(stream)) = (self, feed.found_stream()) {
            spec.stream = Some(stream.to_owned());
        }
    }

    pub fn mapping(&self) -> &Mapping {
        match self {
            Self::Nats(spec) => &spec.mapping,
            Self::Rabbitmq(spec) => &spec.mapping,
        }
    }
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct LeaseSpec {
    pub name: String,
    /// Where the lease is kept.
    pub channel: ChannelSpec,
}

/// What the server's flags say about storage.
#[derive(Debug, Clone)]
pub struct StorageSettings {
    pub data_dir: PathBuf,
    pub disk_limits: Limits,
    pub total_disk_quota: Option<u64>,
    pub memory_limits: Limits,
    pub max_event_bytes: usize,
}

#[derive(Debug)]
pub struct Providers {
    memory: MemoryProvider,
    /// The channels in the data folder can also be reached while they are not open.
    pub disk: SledProvider,
    kafka: KafkaProvider,
    nats: StreamProvider<Nats>,
    rabbitmq: StreamProvider<Rabbitmq>,
}

impl Providers {
    pub fn new(settings: &StorageSettings) -> Self {
        let (identities, retention) =
            (Identities::new(&settings.data_dir), settings.disk_limits.retention);
        Self {
            memory: MemoryProvider { limits: settings.memory_limits },
            disk: SledProvider::new(
                &settings.data_dir,
                settings.disk_limits,
                settings.total_disk_quota,
                Disk,
            ),
            kafka: KafkaProvider { max_event_bytes: settings.max_event_bytes },
            nats: StreamProvider::new(identities.clone(), retention),
            rabbitmq: StreamProvider::new(identities, retention),
        }
    }

    /// See [`Provider::open`].
    pub async fn open(
        &self,
        name: &ChannelName,
        spec: &ChannelSpec,
    ) -> Result<Arc<dyn Log>, LogError> {
        match spec {
            ChannelSpec::Memory => self.memory.open(name, &()).await,
            ChannelSpec::Sled => self.disk.open(name, &()).await,
            ChannelSpec::Kafka(spec) => self.kafka.open(name, spec).await,
            ChannelSpec::Nats(spec) => self.nats.open(name, spec).await,
            ChannelSpec::Rabbitmq(spec) => self.rabbitmq.open(name, spec).await,
        }
    }

    /// Opens the log that holds the history of the channel with that name and spec.
    pub async fn open_history(
        &self,
        name: &ChannelName,
        spec: &ChannelSpec,
    ) -> Result<Arc<dyn Log>, LogError> {
        let name = history::name(name);
        let spec = match spec {
            // A history that has gone is no loss to report, so its folder gets no marker.
            ChannelSpec::Sled => return self.disk.open_folder(&name).await,
            ChannelSpec::Memory => {
                let limits = Limits { retention: history::HISTORY_RETENTION, ..self.memory.limits };
                return MemoryProvider { limits }.open(&name, &()).await;
            }
            ChannelSpec::Kafka(spec) => ChannelSpec::Kafka(history::on_kafka(spec).into()),
            ChannelSpec::Nats(spec) => ChannelSpec::Nats(history::on_nats(spec).into()),
            ChannelSpec::Rabbitmq(spec) => ChannelSpec::Rabbitmq(history::on_rabbitmq(spec).into()),
        };
        self.open(&name, &spec).await
    }

    /// The history must not be open.
    pub async fn destroy_history(&self, name: &ChannelName) -> Result<(), LogError> {
        self.destroy(&history::name(name)).await
    }

    /// See [`Provider::destroy`]. Nothing says which backend a closed channel is on, so each is
    /// asked.
    pub async fn destroy(&self, name: &ChannelName) -> Result<(), LogError> {
        self.memory.destroy(name).await?;
        self.disk.destroy(name).await?;
        self.kafka.destroy(name).await?;
        self.nats.destroy(name).await?;
        self.rabbitmq.destroy(name).await
    }

    /// See [`Provider::lease`].
    pub fn lease(&self, LeaseSpec { name, channel }: &LeaseSpec) -> Option<Box<dyn Lease>> {
        match channel {
            ChannelSpec::Memory => self.memory.lease(name, &()),
            ChannelSpec::Sled => self.disk.lease(name, &()),
            ChannelSpec::Kafka(spec) => self.kafka.lease(name, spec),
            ChannelSpec::Nats(spec) => self.nats.lease(name, spec),
            ChannelSpec::Rabbitmq(spec) => self.rabbitmq.lease(name, spec),
        }
    }

    /// Lets the server drop what it keeps for a source that is deleted. Queues always stay.
    pub async fn forget_feed(&self, spec: &FeedSpec) -> Result<(), LogError> {
        match spec {
            FeedSpec::Nats(spec) => self.nats.backend.forget_feed(spec).await,
            FeedSpec::Rabbitmq(_) => Ok(()),
        }
    }

    /// Has the server keep the messages for a source, and takes none of them.
    pub async fn prepare_feed(&self, spec: &FeedSpec) -> Result<(), LogError> {
        match spec {
            FeedSpec::Nats(spec) => self.nats.backend.feed(spec).await.map(drop),
            FeedSpec::Rabbitmq(spec) => self.rabbitmq.backend.prepare_feed(spec).await,
        }
    }

    /// Connects to what a source reads.
    pub async fn feed(&self, spec: &FeedSpec) -> Result<Box<dyn Feed>, LogError> {
        match spec {
            FeedSpec::Nats(spec) => self.nats.backend.feed(spec).await,
            FeedSpec::Rabbitmq(spec) => self.rabbitmq.backend.feed(spec).await,
        }
    }
}
