//! The backends, each with its provider. This is the only file of the data plane that lists them.

pub mod kafka;
pub(crate) mod local;

use std::path::PathBuf;
use std::sync::Arc;

use leat_platform::Lease;
use leat_platform::files::Disk;

use self::kafka::KafkaProvider;
use self::local::{Limits, MemoryProvider, SledProvider};
use crate::{ChannelName, Log, LogError, Provider};

/// Says which backend holds a channel's events, and where.
#[derive(Debug, Clone, PartialEq, Eq)]
pub enum ChannelSpec {
    Memory,
    Sled,
    Kafka(Box<kafka::Spec>),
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
}

impl Providers {
    pub fn new(settings: &StorageSettings) -> Self {
        Self {
            memory: MemoryProvider { limits: settings.memory_limits },
            disk: SledProvider::new(
                &settings.data_dir,
                settings.disk_limits,
                settings.total_disk_quota,
                Disk,
            ),
            kafka: KafkaProvider { max_event_bytes: settings.max_event_bytes },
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
        }
    }

    /// See [`Provider::destroy`]. Nothing says which backend a closed channel is on, so each is
    /// asked.
    pub async fn destroy(&self, name: &ChannelName) -> Result<(), LogError> {
        self.memory.destroy(name).await?;
        self.disk.destroy(name).await?;
        self.kafka.destroy(name).await
    }

    /// See [`Provider::lease`].
    pub fn lease(&self, LeaseSpec { name, channel }: &LeaseSpec) -> Option<Box<dyn Lease>> {
        match channel {
            ChannelSpec::Memory => self.memory.lease(name, &()),
            ChannelSpec::Sled => self.disk.lease(name, &()),
            ChannelSpec::Kafka(spec) => self.kafka.lease(name, spec),
        }
    }
}
