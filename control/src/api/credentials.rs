//! The API's certificate authority and token, made once for each data folder, and the kubeconfig
//! that hands them to clients.

use std::io;
use std::net::SocketAddr;
use std::path::Path;
use std::sync::Arc;

use base64::prelude::{BASE64_STANDARD, Engine};
use leat_platform::files::replace_private;
use rcgen::{
    BasicConstraints, CertificateParams, DnType, ExtendedKeyUsagePurpose, IsCa, Issuer, KeyPair,
    KeyUsagePurpose,
};
use rustls::ServerConfig;
use rustls::crypto::aws_lc_rs;
use serde::{Deserialize, Serialize};
use uuid::Uuid;

pub const KUBECONFIG: &str = "kubeconfig";
const SECRETS: &str = "credentials.json";

type AnyError = Box<dyn std::error::Error + Send + Sync>;

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
struct Secrets {
    ca_certificate: String,
    ca_key: String,
    token: String,
}

pub struct Credentials {
    pub token: String,
    pub tls: Arc<ServerConfig>,
}

impl Credentials {
    /// Also writes the kubeconfig, for clients that reach the API at `address`. Blocks.
    pub fn prepare(data_dir: &Path, address: SocketAddr) -> io::Result<Self> {
        let path = data_dir.join(SECRETS);
        if !path.try_exists()? {
            replace_private(&path, &serde_json::to_vec(&generate().map_err(io::Error::other)?)?)?;
        }
        let secrets: Secrets = serde_json::from_slice(&std::fs::read(path)?)?;
        replace_private(&data_dir.join(KUBECONFIG), kubeconfig(&secrets, address).as_bytes())?;
        Ok(Self {
            tls: Arc::new(tls(&secrets, address).map_err(io::Error::other)?),
            token: secrets.token,
        })
    }
}

pub(super) fn new_token() -> String {
    format!("{}{}", Uuid::new_v4().simple(), Uuid::new_v4().simple())
}

fn authority() -> CertificateParams {
    let mut params = CertificateParams::default();
    params.distinguished_name.push(DnType::CommonName, "Leat API authority");
    params.is_ca = IsCa::Ca(BasicConstraints::Constrained(0));
    params.key_usages = vec![KeyUsagePurpose::KeyCertSign];
    params
}

fn generate() -> Result<Secrets, AnyError> {
    let key = KeyPair::generate()?;
    Ok(Secrets {
        ca_certificate: authority().self_signed(&key)?.pem(),
        ca_key: key.serialize_pem(),
        token: new_token(),
    })
}

/// The server's own certificate is new at each start, so it always fits the address.
fn tls(secrets: &Secrets, address: SocketAddr) -> Result<ServerConfig, AnyError> {
    let mut params = CertificateParams::new(["localhost".to_owned(), address.ip().to_string()])?;
    params.distinguished_name.push(DnType::CommonName, "Leat API");
    params.extended_key_usages = vec![ExtendedKeyUsagePurpose::ServerAuth];
    params.use_authority_key_identifier_extension = true;
    let key = KeyPair::generate()?;
    let certificate =
        params.signed_by(&key, &Issuer::new(authority(), KeyPair::from_pem(&secrets.ca_key)?))?;
    let mut config = ServerConfig::builder_with_provider(aws_lc_rs::default_provider().into())
        .with_safe_default_protocol_versions()?
        .with_no_client_auth()
        .with_single_cert(vec![certificate.into()], key.into())?;
    config.alpn_protocols = vec![b"h2".to_vec(), b"http/1.1".to_vec()];
    Ok(config)
}

fn kubeconfig(secrets: &Secrets, address: SocketAddr) -> String {
    let (authority, token) = (BASE64_STANDARD.encode(&secrets.ca_certificate), &secrets.token);
    format!(
        "apiVersion: v1
kind: Config
current-context: leat
clusters:
- name: leat
  cluster:
    server: https://{address}
    certificate-authority-data: {authority}
users:
- name: leat
  user:
    token: \"{token}\"
contexts:
- name: leat
  context:
    cluster: leat
    user: leat
    namespace: default
"
    )
}
