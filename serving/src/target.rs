//! Delivers events to a route. An event waits until an instance has room, and its delivery timeout
//! starts only then.

use std::collections::VecDeque;
use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use bytes::Bytes;
use http_body_util::{Either, Full};
use hyper::body::Incoming;
use leat_dispatcher::{Exchange, Outcome, Request, SendError, Target, Transport};
use leat_platform::error_chain;
use parking_lot::Mutex;
use tokio::time::timeout;
use url::Url;

use crate::Split;
use crate::proxy::{Connection, Endpoint, reach};
use crate::tables::Tables;
use crate::workload::{Caller, Permit, Pool, Refusal};

/// How long a delivery waits for a missing route. A route that appears within this time is used at
/// once.
const ROUTE_TIMEOUT: Duration = Duration::from_secs(5);
/// The statuses with which a program asks to be retried later. They count as errors only if the
/// event is then given up.
const RETRY_LATER: [Option<u16>; 2] = [Some(409), Some(429)];
/// How many deferred events are remembered. An event is given up right after its last attempt, so
/// few others can come in between.
const MAX_DEFERRED: usize = 256;

pub(crate) struct ServiceTarget {
    tables: Arc<Tables>,
    name: String,
    exchange: Exchange,
    /// The ids of the latest events that were answered with [`RETRY_LATER`], each with the pool of
    /// the workload that answered.
    deferred: Mutex<VecDeque<(String, Arc<Pool>)>>,
}

impl ServiceTarget {
    pub fn new(tables: Arc<Tables>, name: &str, url: &Url, max_reply_bytes: usize) -> Self {
        let exchange = Exchange::new(url, max_reply_bytes);
        Self { tables, name: name.to_owned(), exchange, deferred: Mutex::default() }
    }

    async fn split(&self) -> Option<Arc<Split>> {
        let tables = &self.tables;
        let find = || tables.routes.read().named(&self.name);
        let find = || find().filter(|split| !split.shares.is_empty());
        if let Some(split) = find() {
            return Some(split);
        }
        let _ = timeout(ROUTE_TIMEOUT, tables.rerouted.subscribe().wait_for(|()| find().is_some()))
            .await;
        find()
    }

    /// Waits for a request slot on an instance. The wait may be long, so the workload is chosen
    /// again whenever the traffic split changes.
    async fn acquire_slot(&self) -> Result<(Permit, Arc<Endpoint>, Connection), String> {
        let (tables, not_ready) = (&self.tables, || format!("{} is not ready", self.address()));
        loop {
            let split = self.split().await.ok_or_else(not_ready)?;
            let has_moved =
                |(): &()| tables.routes.read().named(&self.name).as_ref() != Some(&split);
            tokio::select! {
                biased;
                slot = reach(&split, split.choose().ok_or_else(not_ready)?, Caller::Delivery) => {
                    return slot.map_err(|refusal| match refusal {
                        Refusal::Failed(why) => why.to_string(),
                        Refusal::Full => not_ready(),
                    });
                }
                _ = async { tables.rerouted.subscribe().wait_for(has_moved).await.map(drop) } => {}
            }
        }
    }
}

#[async_trait]
impl Target for ServiceTarget {
    async fn deliver(&self, request: Request<'_>) -> Outcome {
        let (mut permit, endpoint, connection) =
            match request.unless_withdrawn(self.acquire_slot()).await {
                Some(Ok(slot)) => slot,
                Some(Err(why)) => return Outcome::Unavailable(why),
                None => return Outcome::withdrawn(),
            };
        let transport = ToInstance { endpoint, first: Mutex::new(Some(connection)) };
        let outcome = request.in_time(self, self.exchange.run(request, &transport)).await;
        match &outcome {
            Outcome::Failed(failure, _) if RETRY_LATER.contains(&failure.status) => {
                let mut deferred = self.deferred.lock();
                deferred.truncate(MAX_DEFERRED - 1);
                deferred.push_front((request.event.id().into_owned(), permit.pool.clone()));
            }
            outcome => permit.failed = Some(matches!(outcome, Outcome::Failed(..))),
        }
        outcome
    }

    fn note_given_up(&self, event_id: &str, status: Option<u16>) {
        let deferred = self.deferred.lock();
        let found = deferred.iter().find(|(id, _)| RETRY_LATER.contains(&status) && id == event_id);
        found.inspect(|(_, pool)| pool.count_error());
    }

    fn address(&self) -> &str {
        self.exchange.address()
    }
}

impl fmt::Debug for ServiceTarget {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.name)
    }
}

struct ToInstance {
    endpoint: Arc<Endpoint>,
    /// The connection for the first request. A redirect uses another connection.
    first: Mutex<Option<Connection>>,
}

impl Transport for ToInstance {
    type Connection = Connection;

    async fn send(
        &self,
        request: impl Fn() -> http::Request<Full<Bytes>> + Send,
    ) -> Result<(http::Response<Incoming>, Connection), SendError> {
        let failed =
            |error: &(dyn std::error::Error + 'static)| SendError::Failed(error_chain(error));
        let first = self.first.lock().take();
        let mut connection = match first {
            Some(connection) => connection,
            None => self.endpoint.connection().await.map_err(|error| failed(&error))?,
        };
        let response =
            connection.send(request().map(Either::Right)).await.map_err(|error| failed(&error))?;
        Ok((response, connection))
    }

    fn keep(&self, connection: Connection) {
        self.endpoint.keep(connection);
    }
}
