//! Delivery over HTTP/1.1, with or without TLS.

mod connector;
mod dialer;
mod exchange;
mod pool;
mod response;
mod transport;
mod trust;

use std::collections::HashMap;
use std::sync::{Arc, Weak};

use async_trait::async_trait;
use parking_lot::Mutex;
use url::{Origin, Url};

use self::connector::Connector;
pub use self::exchange::Exchange;
use self::pool::Pool;
pub use self::transport::{SendError, Transport};
use crate::{Outcome, Request, Target};

/// An origin, and the certificates that are trusted for it.
type PoolKey = (Origin, Option<String>);

/// Makes HTTP targets. Those with one origin share their idle connections.
#[derive(Debug)]
pub struct HttpClient {
    max_reply_bytes: usize,
    pools: Mutex<HashMap<PoolKey, Weak<Pool>>>,
}

impl HttpClient {
    pub fn new(max_reply_bytes: usize) -> Self {
        Self { max_reply_bytes, pools: Mutex::default() }
    }

    /// `ca_certs`, in PEM, are trusted beside the system's own.
    pub fn target(&self, url: &Url, ca_certs: Option<&str>) -> Arc<dyn Target> {
        let key = (url.origin(), ca_certs.map(str::to_owned));
        let mut pools = self.pools.lock();
        let pool = pools.get(&key).and_then(Weak::upgrade).unwrap_or_else(|| {
            pools.retain(|_, pool| pool.strong_count() > 0);
            let pool = Arc::new(Pool::new(Connector::new(url, ca_certs)));
            pools.insert(key, Arc::downgrade(&pool));
            pool
        });
        Arc::new(HttpTarget { exchange: Exchange::new(url, self.max_reply_bytes), pool })
    }
}

#[derive(Debug)]
struct HttpTarget {
    exchange: Exchange,
    pool: Arc<Pool>,
}

#[async_trait]
impl Target for HttpTarget {
    async fn deliver(&self, request: Request<'_>) -> Outcome {
        request.in_time(self, self.exchange.run(request, &self.pool)).await
    }

    async fn probe(&self) -> Result<(), String> {
        let connected = self.pool.connector.connect().await;
        connected.map(drop).map_err(|(SendError::Failed(why) | SendError::Unavailable(why))| why)
    }

    fn address(&self) -> &str {
        self.exchange.address()
    }
}
