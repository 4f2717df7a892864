//! What a real cluster has beyond a store: resources that others serve, other replicas, identities and pods.

use std::collections::BTreeMap;
use std::fmt::Debug;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::time::Duration;

use async_trait::async_trait;
use futures_util::stream::BoxStream;
use leat_event::Event;
use leat_resources::{Admitted, Key, Object};
use tokio::sync::watch;

use crate::{Write, WriteError};

#[async_trait]
pub trait Host: Debug + Send + Sync {
    /// Has the cache hold a Secret, a ConfigMap or a summary of a foreign resource, for as long as the result is kept.
    /// Returns `None` for the kinds that the cache holds in any case.
    fn follow(&self, key: &Key) -> Option<Arc<Interest>>;

    /// Waits until all that is followed has been read once, or cannot be for now.
    async fn followed(&self);

    /// Tells the other replicas that this one has put this version of the resource in force.
    fn note_applied(&self, object: &Object);

    /// Names another replica that has yet to put the resource in force, as it is now declared.
    fn laggard(&self, key: &Key) -> Option<String>;

    /// Signals that [`laggard`](Self::laggard) may have another answer.
    fn replicas(&self) -> watch::Receiver<()>;

    /// Whether this replica holds the lease.
    fn leadership(&self) -> watch::Receiver<bool>;

    /// Whether the cache follows the API server just now.
    fn is_live(&self) -> bool;

    /// The resource version up to which the cache has the resources of that kind and namespace.
    fn position(&self, key: &Key) -> u64;

    /// Returns a token in a sender's name, and how long it lasts.
    async fn token(&self, identity: &str, audience: &str) -> Result<(String, Duration), String>;

    /// Makes the Job, unless it exists, and the Secret that holds its event. A Job with the uid `replaces` is deleted first.
    async fn start_job(
        &self,
        job: Object,
        event: &[u8],
        replaces: Option<&str>,
    ) -> Result<(), WriteError>;

    /// Makes a write that follows from what only this replica has seen, so that it cannot be left to the leader.
    async fn write(&self, write: Write) -> Result<(), WriteError>;

    /// Watches what an ApiServerSource names in those namespaces, from the bookmark on and with the rights of its
    /// service account. The stream has no end.
    fn watch(
        &self,
        source: &Admitted,
        namespaces: Vec<String>,
        from: Bookmark,
    ) -> BoxStream<'static, Sighting>;
}

#[derive(Debug, Default)]
pub struct Interest {
    /// Until this is set, the cache's answer says nothing about the cluster.
    pub is_known: AtomicBool,
}

/// The resource version that each of a source's watches has reached, by the watch's name. This is a stored format.
pub type Bookmark = BTreeMap<String, String>;

/// What one of a source's watches has to tell.
#[derive(Debug)]
pub enum Sighting {
    /// The stream has these watches. This comes first.
    Watches(Vec<String>),
    /// The watch has reached that version, through the change that the event tells of.
    Reached {
        watch: String,
        version: Option<String>,
        event: Option<Event>,
    },
    Failing {
        watch: String,
        why: String,
    },
    /// Some changes can no longer be told of.
    Lost(String),
}
