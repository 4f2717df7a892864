//! `--kubernetes brokers`.

use rustix::process::Signal;
use serde_json::json;

use super::{at, gauge, leat_broker, renewals};
use crate::harness::*;

const KNATIVES: &str = "
---
{apiVersion: eventing.knative.dev/v1, kind: Broker, metadata: {name: theirs}}
---
{apiVersion: eventing.knative.dev/v1, kind: Trigger, metadata: {name: theirs}, spec: {broker: theirs, subscriber: {uri: 'http://a'}}}
---
{apiVersion: eventing.knative.dev/v1, kind: Trigger, metadata: {name: orphan}, spec: {broker: none, subscriber: {uri: 'http://a'}}}
---
{apiVersion: sources.knative.dev/v1, kind: PingSource, metadata: {name: theirs}, spec: {sink: {uri: 'http://a'}}}
";

#[tokio::test]
#[ignore = "needs Kubernetes"]
async fn it_serves_only_its_class_and_writes_nothing_while_idle() {
    let (cluster, sink) = (Kubernetes::start(&[]).await, Sink::accepting());
    cluster.apply(KNATIVES).await;
    let theirs =
        async || cluster.get("broker/theirs trigger/theirs trigger/orphan pingsource/theirs").await;
    let before = theirs().await;
    let replica = cluster.replica(&[]).await;
    // The Trigger comes first, when nothing says yet whose it is.
    cluster.apply(&trigger("all", &sink.at("/all"), "")).await;
    cluster.apply(&leat_broker()).await;

    let (broker, trigger) =
        (cluster.ready("broker/default").await, cluster.ready("trigger/all").await);
    assert_eq!(
        broker["status"]["address"]["url"],
        "http://leat.leat.svc.cluster.local/default/default"
    );
    assert_eq!(trigger["status"]["subscriberUri"], sink.at("/all"));
    assert_eq!(
        event(&replica.http, &at(&replica, &broker), 1, "t").send().await.unwrap().status(),
        202
    );
    sink.gets("/all", [1]).await;
    assert_has(
        &cluster.kubectl("get triggers").await.ok(),
        &["SUBSCRIBER_URI", &sink.at("/all"), "True"],
    );
    until("an Event", async || {
        cluster
            .kubectl("get events")
            .await
            .ok()
            .contains("Trigger default/all is ready")
            .then_some(())
    })
    .await;

    replica.condition("trigger/all", "SubscriberReachable", "True").await;
    let writes = async || {
        cluster.writes(|line| line.contains("knative.dev") || line.contains("leat.dev")).await
    };
    let settled = writes().await;
    renewals(&cluster, 3).await;
    assert_eq!(writes().await, settled);
    assert_eq!(theirs().await, before);

    cluster.kubectl("delete broker/default").await.ok();
    cluster.readiness("trigger/all", "False", "BrokerDoesNotExist").await;
    cluster.kubectl("delete trigger/all").await.ok();
    assert_eq!(replica.event(2, "t").send().await.unwrap().status(), 404);
}

