use super::*;

/// What a program can call: a private Service at zero, a Deployment, a Broker and a channel.
pub fn callees(sink: &Sink) -> String {
    let private = App { scaling: &["initial-scale=0"], ..App::default() }.service().replacen(
        "name: app",
        "name: back, namespace: NS, labels: {networking.knative.dev/visibility: cluster-local}",
        1,
    );
    let autoscaler = "---\n{apiVersion: v1, kind: ConfigMap, metadata: {name: config-autoscaler, namespace: knative-serving}, data: {allow-zero-initial-scale: 'true'}}\n";
    [
        autoscaler.to_owned(),
        private.replace("NS", "default"),
        private.replace("NS", "other").replace("back", "far"),
        deployment_with_service("fixed", App::default(), "{port: 7100, targetPort: 8080}"),
        broker(""),
        trigger("t", &sink.at("/"), ""),
        resource("messaging.knative.dev", "Channel", "c", ""),
    ]
    .concat()
}

pub async fn calls_each(server: &Server, sink: &Sink) {
    for resource in ["ksvc/app", "ksvc/back", "deployment/fixed", "channel/c"] {
        server.ready(resource).await;
    }
    for (host, revision) in [
        ("back", "back-00001".into()),
        ("back.default", "back-00001".into()),
        ("BACK.default.svc", "back-00001".into()),
        ("back.default.svc.cluster.local", "back-00001".into()),
        ("far.other", "far-00001".into()),
        ("fixed:7100", Value::Null),
    ] {
        let answer = server
            .request("app", &format!("/call?http://{host}/"))
            .send()
            .await
            .unwrap()
            .text()
            .await
            .unwrap();
        let described: Value =
            serde_json::from_str(&answer).unwrap_or_else(|_| panic!("{host}: {answer}"));
        assert_eq!(described["env"]["K_REVISION"], revision, "{host}");
    }
    for (url, status) in [
        ("broker-ingress.knative-eventing.svc.cluster.local/default/default", 202),
        ("c-kn-channel", 202),
        ("fixed.default.svc.cluster.local:7101", 502),
    ] {
        assert_eq!(server.status_of("app", &format!("/call?http://{url}")).await, status, "{url}");
    }
    sink.gets("/", [7]).await;
}

#[tokio::test]
async fn a_local_process_reaches_cluster_names_through_a_proxy_that_only_it_can_use() {
    let sink = Sink::accepting();
    let server = Server::start(&(App::default().service() + &callees(&sink))).await;
    calls_each(&server, &sink).await;
    let mut proxy: url::Url =
        server.ask("app").await["env"]["http_proxy"].as_str().unwrap().parse().unwrap();
    let through = async |proxy: &url::Url| {
        let client = client().proxy(reqwest::Proxy::http(proxy.clone()).unwrap()).build().unwrap();
        event(&client, &sink.at("/outside"), 1, "t").send().await.unwrap().status()
    };
    assert!(through(&proxy).await.is_success());
    assert_eq!(sink.first("/outside").await.header("proxy-authorization"), "");
    proxy.set_username("other").unwrap();
    assert_eq!(through(&proxy).await, 407);
}

#[tokio::test]
async fn a_bound_program_goes_on_sending_when_its_broker_gets_a_token() {
    let sink = Sink::accepting();
    let spec = format!(
        "subject: {{apiVersion: {SERVING}/v1, kind: Service, name: app}}, sink: {{ref: {{apiVersion: eventing.knative.dev/v1, kind: Broker, name: default}}}}"
    );
    let guarded = with(&broker(""), &[("token-secret", "s")]) + &secret("s", "a: b");
    let others =
        guarded.replacen("name: default", "name: other", 1).replace("name: s}", "name: unused}");
    let manifests = guarded
        + &others
        + &trigger("t", &sink.at("/"), "")
        + &App::default().service()
        + &resource("sources.knative.dev", "SinkBinding", "b", &spec);
    let server = Server::start(&manifests).await;
    sink.gets("/", [1]).await;
    server.ready("ksvc/app").await;
    let address = server.ask("app").await["env"]["K_SINK"].as_str().unwrap().to_owned();
    let elsewhere = address.strip_suffix("default").unwrap().to_owned() + "other";
    for (url, status) in [(server.broker_url(), 401), (elsewhere, 404)] {
        assert_eq!(event(&server.http, &url, 2, "t").send().await.unwrap().status(), status);
    }
}
