//! Idle connections to one origin.

use std::collections::VecDeque;
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use bytes::Bytes;
use http::{Request, Response};
use http_body_util::Full;
use hyper::body::Incoming;
use leat_platform::{descriptors, error_chain};
use parking_lot::Mutex;
use tokio::time::timeout;

use super::connector::{Connection, Connector};
use super::{SendError, Transport};

/// A connection that breaks later than this was not stale; the peer failed on the request.
const STALE_WITHIN: Duration = Duration::from_secs(2);
/// A connection that is not ready in this time is still writing a request that was answered early.
const READY_WITHIN: Duration = Duration::from_millis(100);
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
        let request = move || self.connector.address(request());
        while let Some(mut connection) = self.take() {
            if !connection.sender.is_ready()
                && !matches!(
                    Box::pin(timeout(READY_WITHIN, connection.sender.ready())).await,
                    Ok(Ok(()))
                )
            {
                continue;
            }
            let started = Instant::now();
            match connection.sender.send_request(request()).await {
                Ok(response) => return Ok((response, connection)),
                Err(error) if error.is_parse() || started.elapsed() > STALE_WITHIN => {
                    return Err(failed(error));
                }
                Err(_) => break,
            }
        }
        let mut connection = Box::pin(self.connector.connect()).await?;
        Ok((connection.sender.send_request(request()).await.map_err(failed)?, connection))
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
        let is_short = timeout(SWEEP_INTERVAL, descriptors::shortage()).await.is_ok();
        let Some(pool) = pool.upgrade() else { return };
        let Idle { connections, untouched, sweeping } = &mut *pool.idle.lock();
        connections.drain(..if is_short { connections.len() } else { *untouched });
        *untouched = connections.len();
        if connections.is_empty() {
            *sweeping = false;
            return;
        }
    }
}
