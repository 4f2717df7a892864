//! Which replicas share a PingSource, so that only one of them fires it.

use leat_channel::LeaseSpec;
use leat_resources::Admitted;
use leat_resources::fields::Destination;

use crate::{Address, PlanError, Resolver, backends, plan_for};

/// Returns the lease whose holder fires the source. Replicas with the same `installation` share a
/// source. Without that name, they share it if its sink is the same shared channel; merely using
/// the same server is not enough. An error says why the lease cannot be determined yet.
pub fn ping_lease(
    source: &Admitted,
    sink: &Destination,
    installation: Option<&str>,
    resolver: Resolver<'_>,
) -> Result<Option<LeaseSpec>, PlanError> {
    let name = format!("leat-ping.{}.{}", source.metadata.namespace, source.metadata.name);
    if let Some(installation) = installation {
        // No resource name contains `@`, so two different leases cannot get the same name.
        let name = format!("{name}@{installation}");
        let offers = backends::ALL.iter().filter_map(|plan| plan.lease(&name, None, resolver));
        let first = offers.min_by_key(Result::is_err).transpose();
        return first.map_err(|why| format!("each replica fires it, since {why}").into());
    }
    let Address::Internal { endpoint, .. } = resolver.resolve(sink, source)? else {
        return Ok(None);
    };
    let channel = resolver.lookup.get(&endpoint).ok_or(PlanError::MissingDestination(endpoint))?;
    let plan = channel.backend().map(plan_for);
    plan.and_then(|plan| plan.lease(&name, Some(&channel), resolver)).transpose()
}
