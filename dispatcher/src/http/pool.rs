//! Idle connections to one origin.

use std::collections::VecDeque;
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use bytes::Bytes;
use http::{Request, Response};
use http_body_util::Full;
use hyper::body::Incoming;
use leat_platform::error_chain;
use parking_lot::Mutex;

use super::connector::{Connection, Connector};
use super::{SendError, Transport};

/// A connection that breaks later than this was not stale; the peer failed on the request.
const STALE_WITHIN: Duration = Duration::from_secs(2);
const MAX_IDLE: usize = 1024;
/// A connection is closed once it has lain idle from one sweep to the next.
const SWEEP_INTERVAL: Duration = Duration::from_secs(30);

#[derive(Debug)]
pub(super) struct Pool {
    pub connector: Connector,
    idle: Mutex<Idle>,
}

#[derive(Debug, Default)]
struct Idle {
    /// The most recently used connection is last.
    connections: VecDeque<Connection>,
    /// How many at the front have not been used since the last sweep.
    untouched: usize,
    sweeping: bool,
}

impl Pool {
    pub fn new(connector: Connector) -> Self {
        Self { connector, idle: Mutex::default() }
    }

    fn take(&self) -> Option<Connection> {
        let mut idle = self.idle.lock();
        let connection = idle.connections.pop_back();
        idle.untouched = idle.untouched.min(idle.connections.len());
        connection
    }
}

impl Transport for Arc<Pool> {
    type Connection = Connection;

    /// The peer may close an idle connection just as it is used. That says nothing about the peer,
    /// so the request is sent once more on a new one.
    async fn send(
        &self,
        request: impl Fn() -> Request<Full<Bytes>> + Send,
    ) -> Result<(Response<Incoming>, Connection), SendError> {
        let failed = |error: hyper::Error| SendError::Failed(error_chain(&error));
        while let Some(mut connection) = self.take() {
            if connection.ready().await.is_err() {
                continue;
            }
            let started = Instant::now();
            match connection.send_request(request()).await {
                Ok(response) => return Ok((response, connection)),
                Err(error) if error.is_parse() || started.elapsed() > STALE_WITHIN => {
                    return Err(failed(error));
                }
                Err(_) => break,
            }
        }
        let mut connection = Box::pin(self.connector.connect()).await?;
        Ok((connection.send_request(request()).await.map_err(failed)?, connection))
    }

    fn keep(&self, connection: Connection) {
        let mut idle = self.idle.lock();
        if idle.connections.len() < MAX_IDLE {
            idle.connections.push_back(connection);
        }
        if !std::mem::replace(&mut idle.sweeping, true) {
            tokio::spawn(sweep(Arc::downgrade(self)));
        }
    }
}

async fn sweep(pool: Weak<Pool>) {
    loop {
        tokio::time::sleep(SWEEP_INTERVAL).await;
        let Some(pool) = pool.upgrade() else { return };
        let Idle { connections, untouched, sweeping } = &mut *pool.idle.lock();
        connections.drain(..*untouched);
        *untouched = connections.len();
        if connections.is_empty() {
            *sweeping = false;
            return;
        }
    }
}
