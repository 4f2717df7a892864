//! `--kubernetes eventing`: the kinds that have children.

use base64::prelude::{BASE64_STANDARD, Engine};
use serde_json::{Value, json};

use super::{at, renewals};
use crate::harness::*;

const TO_BROKER: &str =
    "sink: {ref: {apiVersion: eventing.knative.dev/v1, kind: Broker, name: default}}";
const ADDRESS: &str = "http://leat.leat.svc.cluster.local/default/default";
/// It has fields that Leat's own runtime would refuse.
const POD: &str = "serviceAccountName: default, nodeSelector: {disk: fast}, containers: [{name: app, image: app}]";

#[tokio::test]
#[ignore = "needs Kubernetes"]
async fn a_flow_is_made_of_children_and_loses_nothing_when_a_step_is_removed() {
    let cluster = Kubernetes::start(&["serves=eventing"]).await;
    let replica = cluster.replica(&[]).await;
    let echo = |received: Received| async move {
        let headers = [
            ("ce-specversion", "1.0".to_owned()),
            ("ce-id", received.header("ce-id").into()),
            ("ce-source", "/step".into()),
            ("ce-type", "t".into()),
        ];
        (headers, "")
    };
    let (steps, mut slow, end) = (Sink::answering(echo), Sink::down(), Sink::accepting());
    let sequence = |urls: &[String]| {
        let steps = urls
            .iter()
            .map(|url| format!("{{uri: '{url}', delivery: {{retry: 9999, backoffMax: PT0.2S}}}}"));
        resource(
            "flows.knative.dev",
            "Sequence",
            "s",
            &format!(
                "steps: [{}], reply: {{uri: '{}'}}",
                Vec::from_iter(steps).join(", "),
                end.at("/end")
            ),
        )
    };
    cluster.apply(&sequence(&[steps.at("/a"), slow.at("/b"), steps.at("/c")])).await;
    let url = at(&replica, &cluster.ready("sequence/s").await);
    let post = async |number: u32| {
        assert_eq!(event(&replica.http, &url, number, "t").send().await.unwrap().status(), 202)
    };
    post(1).await;
    steps.gets("/a", [1]).await;
    until("the event to wait for b", async || {
        (replica.metric("backlog_events", &["kn-sequence-1"]).await == 1.0).then_some(())
    })
    .await;

    cluster.apply(&sequence(&[steps.at("/a"), steps.at("/c")])).await;
    cluster.ready("sequence/s").await;
    post(2).await;
    end.gets("/end", [2]).await;
    slow.answer(echo);
    end.gets("/end", [1]).await;
    cluster.gone("subscription/s-kn-sequence-1").await;
    cluster.gone("sledchannel/s-kn-sequence-1").await;
    assert_eq!(slow.numbers("/b"), [1].into());

    // A channel has the host name that it has on Knative.
    let service = cluster.field("service/s-kn-sequence-0-kn-channel", "/spec/externalName").await;
    assert_eq!(service, "leat.leat.svc.cluster.local");
    let by_name = event(&replica.http, &format!("http://{}/", replica.address("events")), 3, "t");
    assert_eq!(
        by_name
            .header("host", "s-kn-sequence-0-kn-channel.default.svc.cluster.local")
            .send()
            .await
            .unwrap()
            .status(),
        202
    );
    end.gets("/end", [3]).await;

    cluster.kubectl("delete sequence/s").await.ok();
    until("its parts to go", async || {
        (cluster.get("subscriptions,sledchannels").await["items"].get(0).is_none()).then_some(())
    })
    .await;
}

