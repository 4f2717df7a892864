//! What the backends share in how they sign in to a server.

use std::fmt;
use std::sync::Arc;

use leat_platform::{trust, unblock};

use crate::LogError;

/// The TLS settings. Certificates and keys are in PEM.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct Tls {
    /// `None` trusts the system's authorities.
    pub authority: Option<String>,
    /// The client's certificate and key.
    pub identity: Option<(String, Secret)>,
}

/// Text that must not reach a log.
#[derive(Clone, PartialEq, Eq)]
pub struct Secret(pub String);

impl fmt::Debug for Secret {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("(secret)")
    }
}

impl Tls {
    /// Makes the configuration for a client that uses rustls.
    pub async fn client_config(&self) -> Result<Arc<rustls::ClientConfig>, LogError> {
        let Self { authority, identity } = self.clone();
        let config = unblock(move || {
            let identity = identity.as_ref().map(|(chain, key)| (&**chain, &*key.0));
            trust::client_config(authority.as_deref(), identity)
        });
        config.await?.map_err(|error| LogError::new(format!("its TLS settings are wrong: {error}")))
    }
}
