//! Decides which certificates a server may present, and which one Leat presents to it.

use std::io;
use std::sync::{Arc, LazyLock};

use rustls::client::danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier};
use rustls::client::{WebPkiServerVerifier, verify_server_name};
use rustls::crypto::aws_lc_rs;
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, ServerName, UnixTime};
use rustls::server::ParsedCertificate;
use rustls::sign::SingleCertAndKey;
use rustls::{
    CertificateError, ClientConfig, DigitallySignedStruct, Error, RootCertStore, SignatureScheme,
};

use crate::tls::Identity;

static SYSTEM_ROOTS: LazyLock<RootCertStore> = LazyLock::new(|| {
    let mut roots = RootCertStore::empty();
    roots.add_parsable_certificates(rustls_native_certs::load_native_certs().certs);
    roots
});

/// Trusts `ca_certs` beside the system's authorities, and presents `identity`, which is a chain and
/// its key. All are in PEM. This blocks.
pub fn client_config(
    ca_certs: Option<&str>,
    identity: Option<(&str, &str)>,
) -> io::Result<Arc<ClientConfig>> {
    let (mut roots, provider) = (SYSTEM_ROOTS.clone(), Arc::new(aws_lc_rs::default_provider()));
    let given = ca_certs.map(parse_certificates).transpose().map_err(io::Error::other)?;
    for certificate in given.iter().flatten() {
        let bad = |error| io::Error::other(format!("CACerts holds a bad certificate: {error}"));
        roots.add(certificate.clone()).map_err(bad)?;
    }
    let config = ClientConfig::builder_with_provider(provider.clone());
    let config = config.with_safe_default_protocol_versions().map_err(io::Error::other)?;
    let config = match given {
        None => config.with_root_certificates(roots),
        Some(given) => {
            let chains =
                WebPkiServerVerifier::builder_with_provider(roots.into(), provider).build();
            let verifier = Verifier { chains: chains.map_err(io::Error::other)?, given };
            config.dangerous().with_custom_certificate_verifier(Arc::new(verifier))
        }
    };
    let Some((chain, key)) = identity else {
        return Ok(config.with_no_client_auth().into());
    };
    let identity =
        Identity::from_pem(chain.as_bytes(), key.as_bytes()).map_err(io::Error::other)?;
    Ok(config
        .with_client_cert_resolver(Arc::new(SingleCertAndKey::from(identity.certified_key())))
        .into())
}

fn parse_certificates(pem: &str) -> Result<Vec<CertificateDer<'static>>, String> {
    let all: Result<Vec<_>, _> = CertificateDer::pem_slice_iter(pem.as_bytes()).collect();
    let all = all.map_err(|error| format!("CACerts is not PEM: {error}"))?;
    if all.is_empty() { Err("CACerts holds no certificate".into()) } else { Ok(all) }
}

/// Also accepts a certificate that is itself in `CACerts`, as Go does. `openssl req -x509` marks
/// its certificate as an authority, and webpki refuses an authority as a server's certificate.
#[derive(Debug)]
struct Verifier {
    chains: Arc<WebPkiServerVerifier>,
    given: Vec<CertificateDer<'static>>,
}

impl ServerCertVerifier for Verifier {
    fn verify_server_cert(
        &self,
        certificate: &CertificateDer<'_>,
        intermediates: &[CertificateDer<'_>],
        name: &ServerName<'_>,
        ocsp: &[u8],
        now: UnixTime,
    ) -> Result<ServerCertVerified, Error> {
        match self.chains.verify_server_cert(certificate, intermediates, name, ocsp, now) {
            // webpki checks the dates first, so a certificate that gets this far is still valid.
            Err(Error::InvalidCertificate(
                CertificateError::UnknownIssuer | CertificateError::Other(_),
            )) if self.given.contains(certificate) => {
                verify_server_name(&ParsedCertificate::try_from(certificate)?, name)?;
                Ok(ServerCertVerified::assertion())
            }
            verdict => verdict,
        }
    }

    fn verify_tls12_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        self.chains.verify_tls12_signature(message, certificate, signature)
    }

    fn verify_tls13_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        self.chains.verify_tls13_signature(message, certificate, signature)
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        self.chains.supported_verify_schemes()
    }
}
