//! ApiServerSource on a real cluster.

use rustix::process::Signal;

use crate::harness::*;

const RIGHTS: &str = "
---
{apiVersion: rbac.authorization.k8s.io/v1, kind: Role, metadata: {name: r}, rules: [{apiGroups: [''], resources: [configmaps], verbs: [get, list, watch]}]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata: {name: r}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: r}
subjects: [{kind: ServiceAccount, name: watcher, namespace: default}]
";

#[tokio::test]
#[ignore = "needs Kubernetes and NATS"]
async fn an_api_server_source_has_only_its_accounts_rights_and_resumes_on_another_replica() {
    let (cluster, sink) =
        (Kubernetes::start(&["serves=eventing", "channel=nats"]).await, Sink::accepting());
    let nats = Streams::Nats.shared();
    let flags =
        [&*nats.flags()[1], &format!("--installation={}", nats.namespace)].map(str::to_owned);
    let flags = flags.each_ref().map(String::as_str);
    let mut replica = cluster.replica(&flags).await;
    cluster.kubectl("create serviceaccount watcher").await.ok();
    let spec = format!(
        "serviceAccountName: watcher, mode: Resource, resources: [{{apiVersion: v1, kind: ConfigMap}}], sink: {{uri: '{}'}}",
        sink.at("/")
    );
    cluster.kubectl("create configmap before").await.ok();
    cluster.apply(&resource("sources.knative.dev", "ApiServerSource", "changes", &spec)).await;
    // Leat itself may read ConfigMaps.
    cluster
        .readiness("apiserversource/changes", "False", "system:serviceaccount:default:watcher")
        .await;
    cluster.apply(RIGHTS).await;
    cluster.ready("apiserversource/changes").await;

    let told = || {
        let change = |received: &Received| {
            format!(
                "{} {}",
                received.header("ce-type").rsplit('.').next().unwrap(),
                received.header("ce-name")
            )
        };
        let mut all = Vec::from_iter(
            sink.received("/")
                .iter()
                .map(|received| (received.header("ce-id").to_owned(), change(received))),
        );
        let mut seen = std::collections::HashSet::new();
        all.retain(|(id, _)| seen.insert(id.clone()));
        Vec::from_iter(all.into_iter().map(|(_, change)| change))
    };
    let tells = async |expected: &[&str]| {
        until(&format!("{expected:?}"), async || (told().len() >= expected.len()).then_some(()))
            .await;
        assert_eq!(told(), expected);
    };
    cluster.kubectl("create configmap a --from-literal=k=v").await.ok();
    tells(&["add a"]).await;
    assert_eq!(sink.first("/").await.json()["data"]["k"], "v");

    replica.stop(Signal::TERM).await.ok();
    for words in ["label configmap/a x=y", "delete configmap/a", "create configmap b"] {
        cluster.kubectl(words).await.ok();
    }
    let mut replica = cluster.replica(&flags).await;
    tells(&["add a", "update a", "delete a", "add b"]).await;

    // An API server that has restarted no longer has the changes, so only what is left of them can be told.
    replica.stop(Signal::TERM).await.ok();
    for words in ["label configmap/before x=y", "delete configmap/b"] {
        cluster.kubectl(words).await.ok();
    }
    cluster.api_server("kill").await;
    cluster.api_server("resume").await;
    replica.start_again().await;
    tells(&["add a", "update a", "delete a", "add b", "update before"]).await;
    replica.condition("apiserversource/changes", "NoEventLost", "False").await;
    cluster.route_operations(&replica).await;
    replica.diagnosed("deletions may be untold").await;
}
