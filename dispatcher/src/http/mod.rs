//! Delivery over HTTP/1.1, with or without TLS.

mod address_rule;
mod connector;
mod dialer;
mod exchange;
mod fetcher;
mod oauth;
mod options;
mod pool;
mod response;
mod transport;

use std::collections::HashMap;
use std::hash::Hash;
use std::sync::{Arc, Weak};

use async_trait::async_trait;
use parking_lot::Mutex;
use url::{Origin, Url};

pub use self::address_rule::AddressRule;
use self::connector::Connector;
pub use self::exchange::Exchange;
pub use self::fetcher::Fetcher;
use self::oauth::ClientCredentials;
pub use self::oauth::{OAuthClient, TokenIssuer};
use self::oauth::{OAuthTarget, TokenSource};
pub use self::options::{ClientIdentity, ConnectOptions};
use self::pool::Pool;
pub use self::response::is_retryable;
pub use self::transport::{SendError, Transport};
use crate::{Outcome, Request, Target};

/// Makes HTTP targets. Those with one origin share their idle connections.
#[derive(Debug, Default)]
pub struct HttpClient {
    max_reply_bytes: usize,
    address_rule: Arc<AddressRule>,
    pools: Mutex<HashMap<(Origin, ConnectOptions), Weak<Pool>>>,
    tokens: Mutex<HashMap<(OAuthClient, ConnectOptions), Weak<TokenSource>>>,
    named_tokens: Mutex<HashMap<String, Weak<TokenSource>>>,
}

impl HttpClient {
    pub fn new(max_reply_bytes: usize, address_rule: AddressRule) -> Self {
        Self { max_reply_bytes, address_rule: address_rule.into(), ..Self::default() }
    }

    pub fn target(&self, url: &Url, options: &ConnectOptions) -> Arc<dyn Target> {
        Arc::new(HttpTarget {
            exchange: Exchange::new(url, self.max_reply_bytes),
            pool: self.pool(url, options),
        })
    }

    /// Has a target send the client's token with each delivery.
    pub fn with_oauth(
        &self,
        inner: Arc<dyn Target>,
        client: &OAuthClient,
        options: &ConnectOptions,
    ) -> Arc<dyn Target> {
        let new = || {
            TokenSource::new(ClientCredentials {
                client: client.clone(),
                fetcher: self.fetcher(&client.token_url, options),
            })
        };
        Arc::new(OAuthTarget {
            inner,
            tokens: shared(&self.tokens, (client.clone(), options.clone()), new),
        })
    }

    /// Has a target send a token with each delivery. Targets that give the same name share the token.
    pub fn with_token(
        &self,
        inner: Arc<dyn Target>,
        name: String,
        issuer: impl TokenIssuer + 'static,
    ) -> Arc<dyn Target> {
        Arc::new(OAuthTarget {
            inner,
            tokens: shared(&self.named_tokens, name, || TokenSource::new(issuer)),
        })
    }

    pub fn fetcher(&self, url: &Url, options: &ConnectOptions) -> Fetcher {
        Fetcher { url: url.clone(), pool: self.pool(url, options) }
    }

    fn pool(&self, url: &Url, options: &ConnectOptions) -> Arc<Pool> {
        let rule = options.is_external.then(|| self.address_rule.clone());
        shared(&self.pools, (url.origin(), options.clone()), || {
            Pool::new(Connector::new(url, options, rule))
        })
    }
}

/// Returns the value that is in use under the key, or else a new one.
fn shared<K: Eq + Hash, T>(
    all: &Mutex<HashMap<K, Weak<T>>>,
    key: K,
    new: impl FnOnce() -> T,
) -> Arc<T> {
    let mut all = all.lock();
    all.get(&key).and_then(Weak::upgrade).unwrap_or_else(|| {
        all.retain(|_, value| value.strong_count() > 0);
        let value = Arc::new(new());
        all.insert(key, Arc::downgrade(&value));
        value
    })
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
        self.pool.connector.connect().await.map(drop).map_err(SendError::into_cause)
    }

    fn address(&self) -> &str {
        self.exchange.address()
    }
}
