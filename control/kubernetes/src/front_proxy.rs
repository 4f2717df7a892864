//! Lets only the API server connect to the operations. It has checked the user's rights before it passes a request on.

use std::sync::Arc;
use std::time::Duration;

use leat_platform::tls::Identity;
use parking_lot::RwLock;
use rustls::client::danger::HandshakeSignatureValid;
use rustls::crypto::{CryptoProvider, aws_lc_rs, verify_tls12_signature, verify_tls13_signature};
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, UnixTime};
use rustls::server::WebPkiClientVerifier;
use rustls::server::danger::{ClientCertVerified, ClientCertVerifier};
use rustls::{
    CertificateError, DigitallySignedStruct, DistinguishedName, Error, RootCertStore, ServerConfig,
    SignatureScheme,
};

use crate::api::Api;

/// Kubernetes publishes here how its API server shows itself to the servers behind it.
const SETTINGS: &str =
    "/api/v1/namespaces/kube-system/configmaps/extension-apiserver-authentication";
const REFRESH_INTERVAL: Duration = Duration::from_secs(60);
const RETRY_INTERVAL: Duration = Duration::from_secs(2);

#[derive(Debug)]
pub(crate) struct FrontProxy {
    provider: Arc<CryptoProvider>,
    /// Until this is known, nobody can connect.
    trusted: RwLock<Option<Trusted>>,
}

#[derive(Debug)]
struct Trusted {
    verifier: Arc<dyn ClientCertVerifier>,
    /// The authority may also sign users' certificates, which have other names. With no names, any is allowed.
    names: Vec<String>,
}

impl FrontProxy {
    pub fn new() -> Arc<Self> {
        Arc::new(Self {
            provider: aws_lc_rs::default_provider().into(),
            trusted: RwLock::default(),
        })
    }

    pub fn config(self: Arc<Self>, identity: Arc<Identity>) -> Result<Arc<ServerConfig>, Error> {
        let builder = ServerConfig::builder_with_provider(self.provider.clone())
            .with_safe_default_protocol_versions()?;
        let mut config = builder.with_client_cert_verifier(self).with_cert_resolver(identity);
        config.alpn_protocols = vec![b"h2".to_vec(), b"http/1.1".to_vec()];
        Ok(config.into())
    }

    pub async fn keep_current(self: Arc<Self>, api: Api) {
        let mut last_error = None;
        loop {
            let error = self.refresh(&api).await.err();
            if let Some(error) =
                error.as_ref().filter(|_| error != last_error && self.trusted.read().is_none())
            {
                tracing::warn!(
                    error,
                    "cannot tell the API server from others, so `leat status` and the like are refused"
                );
            }
            tokio::time::sleep(if error.is_some() { RETRY_INTERVAL } else { REFRESH_INTERVAL })
                .await;
            last_error = error;
        }
    }

    async fn refresh(&self, api: &Api) -> Result<(), String> {
        let settings =
            api.get(SETTINGS).await.map_err(|error| error.to_string())?.unwrap_or_default();
        let entry = |name: &str| settings["data"][name].as_str();
        let pem = entry("requestheader-client-ca-file")
            .ok_or("the API server has no --requestheader-client-ca-file")?;
        let mut roots = RootCertStore::empty();
        roots.add_parsable_certificates(CertificateDer::pem_slice_iter(pem.as_bytes()).flatten());
        let verifier =
            WebPkiClientVerifier::builder_with_provider(roots.into(), self.provider.clone())
                .build();
        let names =
            serde_json::from_str::<Option<_>>(entry("requestheader-allowed-names").unwrap_or("[]"))
                .map_err(|error| error.to_string())?;
        *self.trusted.write() = Some(Trusted {
            verifier: verifier.map_err(|error| error.to_string())?,
            names: names.unwrap_or_default(),
        });
        Ok(())
    }
}

impl ClientCertVerifier for FrontProxy {
    fn root_hint_subjects(&self) -> &[DistinguishedName] {
        &[]
    }

    fn verify_client_cert(
        &self,
        own: &CertificateDer<'_>,
        chain: &[CertificateDer<'_>],
        now: UnixTime,
    ) -> Result<ClientCertVerified, Error> {
        let trusted = self.trusted.read();
        let Trusted { verifier, names } =
            trusted.as_ref().ok_or(CertificateError::UnknownIssuer)?;
        let verified = verifier.verify_client_cert(own, chain, now)?;
        let (_, parsed) =
            x509_parser::parse_x509_certificate(own).map_err(|_| CertificateError::BadEncoding)?;
        // Of several common names, Kubernetes takes the last.
        let name = parsed.subject().iter_common_name().last().and_then(|name| name.as_str().ok());
        let is_allowed =
            names.is_empty() || names.iter().any(|allowed| Some(allowed.as_str()) == name);
        is_allowed.then_some(verified).ok_or(CertificateError::NotValidForName.into())
    }

    fn verify_tls12_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        verify_tls12_signature(
            message,
            certificate,
            signature,
            &self.provider.signature_verification_algorithms,
        )
    }

    fn verify_tls13_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        verify_tls13_signature(
            message,
            certificate,
            signature,
            &self.provider.signature_verification_algorithms,
        )
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        self.provider.signature_verification_algorithms.supported_schemes()
    }
}
