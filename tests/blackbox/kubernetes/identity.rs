//! Tokens, and what keeps namespaces apart.

use reqwest::Method;
use serde_json::json;

use super::{at, in_namespace, leat_broker};
use crate::harness::*;

fn policy(name: &str, spec: &str) -> String {
    resource("eventing.knative.dev", "EventPolicy", name, spec).replacen("/v1,", "/v1alpha1,", 1)
}

#[tokio::test]
#[ignore = "needs Kubernetes"]
async fn service_account_tokens_work_in_both_directions() {
    let (cluster, sink) = (Kubernetes::start(&["serves=eventing"]).await, Sink::accepting());
    let replica = cluster.replica(&[]).await;
    let with_audience = trigger("t", &sink.at("/"), "")
        .replace("subscriber: {", "subscriber: {audience: billing, ");
    cluster.kubectl("create serviceaccount shop").await.ok();
    cluster
        .apply(
            &(broker("")
                + &with_audience
                + &policy("p", "from: [{sub: 'system:serviceaccount:default:shop'}]")),
        )
        .await;
    cluster.ready("eventpolicy/p").await;
    let account = cluster.ready("trigger/t").await["status"]["auth"]["serviceAccountName"].take();
    let broker = cluster.ready("broker/default").await;
    let audience = broker["status"]["address"]["audience"].as_str();
    assert_eq!(audience, Some("eventing.knative.dev/broker/default/default"));

    let post = async |token: &str| {
        event(&replica.http, &at(&replica, &broker), 1, "t")
            .bearer_auth(token)
            .send()
            .await
            .unwrap()
            .status()
    };
    assert_eq!(post("none").await, 401);
    assert_eq!(post(&cluster.token("default", "shop", None).await).await, 401);
    assert_eq!(post(&cluster.token("default", "default", audience).await).await, 403);
    assert_eq!(post(&cluster.token("default", "shop", audience).await).await, 202);

    let token = sink.first("/").await.header("authorization").replace("Bearer ", "");
    let review = json!({"spec": {"token": token, "audiences": ["billing"]}});
    let (_, review) =
        cluster.api.call(Method::POST, "/apis/authentication.k8s.io/v1/tokenreviews", review).await;
    assert_eq!(
        review["status"]["user"]["username"],
        format!("system:serviceaccount:default:{}", account.as_str().unwrap())
    );
    cluster.kubectl("delete trigger/t eventpolicy/p").await.ok();
    cluster.gone(&format!("serviceaccount/{}", account.as_str().unwrap())).await;
    let answers = async |status: u16| {
        until(&format!("{status}"), async || (post("none").await == status).then_some(())).await
    };
    answers(202).await;

    // A policy that has never been valid must not leave open what it is meant to close.
    cluster.apply(&policy("broken", "from: [{sub: a}], filters: [{cesql: 'type ='}]")).await;
    cluster.readiness("eventpolicy/broken", "False", "Invalid").await;
    answers(503).await;
    cluster.kubectl("delete eventpolicy/broken").await.ok();
    answers(202).await;

    cluster.kubectl("create namespace knative-eventing").await.ok();
    cluster.kubectl("create configmap config-features -n knative-eventing --from-literal=authentication-oidc=enabled").await.ok();
    answers(401).await;
    assert_eq!(post(&cluster.token("default", "default", audience).await).await, 202);
    assert_eq!(post(&cluster.token("leat", "default", audience).await).await, 403);
}

