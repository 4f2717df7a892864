use leat_channel::{ChannelSpec, LeaseSpec};
use leat_resources::kinds::{BROKER, TRIGGER};
use leat_resources::{Admitted, Backend, ConditionState, Object, Status, settings};

use crate::ChosenName;
use crate::{PlanError, Resolver};

/// Plans the resources that are on one backend. The defaults suit a backend that lives in the
/// process.
pub trait BackendPlan: Sync {
    fn backend(&self) -> &'static Backend;

    /// Says where the events of a Broker, a channel, a sink or a source are.
    fn channel(&self, owner: &Admitted, resolver: Resolver<'_>) -> Result<ChannelSpec, PlanError>;

    /// Says where the outbox of that name is, on the backend's default server.
    fn outbox(
        &self,
        _name: &str,
        source: &Admitted,
        resolver: Resolver<'_>,
    ) -> Result<ChannelSpec, PlanError> {
        self.channel(source, resolver)
    }

    /// The name under which all replicas know a subscriber on the backend's server.
    fn group(&self, _subscriber: &Object) -> Option<String> {
        None
    }

    /// Plans a lease for the replicas that use `channel`, or with `None` for those that use the
    /// backend's default server. The result is `None` if the backend has no leases.
    fn lease(
        &self,
        _name: &str,
        _channel: Option<&Admitted>,
        _resolver: Resolver<'_>,
    ) -> Option<Result<LeaseSpec, PlanError>> {
        None
    }

    /// The names on the backend's server that the author of a resource, of whichever kind, has chosen.
    fn chosen_names(&self, _object: &Admitted) -> Vec<ChosenName> {
        Vec::new()
    }

    /// An annotation that gives a resource another name on the server, if its usual one could be that of a
    /// resource in another namespace.
    fn exclusive_name(&self, _object: &Object) -> Option<(&'static str, String)> {
        None
    }

    /// The Secrets in Knative's namespace whose absence means a default.
    fn default_secrets(&self) -> &'static [&'static str] {
        &[]
    }

    /// The hosts in `knative-eventing` at which Knative's extension for this backend takes events,
    /// each with the prefix of the same paths in Leat.
    fn ingress_hosts(&self) -> &'static [(&'static str, &'static str)] {
        &[]
    }

    /// The reason in the conditions of a resource whose channel cannot be opened.
    fn failure_reason(&self) -> &'static str {
        "ChannelFailure"
    }

    /// Adds what Knative has in the status of a Broker or a channel on this backend.
    fn report_channel(
        &self,
        status: &mut Status,
        owner: &Admitted,
        open: &ConditionState,
        _resolver: Resolver<'_>,
    ) {
        let conditions = match owner.kind == &BROKER {
            true => ["TriggerChannelReady", "IngressReady", "FilterReady"],
            false => ["ServiceReady", "EndpointsReady", "ChannelServiceReady"],
        };
        conditions.into_iter().for_each(|condition| status.mark(condition, open.clone()));
    }

    /// Adds to the status of a Trigger or a Subscription on this backend.
    fn report_subscriber(&self, status: &mut Status, subscriber: &Admitted) {
        // In an exported manifest, this annotation shows that the uid is not the name of a consumer
        // group.
        if subscriber.kind != &TRIGGER {
            status.annotate(settings::CHANNEL.name, self.backend().name);
        }
    }
}
