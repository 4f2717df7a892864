//! Which sources keep their outbox on a shared backend, where it outlasts the replica's disk.

use leat_resources::Role;
use leat_resources::kinds::BROKER;
use leat_resources::kinds::sources::SourceSpec;
use leat_resources::{Admitted, Backend};

use crate::{Address, Resolver, broker_backend, plan_for};

/// The status annotation that records the name of a shared outbox. It stays when the sink is edited.
pub const OUTBOX: &str = "leat.dev/outbox";

#[derive(Debug, Clone, PartialEq)]
pub struct SharedOutbox {
    pub backend: &'static Backend,
    pub name: String,
}

/// Returns where a source's outbox is, if the server's `default` backend is a shared one. Only the
/// replicas that would share a PingSource share an outbox, since any of them may deliver from it.
pub fn shared_outbox(
    source: &Admitted,
    default: &'static Backend,
    installation: Option<&str>,
    resolver: Resolver<'_>,
) -> Option<SharedOutbox> {
    let name = format!(
        "leat-outbox.{}.{}.{}",
        source.kind.plural, source.metadata.namespace, source.metadata.name
    );
    // In a cluster an author may be able to write the status, and must not get another source's outbox that way.
    let is_own = |recorded: &&str| {
        resolver.addresses.cluster.is_none() || recorded.starts_with(&format!("{name}@"))
    };
    if let Some((backend, name)) =
        source.backend().zip(source.status.annotation(OUTBOX).filter(is_own))
    {
        return Some(SharedOutbox { backend, name: name.to_owned() });
    }
    let backend = Some(default).filter(|backend| backend.is_shared)?;
    if let Some(installation) = installation {
        return Some(SharedOutbox { backend, name: format!("{name}@{installation}") });
    }
    source.kind.has(Role::Source).then_some(())?;
    let Ok(Address::Internal { endpoint, .. }) =
        resolver.resolve(&source.spec::<SourceSpec>().sink, source)
    else {
        return None;
    };
    let channel = resolver.lookup.get(&endpoint)?;
    // A Broker that has not reached its server yet does not name its backend.
    let asked = || broker_backend(&channel, resolver).ok().map(|asked| asked.unwrap_or(default));
    let sinks = channel.backend().or_else(|| (channel.kind == &BROKER).then(asked)?);
    let lease = plan_for(sinks?).lease(&name, Some(&channel), resolver)?.ok()?;
    Some(SharedOutbox { backend, name: lease.name })
}
