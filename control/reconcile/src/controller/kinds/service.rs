//! A Service creates a Configuration and a Route, and reports the state of both. It never acts on
//! their failures.

use async_trait::async_trait;
use leat_cluster::{WriteError, Writer};
use leat_plan::children_of;
use leat_plan::serving::following_of;
use leat_resources::kinds::{CONFIGURATION, ROUTE};
use leat_resources::{Admitted, ConditionState, Key, Lookup, Status};

use crate::conditions::{ROLLOUT_HEALTHY, TARGETS_HEALTHY};
use crate::context::Context;
use crate::controller::children::set_children;
use crate::reconciler::Controller;

const ROUTES_READY: &str = "RoutesReady";

pub(crate) struct Service;

#[async_trait]
impl Controller for Service {
    type Report = ();

    async fn reconcile(
        &self,
        service: &Admitted,
        (): (),
        context: &Context,
        writer: &dyn Writer,
    ) -> Status {
        let made =
            set_children(service, (children_of(service), Vec::new()), &context.cache, writer).await;
        let made = context.condition_or_retry(
            &made,
            if matches!(made, Err(WriteError::NotOwned(_))) { "NotOwned" } else { "CannotCreate" },
        );
        let [configuration, route] = [&CONFIGURATION, &ROUTE].map(|kind| {
            let key = Key::new(kind, &service.metadata.namespace, &service.metadata.name);
            context.get(&key).filter(|child| child.is_owned_by(service))
        });
        let mut status = Status::default();
        for (condition, child) in [("ConfigurationsReady", &configuration), (ROUTES_READY, &route)]
        {
            let current = child
                .as_ref()
                .filter(|child| child.status.observed_generation == child.metadata.generation);
            let waiting = || ConditionState::unknown("OutOfDate", "the change is being applied");
            let ready =
                current.and_then(|child| child.status.ready().cloned()).unwrap_or_else(waiting);
            status.mark(condition, if made.is_true() { ready } else { made.clone() });
            status.fields.extend(child.iter().flat_map(|child| child.status.fields.clone()));
        }
        status.fields.remove("following");
        let Some(route) = route else { return status };
        let latest = status.text("latestReadyRevisionName");
        let is_behind = following_of(&route)
            .iter()
            .any(|rollout| rollout.is_of_latest() && rollout.revision_name != latest);
        match route.status.condition_state(ROLLOUT_HEALTHY) {
            _ if !status.condition_state(ROUTES_READY).is_some_and(ConditionState::is_true) => {}
            _ if is_behind => status.mark(
                ROUTES_READY,
                ConditionState::unknown("TrafficNotMigrated", "traffic is yet to move"),
            ),
            // A rollback makes the Service not Ready, so that whoever waits for a deploy does not
            // take it for success.
            Some(rollback) if !rollback.is_true() => status.mark(ROUTES_READY, rollback.clone()),
            _ => {}
        }
        if let Some(targets) = route.status.condition_state(TARGETS_HEALTHY) {
            status.inform(TARGETS_HEALTHY, targets.clone());
        }
        status
    }
}
