//! Two replicas in a cluster, whose edits go through the API server one resource at a time.

use reqwest::Method;
use rustix::process::Signal;
use serde_json::{Value, json};

use super::script::{Change, Step};
use super::topology::{Part, Topology, Way};
use crate::harness::*;

const DRAIN: &str = "cluster.leat.dev/drain";

pub struct InCluster {
    pub kubernetes: Kubernetes,
    pub second: Server,
}

/// Leaves out of a script what is promised only for one server: a PullSink's consumers would have to reach each replica.
pub fn adapted(mut script: Vec<Step>) -> Vec<Step> {
    let adapt =
        |part: &mut Part| part.way = if part.way == Way::Pulled { Way::Direct } else { part.way };
    for change in script.iter_mut().filter_map(Step::changes_mut).flatten() {
        match change {
            Change::AddHolder { parts, .. } => parts.iter_mut().for_each(adapt),
            Change::Add(_, _, part) => adapt(part),
            _ => {}
        }
    }
    script
}

/// A rename is two edits here, between which both names get the events. That keeps no order.
pub fn is_possible(change: &Change, topology: &Topology) -> bool {
    match change {
        Change::Rename(id) | Change::RenameBack(id) => {
            topology.parts().all(|(_, part)| part.id != *id || !part.controls.ordered)
        }
        _ => true,
    }
}

/// Has a resource look as it would in Leat's own store.
pub fn as_if_standalone(mut resource: Value) -> Value {
    if let Some(since) = resource["metadata"]["annotations"].get(DRAIN).cloned() {
        resource["metadata"]["deletionTimestamp"] = since;
    }
    resource
}

impl InCluster {
    /// Returns the first replica too, which gets the operations.
    pub async fn start(namespace: &str, secrets: &str, flags: &[&str]) -> (Self, Server) {
        let channel = flags[0].replace("--default-channel", "channel");
        let kubernetes = Kubernetes::start(&["serves=eventing", "replicas=2", &channel]).await;
        kubernetes.kubectl(&format!("create namespace {namespace}")).await.ok();
        kubernetes.kubectl_with(&format!("apply -n {namespace} -f -"), secrets).await.ok();
        let (first, second) = (
            kubernetes.replica_for(namespace, &flags[1..]).await,
            kubernetes.replica_for(namespace, &flags[1..]).await,
        );
        kubernetes.route_operations(&first).await;
        (Self { kubernetes, second }, first)
    }

    /// Makes an edit as a careful user would: what is new comes first, from the sinks up, and what goes is drained.
    pub async fn edit(&self, before: &[Value], after: &[Value]) {
        let is_feeder = |document: &&Value| {
            ["Broker", "Channel", "Sequence", "Parallel"]
                .iter()
                .any(|kind| document["spec"]["subscriber"]["ref"]["kind"] == *kind)
        };
        let (mut feeders, others): (Vec<_>, Vec<_>) =
            after.iter().filter(|document| !before.contains(document)).partition(is_feeder);
        for document in &others {
            self.put(document).await;
        }
        for document in others {
            self.settled(document, "True").await;
        }
        while let Some(document) = feeders.pop() {
            self.put(document).await;
            self.settled(document, "True").await;
        }
        let mut removed = Vec::from_iter(
            before.iter().filter(|old| after.iter().all(|new| path_of(new) != path_of(old))),
        );
        removed.sort_by_key(|document| {
            (
                !is_feeder(document),
                ["EventTransform", "EventPolicy"].contains(&document["kind"].as_str().unwrap()),
            )
        });
        let now = jiff::Timestamp::now();
        for document in removed {
            let request = self
                .kubernetes
                .api
                .request(Method::PATCH, &path_of(document))
                .header("content-type", "application/merge-patch+json");
            request
                .body(json!({"metadata": {"annotations": {DRAIN: now}}}).to_string())
                .send()
                .await
                .unwrap();
            self.settled(document, "Draining").await;
        }
    }

    /// Writes the resource as given, also over one that drains.
    pub async fn put(&self, document: &Value) {
        let (api, path) = (&self.kubernetes.api, path_of(document));
        until(&format!("{path} to be written"), async || {
            let (code, mut present) = api.call(Method::GET, &path, Value::Null).await;
            present["metadata"]["deletionTimestamp"].is_null().then_some(())?;
            let (code, _) = if code == 404 {
                api.call(Method::POST, path.rsplit_once('/').unwrap().0, document.clone()).await
            } else {
                (present["spec"], present["metadata"]["annotations"]) =
                    (document["spec"].clone(), document["metadata"]["annotations"].clone());
                api.call(Method::PUT, &path, present).await
            };
            (code < 300).then_some(())
        })
        .await;
    }

    /// Waits until Ready has that status or reason on every replica, or the resource has gone.
    async fn settled(&self, document: &Value, wanted: &str) {
        until(&format!("{} to be {wanted}", path_of(document)), async || {
            let (code, now) =
                self.kubernetes.api.call(Method::GET, &path_of(document), Value::Null).await;
            let conditions = || now["status"]["conditions"].as_array().into_iter().flatten();
            let has_it = conditions().any(|ready| {
                ready["type"] == "Ready" && (ready["status"] == wanted || ready["reason"] == wanted)
            });
            let is_everywhere =
                conditions().all(|condition| condition["type"] != "ReplicasCurrent");
            (code == 404
                || (has_it
                    && is_everywhere
                    && now["status"]["observedGeneration"] == now["metadata"]["generation"]))
                .then_some(())
        })
        .await;
    }

    /// Kills the leader, and with it the API server if asked to. The leader then starts again without that.
    pub async fn crash(&mut self, first: &mut Server, takes_api_server: bool) {
        let leader = if first.metrics().await.contains("leat_cluster_leader 1") {
            first
        } else {
            &mut self.second
        };
        leader.stop(Signal::KILL).await;
        if takes_api_server {
            self.kubernetes.api_server("kill").await;
        }
        leader.start_again().await;
    }
}

fn path_of(document: &Value) -> String {
    let [version, kind, namespace, name] =
        ["/apiVersion", "/kind", "/metadata/namespace", "/metadata/name"]
            .map(|field| document.pointer(field).unwrap().as_str().unwrap());
    let plural = format!("{}s", kind.to_lowercase()).replace("policys", "policies");
    format!("/apis/{version}/namespaces/{namespace}/{plural}/{name}")
}