#[tokio::test]
#[ignore = "needs Kubernetes"]
async fn an_author_reaches_nothing_of_another_namespace() {
    let (cluster, sink) = (
        Kubernetes::start(&["serves=eventing", "grants={default=orders-*}"]).await,
        Sink::accepting(),
    );
    // Knative would give this topic to the Broker `default` in `default-eu` too.
    cluster.apply(&broker("").replace("name: default}", "name: eu-default}")).await;
    let forged =
        json!({"status": {"annotations": {"default.topic": "knative-broker-default-eu-default"}}});
    cluster
        .merge("/apis/eventing.knative.dev/v1/namespaces/default/brokers/eu-default/status", forged)
        .await;
    let replica = cluster.replica(&[]).await;
    cluster.kubectl("create namespace bank").await.ok();
    cluster
        .apply(&in_namespace(
            &(broker("") + &trigger("t", &sink.at("/bank"), "") + &secret("key", "x-key: secret")),
            "bank",
        ))
        .await;
    cluster.ready("trigger/t -n bank").await;

    let source = |name: &str, spec: &str| {
        resource(
            "sources.knative.dev",
            "KafkaSource",
            name,
            &format!("{spec}, sink: {{uri: 'http://a'}}"),
        )
    };
    let named = |name: &str, manifest: String| {
        manifest.replace("name: default}", &format!("name: {name}}}"))
    };
    let to_bank = "broker: default, subscriber: {ref: {apiVersion: eventing.knative.dev/v1, kind: Broker, name: default, namespace: bank}}";
    let to_secret = "broker: default, subscriber: {ref: {apiVersion: v1, kind: Secret, name: key, namespace: bank}}";
    let copying = "stream: {config: {sources: [{name: PAYMENTS}]}}";
    let nats_channel = resource("messaging.knative.dev", "NatsJetStreamChannel", "copy", copying);
    let template = format!(
        "{{apiVersion: messaging.knative.dev/v1alpha1, kind: NatsJetStreamChannel, spec: {{{copying}}}}}"
    );
    let nats_broker = format!(
        "---\n{{apiVersion: v1, kind: ConfigMap, metadata: {{name: c}}, data: {{channel-template-spec: '{template}'}}}}\n"
    ) + &named(
        "copy",
        broker("config: {apiVersion: v1, kind: ConfigMap, name: c}"),
    );
    let cases = [
        (
            "broker/topic",
            named("topic", with(&broker(""), &[("kafka-topic", "knative-broker.bank.default")])),
            "--grant",
        ),
        (
            "broker/config",
            named(
                "config",
                broker("config: {apiVersion: v1, kind: ConfigMap, name: c, namespace: bank}"),
            ),
            "spec.config",
        ),
        (
            "trigger/group",
            with(&trigger("group", "http://a", ""), &[("kafka-group", "theirs")]),
            "--grant",
        ),
        ("kafkasource/usual", source("usual", "topics: [payments]"), "--grant default=payments"),
        (
            "kafkasource/named",
            source(
                "named",
                "topics: [knative-broker.bank.default], bootstrapServers: ['127.0.0.1:1']",
            ),
            "--grant",
        ),
        ("kafkasource/granted", source("granted", "topics: [orders-eu]"), "no Kafka is named"),
        (
            "natssource/feed",
            resource("leat.dev", "NatsSource", "feed", "stream: PAYMENTS, sink: {uri: 'http://a'}"),
            "--grant",
        ),
        ("natsjetstreamchannel/copy", nats_channel.replacen("/v1,", "/v1alpha1,", 1), "--grant"),
        ("broker/copy", nats_broker, "--grant"),
        (
            "trigger/secret",
            resource("eventing.knative.dev", "Trigger", "secret", to_secret),
            "only a Service has an address",
        ),
        (
            "trigger/headers",
            with(&trigger("headers", "http://a", ""), &[("headers-secret", "key")]),
            "Secret default/key does not exist",
        ),
        (
            "trigger/by-ref",
            resource("eventing.knative.dev", "Trigger", "by-ref", to_bank),
            "is in another namespace",
        ),
        (
            "trigger/by-uri",
            trigger("by-uri", "http://leat.leat.svc.cluster.local/bank/default", ""),
            "is in another namespace",
        ),
    ];
    cluster
        .apply(
            &(broker("")
                + &String::from_iter(cases.iter().map(|(_, manifest, _)| manifest.as_str()))),
        )
        .await;
    for (resource, _, cause) in &cases {
        cluster.readiness(resource, "False", cause).await;
    }
    // Knative's own roles let an author write the status.
    let forged =
        json!({"status": {"annotations": {"default.topic": "knative-broker.bank.default"}}});
    cluster
        .merge("/apis/eventing.knative.dev/v1/namespaces/default/brokers/topic/status", forged)
        .await;
    cluster
        .kubectl("patch broker/topic --type=merge -p {\"spec\":{\"delivery\":{\"retry\":1}}}")
        .await
        .ok();
    cluster.readiness("broker/topic", "False", "--grant").await;
    cluster
        .readiness(
            "broker/eu-default",
            "False",
            "--grant default=knative-broker-default-eu-default",
        )
        .await;

    replica.post([1], "t").await;
    assert!(sink.received("/bank").is_empty());
    cluster
        .kubectl("annotate broker/default -n bank leat.dev/trusted-namespaces=default")
        .await
        .ok();
    sink.gets("/bank", [1]).await;
}