#[tokio::test]
#[ignore = "needs Kubernetes"]
async fn kubernetes_runs_the_pods_of_sources_and_bindings() {
    let cluster = Kubernetes::start(&["serves=eventing"]).await;
    let replica = cluster.replica(&[]).await;
    let deployment = |name: &str| {
        let spec = format!(
            "selector: {{matchLabels: {{app: a}}}}, template: {{metadata: {{labels: {{app: a}}}}, spec: {{{POD}}}}}"
        );
        resource("apps", "Deployment", name, &spec).replacen(
            "metadata: {",
            "metadata: {labels: {sends: events}, ",
            1,
        )
    };
    let source = resource(
        "sources.knative.dev",
        "ContainerSource",
        "c",
        &format!("template: {{spec: {{{POD}}}}}, {TO_BROKER}"),
    );
    let subject = "subject: {apiVersion: apps/v1, kind: Deployment, selector: {matchLabels: {sends: events}}}";
    let binding = resource(
        "sources.knative.dev",
        "SinkBinding",
        "b",
        &format!("{subject}, ceOverrides: {{extensions: {{team: shop}}}}, {TO_BROKER}"),
    );
    cluster.apply(&(broker("") + &deployment("early") + &source + &binding)).await;
    cluster.ready("sinkbinding/b").await;
    cluster.apply(&deployment("late")).await;

    const ENV: &str = "/spec/template/spec/containers/0/env";
    let bound = json!([{"name": "K_SINK", "value": ADDRESS}, {"name": "K_CE_OVERRIDES", "value": r#"{"extensions":{"team":"shop"}}"#}]);
    assert_eq!(cluster.field("deployment/early", ENV).await, bound);
    assert_eq!(cluster.field("deployment/late", ENV).await, bound);
    assert_eq!(cluster.field("deployment/c-deployment", ENV).await[0], bound[0]);
    assert_eq!(
        cluster.field("deployment/c-deployment", "/spec/template/spec/nodeSelector").await,
        json!({"disk": "fast"})
    );
    cluster.readiness("containersource/c", "False", "MinimumReplicasUnavailable").await;
    let children =
        std::fs::read_dir(format!("/proc/{}/task", replica.process.id().as_raw_pid())).unwrap();
    assert!(
        children
            .filter_map(|task| std::fs::read_to_string(task.unwrap().path().join("children")).ok())
            .all(|all| all.is_empty())
    );

    renewals(&cluster, 1).await;
    let writes = async || {
        cluster
            .writes(|line| {
                line.contains("knative.dev")
                    || line.contains(r#"resource="deployments",scope="resource",subresource="""#)
            })
            .await
    };
    let settled = writes().await;
    renewals(&cluster, 2).await;
    assert_eq!(writes().await, settled);

    cluster.kubectl("delete sinkbinding/b containersource/c").await.ok();
    assert_eq!(cluster.get("deployment/early").await.pointer(ENV), None);
    cluster.gone("deployment/c-deployment").await;
}

#[tokio::test]
#[ignore = "needs Kubernetes"]
async fn a_job_sink_makes_a_job_for_each_event_and_keeps_the_event_until_that_has_ended() {
    let cluster = Kubernetes::start(&["serves=eventing"]).await;
    let mut replica = cluster.replica(&[]).await;
    let job = format!("job: {{spec: {{backoffLimit: 0, template: {{spec: {{{POD}}}}}}}}}");
    cluster
        .apply(&resource("sinks.knative.dev", "JobSink", "work", &job).replace("/v1", "/v1alpha1"))
        .await;
    let url = at(&replica, &cluster.ready("jobsink/work").await);
    assert_eq!(event(&replica.http, &url, 7, "t").send().await.unwrap().status(), 202);

    let pod_of = async |cluster: &Kubernetes, other: &Value| {
        until("a pod", async || {
            cluster.get("pods").await["items"]
                .as_array()?
                .iter()
                .find(|pod| pod["metadata"]["uid"] != other["metadata"]["uid"])
                .cloned()
        })
        .await
    };
    let end = async |pod: &Value, phase: &str| {
        let path = format!(
            "/api/v1/namespaces/default/pods/{}/status",
            pod["metadata"]["name"].as_str().unwrap()
        );
        cluster.merge(&path, json!({"status": {"phase": phase}})).await;
    };
    let event_of = async |pod: &Value| {
        let volume = pod["spec"]["volumes"]
            .as_array()
            .unwrap()
            .iter()
            .find(|volume| volume["name"] == "jobsink-event")
            .unwrap();
        let data = cluster
            .field(
                &format!("secret/{}", volume["secret"]["secretName"].as_str().unwrap()),
                "/data/event",
            )
            .await;
        serde_json::from_slice::<Value>(&BASE64_STANDARD.decode(data.as_str().unwrap()).unwrap())
            .unwrap()
    };
    let first = pod_of(&cluster, &Value::Null).await;
    assert_eq!(event_of(&first).await["id"], "7");
    assert_eq!(
        first["spec"]["containers"][0]["env"][0],
        json!({"name": "K_EVENT_PATH", "value": "/etc/jobsink-event"})
    );

    replica.crash_and_restart().await;
    cluster.route_operations(&replica).await;
    end(&first, "Failed").await;
    assert_eq!(replica.dead_lettered(1).await[0]["id"], "7");
    assert_eq!(cluster.get("jobs").await["items"].as_array().unwrap().len(), 1);

    let mut redrive = Process::spawn(&mut replica.client_command("dlq redrive jobsink/work"));
    let second = pod_of(&cluster, &first).await;
    assert_eq!(event_of(&second).await["id"], "7");
    end(&second, "Succeeded").await;
    redrive.wait().await.ok();
    assert_eq!(replica.dead_letters().await, [Value::Null; 0]);
}

#[tokio::test]
#[ignore = "needs Kubernetes"]
async fn what_knative_has_left_keeps_its_consumer_group_and_can_be_deleted() {
    let cluster = Kubernetes::start(&["serves=eventing"]).await;
    let kafka = annotated(&broker(""), "eventing.knative.dev/broker.class", "Kafka");
    let left = trigger("t", "http://a", "")
        .replace("metadata: {", "metadata: {finalizers: [kafka.triggers.eventing.knative.dev], ");
    cluster.apply(&(kafka + &left)).await;
    let status = json!({"status": {"annotations": {"group.id": "knative-trigger-default-t"}}});
    cluster
        .merge("/apis/eventing.knative.dev/v1/namespaces/default/triggers/t/status", status)
        .await;

    let _replica = cluster.replica(&[]).await;
    let trigger = cluster.readiness("trigger/t", "False", "no Kafka is named").await;
    assert_eq!(trigger["status"]["annotations"]["group.id"], "knative-trigger-default-t");
    cluster.kubectl("delete trigger/t --timeout=80s").await.ok();
}

#[tokio::test]
#[ignore = "needs Kubernetes"]
async fn knatives_installed_defaults_put_no_events_in_memory() {
    let cluster = Kubernetes::start(&["serves=eventing"]).await;
    let memory = "{apiVersion: messaging.knative.dev/v1, kind: InMemoryChannel}";
    let config_map = |name: &str, entry: &str| {
        format!(
            "---\n{{apiVersion: v1, kind: ConfigMap, metadata: {{name: {name}, namespace: knative-eventing}}, data: {{{entry}}}}}\n"
        )
    };
    cluster.kubectl("create namespace knative-eventing").await.ok();
    cluster.apply(&[
config_map("config-br-default-channel", &format!("channel-template-spec: '{memory}'")),
config_map("default-ch-webhook", &format!("default-ch-config: '{{clusterDefault: {memory}}}'")),
broker("config: {apiVersion: v1, kind: ConfigMap, name: config-br-default-channel, namespace: knative-eventing}"),
resource("messaging.knative.dev", "Channel", "plain", ""),
resource("messaging.knative.dev", "Channel", "left", &format!("channelTemplate: {memory}")),
].concat()).await;
    let replica = cluster.replica(&[]).await;
    assert_eq!(
        cluster.ready("broker/default").await["status"]["annotations"]["leat.dev/channel"],
        "sled"
    );
    cluster.ready("sledchannel/plain").await;
    assert_eq!(
        cluster.ready("inmemorychannel/left").await["status"]["annotations"]["leat.dev/channel"],
        "sled"
    );

    cluster.route_operations(&replica).await;
    cluster.apply(&trigger("t", "http://a", "").replace("broker: default", "broker: none")).await;
    until("its Event", async || {
        replica.leat("describe trigger/t").await.ok().contains("Events:\n").then_some(())
    })
    .await;
    assert_has(&replica.diagnosed("trigger/t").await, &["`leat describe trigger/t --cluster`"]);
}
