//! What a Destination resolves to, and what resolving it needs.

use leat_resources::{Key, Lookup};
use url::{Position, Url};

use crate::{Addresses, PlanError};

#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Address {
    /// One of Leat's own endpoints, reached by a function call.
    Internal { endpoint: Key, url: String },
    /// A Route or a Deployment that Leat runs. `name` is the name of its `Entrance`.
    Served { name: String, url: Url },
    External {
        url: Url,
        ca_certs: Option<String>,
        /// In a cluster, deliveries have a token for this audience.
        audience: Option<String>,
    },
}

/// An address, or the reason why there is none yet.
pub type Resolved = Result<Address, PlanError>;

impl Address {
    /// Returns the URL without its user and password, so that it is safe to show in a status.
    pub fn shown(&self) -> String {
        match self {
            Self::Internal { url, .. } => url.clone(),
            Self::External { url, .. } | Self::Served { url, .. } => {
                format!("{}://{}", url.scheme(), &url[Position::BeforeHost..])
            }
        }
    }
}

#[derive(Clone, Copy)]
pub struct Resolver<'a> {
    pub lookup: &'a dyn Lookup,
    pub addresses: &'a Addresses,
}
