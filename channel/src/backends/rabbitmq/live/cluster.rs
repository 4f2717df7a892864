//! Finds each stream's leader, and shares the connections to the nodes.

use std::collections::BTreeSet;
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use rabbitmq_stream_protocol::ResponseCode;
use rabbitmq_stream_protocol::codec::Decoder;
use rabbitmq_stream_protocol::commands::metadata::{MetadataCommand, MetadataResponse};
use tokio::time::sleep;

use super::connection::{Address, Connection, REQUEST_TIMEOUT};
use super::frames::encode;
use crate::LogError;
use crate::backends::rabbitmq;

/// A connection has 256 ids for subscriptions, and a stream needs up to five.
const STREAMS_PER_CONNECTION: usize = 50;
/// Behind a load balancer, the leader is reached by connecting until the right node answers.
const BALANCER_TRIES: usize = 8;
/// For this long, a failure to connect is also the answer to other callers.
const FAILURE_LIFETIME: Duration = Duration::from_millis(500);
const CREATE_TIMEOUT: Duration = Duration::from_secs(40);
const ELECTION_POLLS: usize = 10;
const ELECTION_POLL_INTERVAL: Duration = Duration::from_millis(100);
const MOST_LEARNED_NODES: usize = 64;

#[derive(Debug)]
pub(crate) struct Cluster {
    settings: rabbitmq::Connection,
    /// The lock is held while a connection is made, so that callers share the result.
    pool: tokio::sync::Mutex<Pool>,
    /// The connection for creating and deleting streams.
    administration: tokio::sync::Mutex<Option<Arc<Connection>>>,
    /// The other nodes that the cluster has named. They are tried when those in the settings are down.
    learned: Mutex<BTreeSet<Address>>,
}

#[derive(Debug, Default)]
struct Pool {
    /// The connection for looking streams up. It never publishes, so a disk alarm does not block it.
    lookups: Option<Arc<Connection>>,
    /// Each stream holds one strong reference to its connection's seat.
    seats: Vec<Weak<Seat>>,
    failure: Option<(Instant, LogError)>,
}

/// A stream's share of a connection.
#[derive(Debug)]
pub(super) struct Seat {
    pub connection: Arc<Connection>,
}

/// Where a stream is.
pub(super) struct Location {
    pub leader: Address,
    pub replicas: Vec<Address>,
}

enum Found {
    Missing,
    Leaderless,
    At(Location),
}

impl Cluster {
    pub fn new(settings: rabbitmq::Connection) -> Self {
        let (pool, administration, learned) = Default::default();
        Self { settings, pool, administration, learned }
    }

    async fn any_node(&self) -> Result<Arc<Connection>, LogError> {
        let mut pool = self.pool.lock().await;
        if let Some(connection) = pool.lookups.as_ref().filter(|connection| connection.is_open()) {
            return Ok(connection.clone());
        }
        if let Some((_, error)) =
            pool.failure.as_ref().filter(|(at, _)| at.elapsed() < FAILURE_LIFETIME)
        {
            return Err(error.clone());
        }
        match self.connect_to_any().await {
            Ok(connection) => Ok(pool.lookups.insert(connection).clone()),
            Err(error) => Err(pool.failure.insert((Instant::now(), error)).1.clone()),
        }
    }

    async fn connect_to_any(&self) -> Result<Arc<Connection>, LogError> {
        let (learned, mut first_error) = (self.learned.lock().clone(), None);
        for address in Vec::from_iter(self.given().chain(learned)) {
            match self.connect(&address).await {
                Ok(connection) => return Ok(connection),
                Err(error) => _ = first_error.get_or_insert(error),
            }
        }
        Err(first_error.unwrap_or_else(|| LogError::new("no RabbitMQ node is named")))
    }

    /// Creates or deletes a stream, and returns the response's code. That is slow, and a connection
    /// answers its requests in turn, so these have one of their own.
    pub(super) async fn administer(
        &self,
        request: impl FnOnce(u32) -> Vec<u8>,
    ) -> Result<u16, LogError> {
        let mut kept = self.administration.lock().await;
        let connection = match kept.take().filter(|connection| connection.is_open()) {
            Some(connection) => connection,
            None => self.connect_to_any().await?,
        };
        Ok(kept.insert(connection).request(CREATE_TIMEOUT, request).await?.0)
    }

