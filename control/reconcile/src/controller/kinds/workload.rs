//! A Revision's or a Deployment's instances are shown as Pods, so that kubectl can list them and
//! read their output.

use async_trait::async_trait;
use leat_cluster::{Cache, Write, Writer};
use leat_plan::serving::Routing;
use leat_resources::kinds::POD;
use leat_resources::kinds::serving::labels;
use leat_resources::{Admitted, Lookup, Object, Status, now};

use crate::context::Context;
use crate::reconciler::Controller;
use crate::reports::WorkloadReport;

pub(crate) struct Workload;

#[async_trait]
impl Controller for Workload {
    type Report = WorkloadReport;

    async fn reconcile(
        &self,
        owner: &Admitted,
        WorkloadReport { status, pods, routing }: WorkloadReport,
        context: &Context,
        writer: &dyn Writer,
    ) -> Status {
        let mut writes = pods.map(|pods| set_pods(owner, pods, &context.cache)).unwrap_or_default();
        writes.extend(routing.and_then(|routing| set_routing_state(owner, &routing)));
        if writer.write(writes).await.is_err() {
            context.retry();
        }
        status
    }
}

fn set_pods(owner: &Admitted, pods: Vec<Object>, cache: &Cache) -> Vec<Write> {
    let mut gone = cache.children(owner);
    gone.retain(|child| child.kind == &POD && pods.iter().all(|pod| pod.key() != child.key()));
    let show = |mut pod: Object| {
        let previous = cache.get(&pod.key()).map(|previous| previous.status.clone());
        pod.status.finalize(None, &previous.unwrap_or_default(), now());
        Write::Pod { owner: owner.object().clone(), pod }
    };
    let deletions = gone.iter().map(|pod| Write::Delete(pod.object().clone()));
    deletions.chain(pods.into_iter().map(show)).collect()
}

/// Sets the label and annotations with which Knative says whether a Revision is in use.
fn set_routing_state(revision: &Admitted, routing: &Routing) -> Option<Write> {
    let state = match (routing.routes.is_empty(), routing.is_pending) {
        (false, _) => "active",
        (true, true) => "pending",
        (true, false) => "reserve",
    };
    let (routes, has_changed) =
        (routing.routes.join(","), revision.label(labels::ROUTING_STATE) != state);
    if !has_changed && revision.annotation(labels::ROUTES).unwrap_or_default() == routes {
        return None;
    }
    let mut annotations = vec![(labels::ROUTES, routes)];
    annotations.extend(has_changed.then(|| (labels::ROUTING_STATE_MODIFIED, now().to_string())));
    let labels = vec![(labels::ROUTING_STATE, state.to_owned())];
    Some(Write::Metadata { object: revision.object().clone(), labels, annotations })
}
