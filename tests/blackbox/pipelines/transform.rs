use super::*;

fn transform(name: &str, expression: &str, spec: &str) -> String {
    alpha(
        "EventTransform",
        name,
        &format!("jsonata: {{expression: {}}}, {spec}", json!(expression)),
    )
}

fn shaped(kind: &str) -> String {
    format!(
        "data.keep ? {{'specversion': '1.0', 'id': id, 'source': source, 'type': '{kind}', 'data': {{'order': data.id, 'twice': data.n * 2}}}}"
    )
}

on_each_backend!(a_result_is_a_reply_an_error_a_dead_letter_and_nothing_a_drop);
async fn a_result_is_a_reply_an_error_a_dead_letter_and_nothing_a_drop(on: On) {
    let sink = Sink::accepting();
    let routes = on.broker()
        + &trigger_to("EventTransform", "shape", &of_type("raw"))
        + &trigger("out", &sink.at("/"), &of_type("shaped"));
    let mut server = on.start(&routes).await;
    let bodies = [
        r#"{"keep":true,"id":1234567890123456789,"n":2}"#,
        r#"{"keep":false}"#,
        r#"{"keep":true,"n":"x"}"#,
    ];
    for (id, body) in bodies.into_iter().enumerate() {
        assert_eq!(
            status_of(
                server.event(id, "raw").header("content-type", "application/json").body(body)
            )
            .await,
            202
        );
    }
    on.crash(&mut server).await;
    server.reload(&(routes.clone() + &transform("shape", &shaped("shaped"), ""))).await;
    assert_eq!(sink.first("/").await.body, r#"{"order":1234567890123456789,"twice":4}"#);
    server.traced_as(1, "trigger/shape", "dropped").await;
    assert_has(&server.dead_lettered(1).await[0].to_string(), &["cannot transform it", "T2001"]);
    assert_has(&server.leat("status shape").await.ok(), &["1 dropped by its transform"]);
    assert_eq!(
        server.metric("processed_events_total", &["eventtransform/shape", "dropped"]).await,
        1.0
    );

    server.apply(&transform("shape", &shaped("shaped").replace("* 2", "& data.n"), "")).await.ok();
    server.ready("eventtransform/shape").await;
    server.leat("dlq redrive shape").await.ok();
    assert_eq!(sink.requests("/", 2).await[1].body, r#"{"twice":"xx"}"#);
    server.drained().await;
    on.crash(&mut server).await;
    server.traced_as(1, "trigger/shape", "dropped").await;
}

#[tokio::test]
async fn a_sinks_failure_is_retried_and_its_answer_is_passed_back_mapped_or_discarded() {
    let sink = Sink::answering(|received| async move {
        let reply = [
            ("ce-specversion", "1.0"),
            ("ce-id", "7"),
            ("ce-source", "/sink"),
            ("ce-type", "answer"),
        ];
        match &*received.path {
            _ if received.index == 0 => StatusCode::SERVICE_UNAVAILABLE.into_response(),
            "/mapped" => axum::Json(json!({"price": 5})).into_response(),
            "/out" => ().into_response(),
            _ => (reply, ()).into_response(),
        }
    });
    let mapping = json!(
        "{'specversion': '1.0', 'id': '8', 'source': '/map', 'type': 'answer', 'data': price}"
    );
    let mut manifests = broker("")
        + &trigger("out", &sink.at("/out"), &of_type("answer"))
        + &secret("key", "x-key: k1");
    for (name, reply) in [
        ("passed", String::new()),
        ("mapped", format!("reply: {{jsonata: {{expression: {mapping}}}}}")),
        ("discarded", "reply: {discard: true}".into()),
    ] {
        let spec = format!("sink: {{uri: '{}/{name}'}}, {reply}", sink.url);
        manifests +=
            &with(&transform(name, "{'text': 'order ' & id}", &spec), &[("headers-secret", "key")]);
        manifests += &trigger_to("EventTransform", name, &of_type("t"));
    }
    let server = Server::start(&manifests).await;
    server.post([1], "t").await;
    server.drained().await;
    let sent = sink.first("/mapped").await;
    assert_eq!((sent.json(), sent.header("x-key")), (json!({"text": "order 1"}), "k1"));
    assert_eq!(Vec::from_iter(sink.numbers("/out")), [7, 8]);
    assert_eq!(sink.received("/out").len(), 2);
    assert_eq!(server.metric("retries_total", &[]).await, 1.0);
    let graph = Api::of(&server)
        .request(reqwest::Method::POST, "/leat/v1/graph")
        .body("{}")
        .send()
        .await
        .unwrap();
    assert_has(
        &graph.text().await.unwrap(),
        &[&format!(r#""from":"default/eventtransform/mapped","to":"{}""#, sink.at("/mapped"))],
    );
}

#[tokio::test]
async fn a_caller_gets_the_result_and_no_way_round_a_token() {
    let to_broker = format!("sink: {{ref: {}}}", reference("Broker", "default"));
    let manifests = with(&broker(""), &[("token-secret", "tokens")])
        + &secret("tokens", "shop: s3cret")
        + &transform(
            "plain",
            "keep ? {'specversion': '1.0', 'id': $string(id), 'source': '/s', 'type': 'x', 'data': {'order': id, 'twice': n * 2}}",
            "",
        )
        + &transform("onward", "$", &to_broker)
        + &transform(
            "round",
            "$",
            &format!("sink: {{ref: {}}}", reference("EventTransform", "round")),
        );
    let server = Server::start(&manifests).await;
    let url = server.address_of("eventtransform/plain").await;
    let answer =
        server.http.post(&url).json(&json!({"keep": true, "id": 5, "n": 1})).send().await.unwrap();
    assert_eq!(
        (answer.headers()["ce-id"].clone(), answer.text().await.unwrap()),
        (5.into(), r#"{"order":5,"twice":2}"#.into())
    );
    assert_eq!(status_of(server.http.post(&url).json(&json!({}))).await, 202);
    assert_eq!(status_of(server.http.post(&url).body("not JSON")).await, 422);

    let url = server.address_of("eventtransform/onward").await;
    assert_eq!(status_of(event(&server.http, &url, 1, "t")).await, 401);
    assert_eq!(status_of(event(&server.http, &url, 1, "t").bearer_auth("s3cret")).await, 202);
    assert_eq!(server.metric("events_stored_total", &[]).await, 1.0);
    let answer = event(&server.http, &server.address_of("eventtransform/round").await, 1, "t")
        .send()
        .await
        .unwrap();
    assert_has(&answer.text().await.unwrap(), &["break the loop"]);
}

#[tokio::test]
async fn a_result_that_has_nowhere_to_go_waits() {
    let sink = Sink::accepting();
    let sender = with(&trigger_to("EventTransform", "t", ""), &[("replies", "ignore")]);
    let server = Server::start(&(broker("") + &sender + &transform("t", "$", ""))).await;
    server.post([1], "t").await;
    server.diagnosed("nowhere to put a reply").await;
    server.apply(&transform("t", "$", &format!("sink: {{uri: '{}'}}", sink.url))).await.ok();
    sink.gets("/", [1]).await;
}

#[tokio::test]
async fn an_expression_is_checked_and_explained_offline() {
    assert_has(
        &validated(&transform("t", "{'a': ", "reply: {discard: true}")).await.refused(),
        &["not valid JSONata", "needs spec.sink"],
    );
    assert_has(
        &validated(&transform("t", "$nope(1)", "")).await.stderr,
        &["$nope, which JSONata does not have"],
    );
    let manifests = broker("")
        + &transform("t", &shaped("x"), "")
        + &with(&trigger_to("EventTransform", "t", ""), &[("delay", "PT1H")]);
    for (flags, expected) in [
        (
            &["-d", r#"{"keep":true,"id":1234567890123456789}"#][..],
            &["delayed by 1h", r#""data":{"order":1234567890123456789}"#][..],
        ),
        (&["-d", "{}", "--transform=t"], &["the transform t drops it"]),
        (&["-d", r#"{"keep":true,"n":"x"}"#], &["the transform t fails"]),
    ] {
        assert_has(
            &run(leat(&["explain", "-f", "-", "-t", "raw"]).args(flags), &manifests).await.ok(),
            expected,
        );
    }
}

#[tokio::test]
async fn a_dead_letter_that_a_transform_drops_is_kept() {
    let sink = Sink::answering(|_| async { StatusCode::BAD_REQUEST });
    let delivery =
        format!("delivery: {{deadLetterSink: {{ref: {}}}}}", reference("EventTransform", "picky"));
    let picky =
        transform("picky", "data.absent ? $", &format!("sink: {{uri: '{}'}}", sink.at("/dead")));
    let server =
        Server::start(&(broker("") + &picky + &trigger("t", &sink.at("/"), &delivery))).await;
    server.post([1], "t").await;
    assert_eq!(server.dead_lettered(1).await[0]["status"], 400);
}
