//! Plans a DomainMapping.

use leat_platform::tls::Identity;
use leat_resources::fields::Destination;
use leat_resources::kinds::serving::DomainMappingSpec;
use leat_resources::kinds::{DOMAIN_MAPPING, SECRET};
use leat_resources::{Admitted, Key, Lookup};
use url::Url;

use crate::{Address, PlanError, Resolver};

/// Returns the name of the entrance that the domain leads to, and the host that the program is told.
pub fn mapped_entrance(
    mapping: &Admitted,
    resolver: Resolver<'_>,
) -> Result<(String, String), PlanError> {
    let reference = Some(mapping.spec::<DomainMappingSpec>().reference);
    match resolver.resolve(&Destination { reference, ..Destination::default() }, mapping)? {
        Address::Served { name, url } => Ok((name, url.host_str().unwrap_or_default().to_owned())),
        _ => Err("it leads to nothing that Leat runs; name a Service or a Route".into()),
    }
}

/// A domain belongs to the oldest mapping that is still declared. The one at which Leat takes events belongs to none.
pub fn claim_domain(mapping: &Admitted, resolver: Resolver<'_>) -> Result<(), PlanError> {
    let domain = &mapping.metadata.name;
    if Url::parse(&resolver.addresses.base()).is_ok_and(|base| base.host_str() == Some(domain)) {
        return Err(
            "that is the host of --external-url, where events are posted; choose another".into()
        );
    }
    let rivals = resolver
        .lookup
        .list(&DOMAIN_MAPPING, None)
        .into_iter()
        .filter(|rival| rival.metadata.name == *domain);
    match rivals
        .min_by_key(|rival| (rival.is_draining(), rival.metadata.creation_timestamp, rival.key()))
    {
        Some(oldest) if oldest.key() != mapping.key() => {
            Err(format!("{} has the domain; remove one", oldest.key()).into())
        }
        _ => Ok(()),
    }
}

pub fn domain_certificate(
    mapping: &Admitted,
    lookup: &dyn Lookup,
) -> Option<Result<Identity, PlanError>> {
    let key = Key::new(
        &SECRET,
        &mapping.metadata.namespace,
        &mapping.spec::<DomainMappingSpec>().tls?.secret_name,
    );
    let Some(secret) = lookup.get(&key) else { return Some(Err(PlanError::Missing(key))) };
    let [chain, private] =
        ["tls.crt", "tls.key"].map(|entry| secret.entry(entry).unwrap_or_default());
    let identity = Identity::from_pem(chain.as_bytes(), private.as_bytes());
    Some(
        identity
            .map_err(|why| format!("tls.crt and tls.key of {key} cannot be used: {why}").into()),
    )
}
