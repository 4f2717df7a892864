//! The certificate authority that the kubeconfigs trust.

use std::net::SocketAddr;
use std::sync::Arc;

use leat_platform::tls::Identity;
use rcgen::{
    BasicConstraints, CertificateParams, DnType, ExtendedKeyUsagePurpose, IsCa, Issuer, KeyPair,
    KeyUsagePurpose,
};
use rustls::ServerConfig;

type AnyError = Box<dyn std::error::Error + Send + Sync>;

fn authority() -> CertificateParams {
    let mut params = CertificateParams::default();
    params.distinguished_name.push(DnType::CommonName, "Leat API authority");
    params.is_ca = IsCa::Ca(BasicConstraints::Constrained(0));
    params.key_usages = vec![KeyUsagePurpose::KeyCertSign];
    params
}

/// Returns the certificate and key of a new authority, in PEM.
pub(super) fn generate() -> Result<(String, String), AnyError> {
    let key = KeyPair::generate()?;
    Ok((authority().self_signed(&key)?.pem(), key.serialize_pem()))
}

/// The server's own certificate is new at each start, so it always fits the address.
pub(super) fn server_config(
    ca_key: &str,
    address: SocketAddr,
) -> Result<Arc<ServerConfig>, AnyError> {
    let mut params = CertificateParams::new(["localhost".to_owned(), address.ip().to_string()])?;
    params.distinguished_name.push(DnType::CommonName, "Leat API");
    params.extended_key_usages = vec![ExtendedKeyUsagePurpose::ServerAuth];
    params.use_authority_key_identifier_extension = true;
    let key = KeyPair::generate()?;
    let certificate =
        params.signed_by(&key, &Issuer::new(authority(), KeyPair::from_pem(ca_key)?))?;
    let identity =
        Identity::from_pem(certificate.pem().as_bytes(), key.serialize_pem().as_bytes())?;
    Ok(Arc::new(identity).config()?)
}
