//! The cluster-internal and public host names of a Route.

use leat_resources::kinds::serving::is_cluster_local;
use leat_resources::serving_config::{self, DOMAINS, domain_of};
use leat_resources::{Key, Object};
use url::Url;

use crate::Resolver;

const CLUSTER_DOMAIN: &str = "svc.cluster.local";

/// Returns `[<tag>-]<route>.<namespace>`. A host name is this, followed by the cluster's domain or
/// a public one.
pub fn entrance_name(route: &Key, tag: &str) -> String {
    let dash = if tag.is_empty() { "" } else { "-" };
    format!("{tag}{dash}{}.{}", route.name, route.namespace)
}

/// Returns the public URL of a Route or a Service, or `None` if it is cluster-local.
pub fn public_url(route: &Object, tag: &str, resolver: Resolver<'_>) -> Option<Url> {
    let config = resolver.lookup.get(&serving_config::key(DOMAINS));
    let domain = domain_of(&route.metadata.labels, config.as_deref());
    if is_cluster_local(route) || domain == CLUSTER_DOMAIN {
        return None;
    }
    domain_url(&format!("{}.{domain}", entrance_name(&route.key(), tag)), resolver)
}

/// The URL at which the main listener is reached under that host name.
pub fn domain_url(host: &str, resolver: Resolver<'_>) -> Option<Url> {
    let mut url = Url::parse(&resolver.addresses.base()).ok()?.join("/").ok()?;
    url.set_host(Some(host)).ok()?;
    Some(url)
}
