//! The API's stored secrets, and the kubeconfigs that hand them to clients.

use std::io;
use std::net::SocketAddr;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use base64::prelude::{BASE64_STANDARD, Engine};
use leat_platform::files::replace_private;
use leat_platform::tokens::is_same;
use parking_lot::{Mutex, RwLock};
use rustls::ServerConfig;
use serde::{Deserialize, Serialize};
use uuid::Uuid;

use super::authority;

pub const KUBECONFIG: &str = "kubeconfig";
const READ_ONLY_KUBECONFIG: &str = "kubeconfig-read-only";
const SECRETS: &str = "credentials.json";

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum Role {
    Admin,
    /// This role can change nothing, and cannot read Secrets.
    Reader,
}

/// This is a stored format.
#[derive(Clone, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
struct Secrets {
    ca_certificate: String,
    ca_key: String,
    token: String,
    #[serde(default = "new_token")]
    read_only_token: String,
}

pub struct Credentials {
    pub tls: Arc<ServerConfig>,
    secrets: RwLock<Secrets>,
    /// The lock is held while the credential files in this folder are written.
    data_dir: Mutex<PathBuf>,
    address: SocketAddr,
}

impl Credentials {
    /// Loads or creates the credentials, and writes the kubeconfigs for clients that reach the API
    /// at `address`. Blocks.
    pub fn prepare(data_dir: &Path, address: SocketAddr) -> io::Result<Self> {
        let secrets = match std::fs::read(data_dir.join(SECRETS)) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => {
                let (ca_certificate, ca_key) = authority::generate().map_err(io::Error::other)?;
                Secrets { ca_certificate, ca_key, token: new_token(), read_only_token: new_token() }
            }
            other => serde_json::from_slice(&other?).map_err(|cause| {
                io::Error::other(format!(
                    "{SECRETS} is damaged ({cause}); delete it to get new ones"
                ))
            })?,
        };
        secrets.write(data_dir, address)?;
        let tls = authority::server_config(&secrets.ca_key, address).map_err(io::Error::other)?;
        Ok(Self { tls, secrets: secrets.into(), data_dir: data_dir.to_owned().into(), address })
    }

    pub(super) fn role_of(&self, token: &str) -> Option<Role> {
        let secrets = self.secrets.read();
        let roles = [(&secrets.token, Role::Admin), (&secrets.read_only_token, Role::Reader)];
        roles.into_iter().find(|(known, _)| is_same(known, token)).map(|(_, role)| role)
    }

    /// Replaces both tokens. Blocks.
    pub(super) fn rotate(&self) -> io::Result<()> {
        let data_dir = self.data_dir.lock();
        let new = Secrets {
            token: new_token(),
            read_only_token: new_token(),
            ..self.secrets.read().clone()
        };
        // If writing fails half-way, the old tokens stay valid, so the files are restored to them.
        new.write(&data_dir, self.address)
            .inspect_err(|_| drop(self.secrets.read().write(&data_dir, self.address)))?;
        *self.secrets.write() = new;
        Ok(())
    }
}

impl Secrets {
    /// Writes the secrets and both kubeconfigs. A file that already has the right content is left
    /// alone, so that a server can start on a full disk.
    fn write(&self, data_dir: &Path, address: SocketAddr) -> io::Result<()> {
        let files = [
            (SECRETS, serde_json::to_string(self)?),
            (
                READ_ONLY_KUBECONFIG,
                kubeconfig(&self.ca_certificate, &self.read_only_token, address),
            ),
            (KUBECONFIG, kubeconfig(&self.ca_certificate, &self.token, address)),
        ];
        for (path, text) in files.map(|(name, text)| (data_dir.join(name), text)) {
            if std::fs::read_to_string(&path).ok().as_ref() != Some(&text) {
                replace_private(&path, text.as_bytes())?;
            }
        }
        Ok(())
    }
}

pub(super) fn new_token() -> String {
    format!("{}{}", Uuid::new_v4().simple(), Uuid::new_v4().simple())
}

fn kubeconfig(authority: &str, token: &str, address: SocketAddr) -> String {
    let authority = BASE64_STANDARD.encode(authority);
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