#[tokio::test]
#[ignore = "needs Kubernetes"]
async fn nothing_invalid_routes_on_any_replica() {
    let (cluster, sink) = (Kubernetes::start(&[]).await, Sink::accepting());
    let filtered = |name: &str, filter: &str| {
        trigger(name, &sink.at(&format!("/{name}")), &format!("filters: [{filter}]"))
    };
    let mut replica = cluster.replica(&[]).await;
    let never =
        filtered("never", "{not: {cesql: 'type ='}}") + &filtered("typo", "{exakt: {type: other}}");
    cluster
        .apply(
            &(leat_broker()
                + &filtered("edited", "{exact: {type: wanted}}")
                + &filtered("all", "")
                + &never),
        )
        .await;
    cluster.ready("trigger/edited").await;
    cluster.apply(&filtered("edited", "{not: {cesql: 'type ='}}")).await;
    cluster.readiness("trigger/edited", "False", "last valid version stays in force").await;
    cluster.readiness("trigger/never", "False", "spec.filters[0].not.cesql").await;
    cluster.readiness("trigger/typo", "False", "exakt").await;
    let moved = trigger("all", &sink.at("/all"), "").replace("broker: default", "broker: other");
    assert_has(
        &cluster.kubectl_with("apply -f -", &moved).await.refused(),
        &["spec.broker", "cannot be changed in place"],
    );

    cluster
        .kubectl("annotate --overwrite broker/default eventing.knative.dev/broker.class=leat")
        .await
        .ok();
    cluster.readiness("broker/default", "False", "last valid version stays in force").await;

    // The second start is on a new disk, so only the cluster can tell what was valid.
    for (number, is_new) in [(0, false), (2, true)] {
        replica.stop(Signal::TERM).await.ok();
        if is_new {
            replica = cluster.replica(&[]).await;
        } else {
            replica.start_again().await;
        }
        replica.post([number], "other").await;
        replica.post([number + 1], "wanted").await;
        sink.gets("/all", [number, number + 1]).await;
        sink.gets("/edited", [number + 1]).await;
    }
    assert_eq!(sink.numbers("/edited"), [1, 3].into());
    assert!(sink.received("/never").is_empty() && sink.received("/typo").is_empty());
    cluster.apply(&(leat_broker() + &filtered("never", ""))).await;
    cluster.ready("trigger/never").await;
}

