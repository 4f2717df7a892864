//! How Leat's own endpoints are named from outside.

use std::collections::BTreeMap;
use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use std::str::FromStr;

use leat_resources::Served;
use leat_resources::kinds::BROKER;
use leat_resources::{InvalidValue, Key, Kind, Role};
use url::{Host, Url};

use crate::Grant;
use crate::{ChosenName, PlanError};

#[derive(Debug, Clone)]
pub struct Addresses {
    /// The main listener.
    pub listen: SocketAddr,
    /// A plain HTTP listener on loopback, for the programs that Leat runs. It exists only while the
    /// main listener has TLS.
    pub plain_listen: Option<SocketAddr>,
    /// The URL by which clients reach the main listener, if that differs from its address.
    pub external_url: Option<Url>,
    pub overrides: Vec<Override>,
    /// For each shared backend, by its name, the server for resources that name none.
    pub servers: BTreeMap<&'static str, String>,
    /// The issuers whose JWTs give senders their names.
    pub oidc_issuers: Vec<String>,
    /// This is set when the resources are those of a Kubernetes cluster.
    pub cluster: Option<InCluster>,
}

#[derive(Debug, Clone)]
pub struct InCluster {
    pub served: Served,
    /// Whether there may be several replicas, whose disks go with their pods.
    pub is_replicated: bool,
    pub grants: Vec<Grant>,
}

/// Gives a Service an address: `NAME[.NAMESPACE][:PORT]=URL`.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Override {
    name: String,
    /// `None` stands for every namespace.
    namespace: Option<String>,
    /// `None` stands for the Service as a whole.
    port: Option<u16>,
    url: Url,
}

impl FromStr for Override {
    type Err = InvalidValue;

    fn from_str(text: &str) -> Result<Self, InvalidValue> {
        let expected = || {
            let form = "NAME[.NAMESPACE][:PORT]=URL, such as orders=http://127.0.0.1:9000";
            InvalidValue(format!("expected {form}"))
        };
        let (service, url) =
            text.split_once('=').filter(|(service, _)| !service.is_empty()).ok_or_else(expected)?;
        let url = Url::parse(url)
            .ok()
            .filter(|url| matches!(url.scheme(), "http" | "https"))
            .ok_or_else(expected)?;
        let (service, port) = match service.split_once(':') {
            Some((service, port)) => (service, Some(port.parse().map_err(|_| expected())?)),
            None => (service, None),
        };
        let mut parts = service.split('.').map(str::to_owned);
        Ok(Self { name: parts.next().unwrap_or_default(), namespace: parts.next(), port, url })
    }
}

impl Addresses {
    /// An address at which this machine reaches a listener.
    pub fn reachable(listener: SocketAddr) -> SocketAddr {
        let ip =
            if listener.ip().is_unspecified() { Ipv4Addr::LOCALHOST.into() } else { listener.ip() };
        SocketAddr::new(ip, listener.port())
    }

    /// Where producers reach the endpoint of a Broker, a backing channel or a sink.
    pub fn url_of(&self, endpoint: &Key) -> String {
        self.base() + &path_of(endpoint)
    }

    /// Whether a sender can show who it is with a JWT.
    pub fn takes_jwts(&self) -> bool {
        self.cluster.is_some() || !self.oidc_issuers.is_empty()
    }

    pub fn overridden(&self, namespace: &str, name: &str) -> Option<&Url> {
        self.find_override(namespace, name, None)
    }

    pub(super) fn overridden_port(&self, namespace: &str, name: &str, port: u16) -> Option<&Url> {
        self.find_override(namespace, name, Some(port))
    }

    fn find_override(&self, namespace: &str, name: &str, port: Option<u16>) -> Option<&Url> {
        let applies = |o: &&Override| {
            o.name == name
                && o.port == port
                && o.namespace.as_ref().is_none_or(|given| given == namespace)
        };
        self.overrides.iter().filter(applies).max_by_key(|o| o.namespace.is_some()).map(|o| &o.url)
    }

    /// The endpoint that `url` leads to, if it leads back to this server.
    pub(super) fn endpoint_at(&self, url: &Url) -> Option<Key> {
        let ip = match url.host()? {
            Host::Domain("localhost") => Some(IpAddr::from(Ipv4Addr::LOCALHOST)),
            Host::Domain(_) => None,
            Host::Ipv4(ip) => Some(ip.into()),
            Host::Ipv6(ip) => Some(ip.into()),
        };
        let address = ip.zip(url.port_or_known_default()).map(SocketAddr::from);
        if address == Some(Self::reachable(self.listen)) {
            return endpoint_of(url.path());
        }
        endpoint_of(url[..url::Position::AfterPath].strip_prefix(&self.base())?)
    }

    pub(super) fn base(&self) -> String {
        match &self.external_url {
            Some(url) => url.as_str().trim_end_matches('/').to_owned(),
            None if self.plain_listen.is_some() => {
                format!("https://{}", Self::reachable(self.listen))
            }
            None => format!("http://{}", Self::reachable(self.listen)),
        }
    }
}

/// An endpoint's path on the main listener.
pub fn path_of(endpoint: &Key) -> String {
    let Key { kind, namespace, name } = endpoint;
    if *kind == &BROKER {
        format!("/{namespace}/{name}")
    } else {
        format!("/{}/{namespace}/{name}", kind.plural)
    }
}

pub(super) fn endpoint_of(path: &str) -> Option<Key> {
    match path.trim_end_matches('/').split('/').collect::<Vec<_>>()[..] {
        ["", namespace, name] => Some(Key::new(&BROKER, namespace, name)),
        ["", plural, namespace, name] => {
            let kind = Kind::with(Role::Endpoint).find(|kind| kind.plural == plural)?;
            (kind != &BROKER).then(|| Key::new(kind, namespace, name))
        }
        _ => None,
    }
}

impl InCluster {
    pub(crate) fn check_names(
        &self,
        namespace: &str,
        chosen: impl IntoIterator<Item = ChosenName>,
    ) -> Result<(), PlanError> {
        let mut refused = chosen.into_iter().filter(|chosen| {
            chosen.needs_grant
                && !self.grants.iter().any(|grant| grant.allows(namespace, &chosen.name))
        });
        refused.next().map_or(Ok(()), |chosen| {
            Err(format!(
                "the {} {:?} may be another namespace's; whoever runs Leat can allow it with --grant {namespace}={}",
                chosen.what, chosen.name, chosen.name
            ).into())
        })
    }
}
