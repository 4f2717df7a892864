use std::fmt;

/// How to connect to an origin. Only targets with equal options share connections.
#[derive(Debug, Clone, Default, PartialEq, Eq, Hash)]
pub struct ConnectOptions {
    /// Certificates in PEM, which are trusted beside the system's own.
    pub ca_certs: Option<String>,
    pub identity: Option<ClientIdentity>,
    /// Whether the [`AddressRule`](super::AddressRule) applies.
    pub is_external: bool,
}

/// A client certificate with its key, both in PEM.
#[derive(Clone, PartialEq, Eq, Hash)]
pub struct ClientIdentity {
    pub chain: String,
    pub key: String,
}

impl fmt::Debug for ClientIdentity {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("ClientIdentity")
    }
}
