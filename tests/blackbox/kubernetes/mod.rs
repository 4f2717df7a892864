//! Leat against a real API server, installed by its chart.

mod brokers;
mod chart;
mod eventing;
mod identity;
mod replicas;
mod sources;

use crate::harness::{Kubernetes, Server, annotated, broker, until};

fn leat_broker() -> String {
    annotated(&broker(""), "eventing.knative.dev/broker.class", "Leat")
}

fn in_namespace(manifests: &str, namespace: &str) -> String {
    manifests.replace("metadata: {", &format!("metadata: {{namespace: {namespace}, "))
}

/// The URL at which this replica has what the address in a status names.
fn at(replica: &Server, resource: &serde_json::Value) -> String {
    let url = resource["status"]["address"]["url"].as_str().unwrap();
    url.replace("leat.leat.svc.cluster.local", replica.address("events"))
}

async fn gauge(replica: &Server, name: &str) -> bool {
    replica
        .metrics()
        .await
        .lines()
        .any(|line| line.starts_with(&format!("leat_cluster_{name}")) && line.ends_with(" 1"))
}

/// Waits until the replicas have renewed their Leases that often, which is how a test lets time pass.
async fn renewals(cluster: &Kubernetes, count: u64) {
    let renewed = async || {
        cluster.writes(|line| line.contains(r#"resource="leases""#) && line.contains("PATCH")).await
    };
    let before = renewed().await;
    until("renewals", async || (renewed().await >= before + count).then_some(())).await;
}
