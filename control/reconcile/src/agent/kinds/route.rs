use std::collections::HashMap;
use std::sync::Arc;

use async_trait::async_trait;
use jiff::Timestamp;
use leat_channel::LogError;
use leat_plan::Address;
use leat_plan::serving::{RoutePlan, entrance_name, public_url};
use leat_resources::kinds::REVISION;
use leat_resources::kinds::serving::{REJECTED_REVISIONS, TrafficTarget, labels};
use leat_resources::serving_config::routes_by_tag_header;
use leat_resources::{Admitted, ConditionState, Key, Object, Status, Truth};
use leat_serving::{Entrance, Split, Tags};
use serde_json::json;

use crate::agent::Runtime;
use crate::conditions::{ROLLOUT_HEALTHY, TARGETS_HEALTHY};
use crate::context::Context;
use crate::reconciler::Agent;

pub(crate) struct Route(pub Arc<Runtime>);

#[async_trait]
impl Agent for Route {
    type Report = Status;

    async fn apply(&self, route: &Admitted, context: &Context) -> Status {
        let request_counts = |key: &Key| {
            self.0
                .serving
                .workload(&key.to_string())
                .map_or((0, 0), |workload| workload.request_counts())
        };
        let plan = RoutePlan::of(route, context, &request_counts, Timestamp::now());
        self.open(route, &plan.targets, context);
        // A rollout depends on time and on error counts, so it is looked at again and again.
        if plan.following.iter().any(|rollout| {
            !rollout.previous_revision_name.is_empty() && rollout.rolled_back.is_empty()
        }) {
            context.recheck_when(|| true);
        }

        let mut status = Status::default();
        let rolling = ConditionState::unknown(
            "RolloutInProgress",
            "traffic is moving to the latest Revision",
        );
        status.mark("AllTrafficAssigned", plan.assigned.clone());
        let ingress = if plan.targets.is_empty() {
            ConditionState::unknown("IngressNotConfigured", "it leads nowhere yet")
        } else {
            ConditionState::TRUE
        };
        status.mark("IngressReady", if plan.is_rolling_out { rolling } else { ingress });
        status
            .mark("CertificateProvisioned", ConditionState::new(Truth::True, "TLSNotEnabled", ""));
        let failures: Vec<_> = plan.failed.iter().map(|(_, why)| why.as_str()).collect();
        let rollback =
            plan.following.iter().map(|rollout| &rollout.rolled_back).find(|why| !why.is_empty());
        status.inform(
            TARGETS_HEALTHY,
            failures.first().map_or(ConditionState::TRUE, |_| {
                ConditionState::failed("RevisionFailed", failures.join("; "))
            }),
        );
        status.inform(
            ROLLOUT_HEALTHY,
            rollback.map_or(ConditionState::TRUE, |why| ConditionState::failed("RolledBack", why)),
        );

        let shown = |targets: Vec<TrafficTarget>| -> Vec<_> {
            let url = |tag: &str| {
                if tag.is_empty() { String::new() } else { self.url(route, tag, context) }
            };
            targets
                .into_iter()
                .map(|target| TrafficTarget { url: url(&target.tag), ..target })
                .collect()
        };
        let (effective, assigned) = (shown(plan.effective()), shown(plan.targets));
        let lists = [
            ("assignedTraffic", json!(assigned), effective != assigned),
            ("traffic", json!(effective), true),
            ("following", json!(plan.following), true),
            (REJECTED_REVISIONS, json!(plan.rejected), true),
        ];
        for (field, list, is_shown) in lists {
            status.fields.extend((is_shown && list != json!([])).then(|| (field.to_owned(), list)));
        }
        status.set("url", self.url(route, "", context));
        status.set("address", json!({"url": cluster_url(route, "")}));
        status
    }

    async fn clean_up(&self, deleted: &Object, _: &Context) -> Result<(), LogError> {
        self.0.serving.set_route(&deleted.key().to_string(), Vec::new());
        Ok(())
    }
}

impl Route {
    fn open(&self, route: &Object, targets: &[TrafficTarget], context: &Context) {
        let (serving, key) = (&self.0.serving, route.key());
        let workload = |target: &TrafficTarget| {
            serving
                .workload(&Key::new(&REVISION, &key.namespace, &target.revision_name).to_string())
        };
        let entrance = |tag: &str, split| Entrance {
            name: entrance_name(&key, tag),
            host: public_url(route, tag, context.resolver())
                .and_then(|url| url.host_str().map(str::to_owned)),
            is_tag: !tag.is_empty(),
            split,
        };
        let by_header = routes_by_tag_header(context);
        let split = |shares, tags| {
            Arc::new(Split { shares, port: None, tags: Some(tags).filter(|_| by_header) })
        };
        let tagged = targets.iter().filter(|target| !target.tag.is_empty()).map(|target| {
            let shares = workload(target).map(|only| (only, 100)).into_iter().collect();
            (target.tag.clone(), split(shares, Tags::Own(target.tag.clone())))
        });
        let tagged = HashMap::from_iter(tagged);
        let shares =
            targets.iter().filter_map(|target| Some((workload(target)?, target.percent))).collect();
        let main = entrance("", split(shares, Tags::Others(tagged.clone())));
        let tags = tagged.into_iter().map(|(tag, split)| entrance(&tag, split));
        serving.set_route(&key.to_string(), tags.chain([main]).collect());
    }

    fn url(&self, route: &Object, tag: &str, context: &Context) -> String {
        let elsewhere = self
            .0
            .settings
            .addresses
            .overridden(&route.metadata.namespace, route.label(labels::SERVICE));
        let url = elsewhere.cloned().or_else(|| public_url(route, tag, context.resolver()));
        let shown = |url| {
            Address::External { url, ca_certs: None, audience: None }
                .shown()
                .trim_end_matches('/')
                .to_owned()
        };
        url.map_or_else(|| cluster_url(route, tag), shown)
    }
}

fn cluster_url(route: &Object, tag: &str) -> String {
    format!("http://{}.svc.cluster.local", entrance_name(&route.key(), tag))
}