#[tokio::test]
#[ignore = "needs Kubernetes"]
async fn a_reference_follows_the_address_of_any_kind() {
    let (cluster, sink) = (Kubernetes::start(&[]).await, Sink::accepting());
    let replica = cluster.replica(&[]).await;
    let subscriber = "subscriber: {ref: {apiVersion: example.com/v1, kind: Inbox, name: mail}}";
    let to_service =
        "broker: default, subscriber: {ref: {apiVersion: v1, kind: Service, name: web}, uri: /in}";
    let triggers = [("mail", &*format!("broker: default, {subscriber}")), ("web", to_service)]
        .map(|(name, spec)| resource("eventing.knative.dev", "Trigger", name, spec));
    cluster.apply(&(leat_broker() + &triggers.concat())).await;
    cluster.readiness("trigger/mail", "False", "the cluster has no kind").await;
    cluster.readiness("trigger/web", "False", "Service default/web does not exist").await;
    replica.post([1], "t").await;
    cluster.kubectl("create service clusterip web --tcp=9000").await.ok();
    assert_eq!(
        cluster.ready("trigger/web").await["status"]["subscriberUri"],
        "http://web.default.svc:9000/in"
    );

    cluster.apply("
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata: {name: inboxes.example.com}
spec:
  group: example.com
  scope: Namespaced
  names: {kind: Inbox, plural: inboxes}
  versions: [{name: v1, served: true, storage: true, schema: {openAPIV3Schema: {type: object, x-kubernetes-preserve-unknown-fields: true}}}]
").await;
    cluster.readiness("trigger/mail", "False", "give Leat's service account that right").await;
    cluster.apply(&format!("
{{apiVersion: example.com/v1, kind: Inbox, metadata: {{name: mail}}, status: {{address: {{url: '{}'}}}}}}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata: {{name: inboxes, labels: {{duck.knative.dev/addressable: 'true'}}}}
rules: [{{apiGroups: [example.com], resources: [inboxes], verbs: [get, list, watch]}}]
", sink.at("/first")).replacen("\n", "---\n", 1)).await;
    sink.gets("/first", [1]).await;

    cluster
        .merge(
            "/apis/example.com/v1/namespaces/default/inboxes/mail",
            json!({"status": {"address": {"url": sink.at("/second")}}}),
        )
        .await;
    until("the new address", async || {
        (cluster.get("trigger/mail").await["status"]["subscriberUri"] == sink.at("/second"))
            .then_some(())
    })
    .await;
    replica.post([2], "t").await;
    sink.gets("/second", [2]).await;
}

#[tokio::test]
#[ignore = "needs Kubernetes"]
async fn events_flow_while_the_api_server_is_away_also_after_a_restart() {
    let (cluster, sink) = (Kubernetes::start(&[]).await, Sink::accepting());
    let mut replica = cluster.replica(&[]).await;
    let signed = with(&trigger("signed", &sink.at("/signed"), ""), &[("headers-secret", "key")]);
    cluster
        .apply(
            &(leat_broker()
                + &trigger("plain", &sink.at("/plain"), "")
                + &signed
                + &secret("key", "x-key: sesame-street")),
        )
        .await;
    cluster.ready("trigger/plain").await;
    cluster.ready("trigger/signed").await;

    cluster.api_server("kill").await;
    replica.post([1], "t").await;
    sink.gets("/signed", [1]).await;
    replica.process.logged("cannot follow the cluster").await;
    replica.crash_and_restart().await;
    replica.post([2], "t").await;
    sink.gets("/plain", [1, 2]).await;
    replica.process.logged("what needs these waits: Secret default/key").await;
    assert!(!gauge(&replica, "connected").await && !sink.numbers("/signed").contains(&2));
    let copy = std::fs::read(replica.path("leat-data/cluster/data.redb")).unwrap();
    assert!(!String::from_utf8_lossy(&copy).contains("c2VzYW1lLXN0cmVldA"), "a Secret is on disk");

    cluster.api_server("resume").await;
    sink.gets("/signed", [2]).await;
    cluster
        .apply(&(secret("key", "x-key: rotated") + &trigger("later", &sink.at("/later"), "")))
        .await;
    cluster.ready("trigger/later").await;
    until("the new Secret", async || {
        replica.post([3], "t").await;
        sink.received("/signed")
            .iter()
            .any(|received| received.header("x-key") == "rotated")
            .then_some(())
    })
    .await;
    assert!(sink.received("/signed").iter().all(|received| !received.header("x-key").is_empty()));
    sink.gets("/later", [3]).await;
    until("the gauge", async || gauge(&replica, "connected").await.then_some(())).await;
}

#[tokio::test]
#[ignore = "needs Kubernetes"]
async fn a_backlog_drains_on_request_and_goes_with_a_deletion_that_no_replica_saw() {
    let (cluster, mut sink) = (Kubernetes::start(&[]).await, Sink::down());
    let mut replica = cluster.replica(&[]).await;
    let patient = |name: &str| {
        trigger(name, &sink.at(&format!("/{name}")), "delivery: {retry: 9999, backoffMax: PT0.2S}")
    };
    let (drained, deleted) = (patient("drained"), patient("deleted"));
    cluster.apply(&(leat_broker() + &drained + &deleted)).await;
    cluster.ready("trigger/drained").await;
    cluster.ready("trigger/deleted").await;
    replica.post(0..20, "t").await;
    cluster.kubectl("annotate trigger/drained cluster.leat.dev/drain=true").await.ok();
    cluster.readiness("trigger/drained", "False", "Draining").await;
    replica.post([20], "t").await;

    replica.stop(Signal::KILL).await;
    cluster.kubectl("delete trigger/deleted --wait=false").await.ok();
    replica.start_again().await;
    cluster.gone("trigger/deleted").await;
    cluster.apply(&deleted).await;
    cluster.ready("trigger/deleted").await;
    sink.accept();
    replica.post([21], "t").await;
    cluster.gone("trigger/drained").await;
    sink.gets("/deleted", [21]).await;
    assert_eq!(
        (sink.numbers("/drained"), sink.numbers("/deleted")),
        ((0..20).collect(), [21].into())
    );

    cluster
        .kubectl(r#"patch trigger/deleted --type=merge -p {"spec":{"filters":[{"cesql":"=="}]}}"#)
        .await
        .ok();
    cluster.readiness("trigger/deleted", "False", "cesql").await;
    cluster.kubectl("annotate trigger/deleted cluster.leat.dev/drain=true").await.ok();
    cluster.gone("trigger/deleted").await;
}
