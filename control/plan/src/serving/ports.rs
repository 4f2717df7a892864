//! Maps each port of a core Service to a port of a Deployment.

use leat_resources::fields::pod::USUAL_PORT;
use leat_resources::kinds::core::ServiceSpec;
use leat_resources::kinds::workloads::DeploymentSpec;
use leat_resources::kinds::{DEPLOYMENT, SERVICE};
use leat_resources::{Admitted, Key, Lookup};

use crate::{PlanError, Resolver};

/// One port of a core Service, as one Deployment serves it.
pub struct ServedPort {
    /// The name of the `Entrance`. It leaves out the target port, so that waiting events follow a
    /// change of that port.
    pub entrance: String,
    pub port: u16,
    /// The container's port.
    pub target: u16,
    /// Whether a destination that names no port leads here.
    is_usual: bool,
}

/// Returns the Service ports that lead to a Deployment, or `None` if no Service selects it.
/// Services that `--resolve` points elsewhere are ignored.
pub fn served_ports(deployment: &Admitted, resolver: Resolver<'_>) -> Option<Vec<ServedPort>> {
    let (key, spec) = (deployment.key(), deployment.spec::<DeploymentSpec>());
    let (labels, mut all) = (spec.pod_labels(), None::<Vec<_>>);
    for service in resolver.lookup.list(&SERVICE, Some(&key.namespace)) {
        let (name, service) = (&service.metadata.name, service.spec::<ServiceSpec>());
        if service.selects(&labels) && resolver.addresses.overridden(&key.namespace, name).is_none()
        {
            all.get_or_insert_default().extend(ports_of(name, &service, &key, &spec));
        }
    }
    all
}

/// The container's port that `PORT` stands for, and that tells whether an instance is ready.
pub(super) fn main_port(served: &[ServedPort], deployment: &DeploymentSpec) -> Option<u16> {
    let first = deployment.container_ports().first().map(|(_, number)| *number);
    let rank =
        |served: &&ServedPort| (!served.is_usual, Some(served.target) != first, served.port != 80);
    served.iter().min_by_key(rank).map(|served| served.target)
}

/// The name of the `Entrance` for a Service's port, or `None` if the Service selects no Deployment.
pub fn service_entrance(
    service: &Admitted,
    port: Option<u16>,
    lookup: &dyn Lookup,
) -> Option<Result<String, PlanError>> {
    let (key, spec) = (service.key(), service.spec::<ServiceSpec>());
    let (port, mut selected) = (port.unwrap_or(spec.usual_port()), None);
    for deployment in lookup.list(&DEPLOYMENT, Some(&key.namespace)) {
        let deployment_spec = deployment.spec::<DeploymentSpec>();
        if spec.selects(&deployment_spec.pod_labels()) {
            let ports = ports_of(&key.name, &spec, &deployment.key(), &deployment_spec);
            if let Some(served) = ports.into_iter().find(|served| served.port == port) {
                return Some(Ok(served.entrance));
            }
            selected.get_or_insert(deployment.key());
        }
    }
    let deployment = selected?;
    let why = match spec.ports().find(|(number, _)| *number == port) {
        Some((_, target)) => format!(
            "port {port} of {key} leads to the port {target:?}, which {deployment} does not have; events wait until it does"
        ),
        None => format!("{key} has no port {port}; events wait until it does"),
    };
    Some(Err(PlanError::Invalid(why)))
}

/// Whether the entrance is that of a core Service's port, and not that of a Route.
pub(crate) fn is_port_entrance(name: &str) -> bool {
    name.contains(':')
}

fn ports_of(
    name: &str,
    service: &ServiceSpec,
    key: &Key,
    deployment: &DeploymentSpec,
) -> Vec<ServedPort> {
    let declared = deployment.container_ports();
    let number = |target: &str| {
        let named = declared.iter().find(|(name, _)| *name == target);
        named.map(|(_, number)| *number).or(target.parse().ok())
    };
    let mut pairs: Vec<_> =
        service.ports().filter_map(|(port, target)| Some((port, number(&target)?))).collect();
    let lists_none = service.ports().next().is_none();
    if lists_none {
        pairs.push((80, declared.first().map_or(USUAL_PORT, |(_, number)| *number)));
    }
    // The name of a headless Service, or of one without ports, stands for the pod, so the pod's own
    // ports can be used too.
    if lists_none || service.is_headless() {
        let targets = pairs.clone().into_iter().map(|(_, target)| target);
        for pod_port in targets.chain(declared.iter().map(|(_, number)| *number)) {
            if !service.has_port(pod_port) && pairs.iter().all(|(port, _)| *port != pod_port) {
                pairs.push((pod_port, pod_port));
            }
        }
    }
    let served = |(port, target)| ServedPort {
        entrance: format!("{}.{}.deployment:{name}:{port}", key.name, key.namespace),
        port,
        target,
        is_usual: port == service.usual_port(),
    };
    pairs.into_iter().map(served).collect()
}