#[tokio::test]
#[ignore = "needs Kubernetes"]
async fn the_operations_and_the_console_have_the_users_own_rights() {
    let cluster = Kubernetes::start(&[]).await;
    let (sink, mut replica) = (
        Sink::answering(|_| async { reqwest::StatusCode::BAD_REQUEST }),
        cluster.replica(&[]).await,
    );
    cluster.kubectl("create namespace bank").await.ok();
    let manifests = leat_broker() + &trigger("t", &sink.at("/"), "");
    cluster
        .apply(
            &(in_namespace(&manifests.replace("name: t}", "name: hidden}"), "bank") + &manifests),
        )
        .await;
    cluster.ready("trigger/t").await;
    cluster.ready("trigger/hidden -n bank").await;
    cluster.route_operations(&replica).await;
    replica.post([1], "t").await;
    replica.dead_lettered(1).await;
    assert_has(&replica.leat("status -A").await.ok(), &["trigger/t", "trigger/hidden"]);
    assert_has(&replica.apply(&leat_broker()).await.refused(), &["use kubectl"]);

    cluster.kubectl("create serviceaccount dev").await.ok();
    replica.env[1][0].1 = cluster.kubeconfig("default", "dev").await;
    assert_has(&replica.leat("status").await.refused(), &["forbidden", "inspections/proxy"]);
    cluster.kubectl("create rolebinding inspect --clusterrole=leat.leat.inspect --serviceaccount=default:dev").await.ok();
    let trace = until("the right", async || {
        Some(replica.leat("trace 1").await).filter(|output| output.status.success())
    })
    .await;
    assert_has(&trace.stdout, &["trigger/t", "dead"]);
    for words in [
        "status -n bank",
        "status -A",
        "dlq purge t --yes",
        "erase --id 1 --yes",
        "history hidden -n bank",
    ] {
        assert_has(&replica.leat(words).await.refused(), &["forbidden"]);
    }

    // Neither the body nor the path of an allowed request leads anywhere else.
    let token = cluster.token("default", "dev", None).await;
    let call = async |operation: &str, body: serde_json::Value| {
        let url = format!(
            "{}/apis/operations.leat.dev/v1/namespaces/default/inspections/{operation}/proxy",
            cluster.api.base
        );
        let response =
            cluster.api.http.post(url).bearer_auth(&token).json(&body).send().await.unwrap();
        (response.status().as_u16(), response.text().await.unwrap())
    };
    assert_eq!(call("status", json!({"namespace": "bank"})).await.0, 403);
    for operation in ["purge", "erase", "send", "backup"] {
        assert_eq!(call(operation, json!({})).await.0, 404);
    }
    for operation in ["status", "graph", "doctor", "dead-letters", "erasures"] {
        let (status, answer) = call(operation, json!({})).await;
        assert!(
            status == 200 && answer.contains(r#"{"result""#) && !answer.contains("hidden"),
            "{answer}"
        );
    }
    let unsigned = reqwest::Client::builder()
        .no_proxy()
        .tls_danger_accept_invalid_certs(true)
        .build()
        .unwrap();
    assert!(
        unsigned
            .get(format!("https://{}/apis/operations.leat.dev/v1", replica.address("api")))
            .send()
            .await
            .is_err()
    );

    let console = Process::spawn(&mut replica.client_command("console"));
    console.printed("#token=").await;
    let link = console.stdout();
    let (page, session) = link.trim().split_once("#token=").unwrap();
    assert_has(&replica.http.get(page).send().await.unwrap().text().await.unwrap(), &["<title>"]);
    let status = || replica.http.post(format!("{page}leat/v1/status")).json(&json!({}));
    assert_eq!(status().send().await.unwrap().status(), 401);
    let shown = status().bearer_auth(session).send().await.unwrap().text().await.unwrap();
    assert!(shown.contains("trigger/t") && !shown.contains("hidden"), "{shown}");

    cluster
        .kubectl("create rolebinding edit --clusterrole=edit --serviceaccount=default:dev")
        .await
        .ok();
    until("the right", async || {
        replica.leat("dlq purge t --yes").await.status.success().then_some(())
    })
    .await;
    for words in ["erase --id 1 --yes -n bank", "erase --id 1 --yes -A"] {
        assert_has(&replica.leat(words).await.refused(), &["forbidden"]);
    }
    assert_has(&replica.leat("erase --id 1 --yes").await.ok(), &["erased 1 event(s)"]);
    let widened = trigger("t", &sink.at("/"), "filters: [{exact: {type: u}}]");
    replica.post([2], "t").await;
    assert_has(
        &run(&mut replica.client_command("diff -f -"), &widened).await.ok(),
        &["trigger/t would lose 1"],
    );
    assert_has(&replica.leat("pause t").await.ok(), &["trigger/t paused"]);
}
