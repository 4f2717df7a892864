//! A Service creates a Configuration and a Route, and reports the state of both. It never acts on
//! their failures.

use std::sync::Arc;

use async_trait::async_trait;
use leat_resources::kinds::{CONFIGURATION, KNATIVE_SERVICE, ROUTE};
use leat_resources::{ConditionState, Key, Kind, Object, Status};

use super::route::{ROLLOUT_HEALTHY, TARGETS_HEALTHY};
use crate::plan::serving::following_of;
use crate::plan::{Lookup, children_of};
use crate::reconcile::{ReconcileContext, Reconciler};
use crate::store::StoreError;

const ROUTES_READY: &str = "RoutesReady";

pub(in super::super) struct Service;

#[async_trait]
impl Reconciler for Service {
    fn kind(&self) -> &'static Kind {
        &KNATIVE_SERVICE
    }

    async fn reconcile(&self, service: &Arc<Object>, context: &ReconcileContext) -> Status {
        let made = context.cluster.set_children(service.clone(), children_of(service)).await;
        let made = context.condition_or_retry(
            &made,
            if matches!(made, Err(StoreError::Refused(_))) { "NotOwned" } else { "CannotCreate" },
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