    /// Returns `None` if the stream does not exist.
    pub(super) async fn locate(&self, stream: &str) -> Result<Option<Location>, LogError> {
        // A stream that another replica has just created has no leader for a moment.
        for _ in 0..ELECTION_POLLS {
            match self.look_up(stream).await? {
                Found::Leaderless => sleep(ELECTION_POLL_INTERVAL).await,
                Found::Missing => return Ok(None),
                Found::At(location) => return Ok(Some(location)),
            }
        }
        Err(LogError::new(format!(
            "the stream {stream} has no leader; start the RabbitMQ nodes that are down"
        )))
    }

    async fn look_up(&self, stream: &str) -> Result<Found, LogError> {
        let request = |id| encode(MetadataCommand::new(id, vec![stream.to_owned()]));
        let answer = self.any_node().await?.exchange(REQUEST_TIMEOUT, request).await?;
        let unreadable =
            || LogError::new(format!("RabbitMQ's answer about the stream {stream} cannot be read"));
        let (_, metadata) = MetadataResponse::decode(&answer[4..]).map_err(|_| unreadable())?;
        let found = metadata.stream_metadata.first().ok_or_else(unreadable)?;
        let address = |reference: &u16| {
            let node = metadata.brokers.iter().find(|node| node.reference == *reference)?;
            Some((node.host.clone(), u16::try_from(node.port).ok()?))
        };
        match (&found.code, address(&found.leader_reference)) {
            (ResponseCode::StreamDoesNotExist, _) => Ok(Found::Missing),
            (ResponseCode::Ok, Some(leader)) => {
                let replicas: Vec<_> =
                    found.replicas_references.iter().filter_map(address).collect();
                let mut learned = self.learned.lock();
                if !replicas.is_empty() && learned.len() < MOST_LEARNED_NODES {
                    learned.extend(replicas.iter().chain([&leader]).cloned());
                }
                Ok(Found::At(Location { leader, replicas }))
            }
            _ => Ok(Found::Leaderless),
        }
    }

    /// Returns a seat on a connection to the leader. Only the leader knows the stream's end for certain.
    pub(super) async fn seat(&self, leader: &Address) -> Result<Arc<Seat>, LogError> {
        let is_given_node = self.any_node().await?.advertised == *leader;
        let mut pool = self.pool.lock().await;
        pool.seats.retain(|seat| seat.upgrade().is_some_and(|seat| seat.connection.is_open()));
        let with_room =
            pool.seats.iter().filter(|seat| seat.strong_count() < STREAMS_PER_CONNECTION);
        if let Some(seat) =
            with_room.filter_map(Weak::upgrade).find(|seat| seat.connection.advertised == *leader)
        {
            return Ok(seat);
        }
        // A node in a container mostly advertises a name that only its cluster knows, so the
        // addresses in the settings are tried too.
        let mut addresses: Vec<_> =
            self.given().cycle().take(BALANCER_TRIES.max(self.settings.nodes.len())).collect();
        addresses.insert(if is_given_node { self.settings.nodes.len() } else { 0 }, leader.clone());
        let mut failed = BTreeSet::new();
        for address in addresses {
            if failed.contains(&address) {
                continue;
            }
            match self.connect(&address).await {
                Ok(connection) if connection.advertised == *leader => {
                    let seat = Arc::new(Seat { connection });
                    pool.seats.push(Arc::downgrade(&seat));
                    return Ok(seat);
                }
                Ok(_) => {}
                Err(_) => drop(failed.insert(address)),
            }
        }
        Err(LogError::new(format!(
            "cannot reach the RabbitMQ node {}:{}, which leads a stream; start it, or mend its stream.advertised_host",
            leader.0, leader.1
        )))
    }

    fn given(&self) -> impl Iterator<Item = Address> + Clone {
        self.settings.nodes.iter().map(|node| (node.host.clone(), node.stream_port))
    }

    async fn connect(&self, address @ (host, port): &Address) -> Result<Arc<Connection>, LogError> {
        Connection::open(address, &self.settings).await.map(Arc::new).map_err(|why| {
            let hint = if why.starts_with("Connection refused") {
                "; is the plugin rabbitmq_stream on, and on this port?"
            } else {
                ""
            };
            LogError::new(format!("cannot reach RabbitMQ's streams at {host}:{port}: {why}{hint}"))
        })
    }
}
