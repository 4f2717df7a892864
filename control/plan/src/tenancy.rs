//! What a resource in a cluster may not ask for. Its author has rights in one namespace, while Leat has them in all.

use leat_resources::kinds::BROKER;
use leat_resources::kinds::eventing::BrokerSpec;
use leat_resources::{Admitted, Object, Role, Served, knative_config};

use crate::{InCluster, PlanError, backends};

impl InCluster {
    pub fn check(&self, object: &Admitted) -> Result<(), PlanError> {
        let namespace = &object.metadata.namespace;
        if self.served == Served::Brokers && object.kind.has(Role::Channel) {
            return Err("Leat serves no Subscriptions here, so nothing would get its events; that takes --kubernetes eventing".into());
        }
        if let Some(config) =
            (object.kind == &BROKER).then(|| object.spec::<BrokerSpec>().config).flatten()
        {
            let knatives = knative_config::key("").namespace;
            let named = config.namespace_or(namespace);
            if named != namespace && named != knatives {
                return Err(format!("spec.config: must be in {namespace} or in {knatives}").into());
            }
        }
        self.check_names(namespace, backends::ALL.iter().flat_map(|plan| plan.chosen_names(object)))
    }
}

/// Returns the annotations that give a resource names which no other namespace's can have.
pub fn exclusive_names(object: &Object) -> Vec<(&'static str, String)> {
    backends::ALL.iter().filter_map(|plan| plan.exclusive_name(object)).collect()
}
