//! TLS for listeners.

use std::collections::HashMap;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::RwLock;
use rustls::ServerConfig;
use rustls::crypto::aws_lc_rs;
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use rustls::server::{ClientHello, ResolvesServerCert};
use rustls::sign::CertifiedKey;

use crate::unblock;

const POLL_INTERVAL: Duration = Duration::from_secs(1);

/// A certificate chain with its key. It can be replaced while connections are made.
#[derive(Debug)]
pub struct Identity {
    usual: RwLock<Arc<CertifiedKey>>,
    /// Other certificates, for the clients that ask for these hosts.
    by_host: RwLock<HashMap<String, Arc<CertifiedKey>>>,
}

/// The paths of a certificate chain and its key, both in PEM.
#[derive(Debug, Clone)]
pub struct IdentityFiles {
    pub certificate: PathBuf,
    pub key: PathBuf,
}

impl Identity {
    pub fn from_pem(chain: &[u8], key: &[u8]) -> Result<Self, String> {
        let chain = CertificateDer::pem_slice_iter(chain)
            .collect::<Result<Vec<_>, _>>()
            .ok()
            .filter(|all| !all.is_empty());
        let key = PrivateKeyDer::from_pem_slice(key)
            .map_err(|_| "the key is not an unencrypted one in PEM")?;
        let certified = CertifiedKey::from_der(
            chain.ok_or("the certificate is not in PEM")?,
            key,
            &aws_lc_rs::default_provider(),
        );
        let certified = certified.map_err(|error| format!("they are no pair: {error}"))?;
        Ok(Self { usual: RwLock::new(certified.into()), by_host: RwLock::default() })
    }

    pub fn certified_key(&self) -> Arc<CertifiedKey> {
        self.usual.read().clone()
    }

    pub fn set_for_host(&self, host: &str, other: Option<&Self>) {
        match other {
            Some(other) => self.by_host.write().insert(host.to_owned(), other.certified_key()),
            None => self.by_host.write().remove(host),
        };
    }

    pub fn config(self: Arc<Self>) -> Result<Arc<ServerConfig>, rustls::Error> {
        let config = ServerConfig::builder_with_provider(aws_lc_rs::default_provider().into());
        let mut config = config
            .with_safe_default_protocol_versions()?
            .with_no_client_auth()
            .with_cert_resolver(self);
        config.alpn_protocols = vec![b"h2".to_vec(), b"http/1.1".to_vec()];
        Ok(Arc::new(config))
    }
}

impl ResolvesServerCert for Identity {
    fn resolve(&self, hello: ClientHello<'_>) -> Option<Arc<CertifiedKey>> {
        let own = hello.server_name().and_then(|host| self.by_host.read().get(host).cloned());
        own.or_else(|| Some(self.certified_key()))
    }
}

impl IdentityFiles {
    /// This blocks.
    pub fn load(&self) -> Result<Identity, String> {
        let read = |path: &PathBuf| {
            std::fs::read(path).map_err(|cause| format!("cannot read {}: {cause}", path.display()))
        };
        Identity::from_pem(&read(&self.certificate)?, &read(&self.key)?)
    }

    /// Reloads `identity` whenever the files change. While only one of them has been renewed, it
    /// stays as it was.
    pub async fn follow(self, identity: Arc<Identity>) {
        let mut last_error = None;
        loop {
            tokio::time::sleep(POLL_INTERVAL).await;
            let files = self.clone();
            let Ok(loaded) = unblock(move || files.load()).await else { return };
            let error = loaded.as_ref().err().cloned();
            if let Some(error) = error.as_ref().filter(|_| error != last_error) {
                tracing::error!(error, "kept the last good certificate");
            }
            last_error = error;
            if let Ok(new) = loaded.map(|renewed| renewed.usual.into_inner())
                && new.cert != identity.usual.read().cert
            {
                *identity.usual.write() = new;
                tracing::info!("reloaded the certificate");
            }
        }
    }
}
