use super::*;

fn pulled(spec: &str) -> String {
    with(&resource("leat.dev", "PullSink", "inbox", ""), &[("token-secret", "tokens")])
        + &secret("tokens", "laptop: s3cret")
        + &trigger_to("PullSink", "inbox", spec)
}

async fn call(server: &Server, action: &str, body: Value) -> Value {
    let request = server
        .http
        .post(server.url_of("pullsinks", &format!("inbox/{action}")))
        .bearer_auth("s3cret");
    request.json(&body).send().await.unwrap().error_for_status().unwrap().json().await.unwrap()
}

/// Returns the receipt of the next event, which has to be that one.
async fn receive(server: &Server, id: &str, lease: f64) -> Value {
    let message =
        call(server, "receive", json!({"lease": lease, "wait": 60})).await["messages"][0].take();
    assert_eq!(message["event"]["id"], id);
    json!([message["receipt"]])
}

on_each_backend!(an_event_waits_for_a_consumer_whose_answer_is_its_outcome);
async fn an_event_waits_for_a_consumer_whose_answer_is_its_outcome(on: On) {
    let mut server =
        on.start(&(on.broker() + &pulled("delivery: {retry: 2, backoffDelay: PT0.01S}"))).await;
    server.post([1], "t").await;
    server.diagnosed("no consumer asks").await;
    assert_has(
        &server.traced_as(1, "trigger/inbox", "waiting").await.to_string(),
        &["no consumer asks"],
    );
    assert_eq!(server.status_row("inbox").await["failedAttempts"], 0);
    receive(&server, "1", if on == On::Memory { 0.1 } else { 600.0 }).await;
    on.crash(&mut server).await;
    let receipts = receive(&server, "1", 600.0).await;
    assert_eq!(server.metric("pull_leases", &[]).await, 1.0);
    assert_eq!(call(&server, "ack", json!({"receipts": receipts})).await, json!({"expired": []}));
    server.traced_as(1, "trigger/inbox", "delivered").await;

    server.post([2], "t").await;
    let first = receive(&server, "2", 600.0).await;
    call(&server, "extend", json!({"receipts": first, "lease": 0.1})).await;
    let second = receive(&server, "2", 600.0).await;
    assert_eq!(call(&server, "ack", json!({"receipts": first})).await["expired"], first);
    call(&server, "nack", json!({"receipts": second})).await;
    call(
        &server,
        "nack",
        json!({"receipts": receive(&server, "2", 600.0).await, "reason": "no stock"}),
    )
    .await;
    let letter = server.dead_lettered(1).await.remove(0);
    assert_eq!(
        (&letter["attempts"], &letter["error"], &letter["response"]),
        (&json!(3), &json!("its consumer refused it"), &json!("no stock"))
    );
    assert_eq!(call(&server, "receive", json!({"wait": 0})).await, json!({"messages": []}));
}

#[tokio::test]
async fn leat_pull_prints_or_forwards_and_needs_the_token() {
    let (server, mut local) = (Server::start(&(broker("") + &pulled(""))).await, Sink::down());
    let url = server.address_of("pullsink/inbox").await;
    assert_has(&run(&mut leat(&["pull", &url]), "").await.refused(), &["401"]);
    assert_eq!(status_of(event(&server.http, &url, 1, "t").bearer_auth("s3cret")).await, 400);
    assert_eq!(
        status_of(
            server
                .http
                .post(format!("{url}/receive"))
                .bearer_auth("s3cret")
                .json(&json!({"max": 0}))
        )
        .await,
        400
    );
    server.post_batch(0..1000, "t").await;
    let printed =
        run(&mut leat(&["pull", &url, "--token=s3cret", "--count=1000", "-o", "json"]), "")
            .await
            .ok();
    assert_eq!(std::collections::BTreeSet::from_iter(printed.lines()).len(), 1000);

    server.post(1000..1003, "t").await;
    assert_has(
        &run(&mut leat(&["pull", &url, "--forward", "localhost:3000"]), "").await.stderr,
        &["expected a URL"],
    );
    let consumer =
        Process::spawn(&mut leat(&["pull", &url, "--token=s3cret", "--forward", &local.url]));
    consumer.logged("trying again").await;
    local.answer(|received| async move {
        if received.number() == 1001 { StatusCode::BAD_REQUEST } else { StatusCode::OK }
    });
    server.drained().await;
    assert_eq!(
        (local.received("/").len(), local.first("/").await.header("authorization")),
        (3, "")
    );
    assert_eq!(server.dead_lettered(1).await[0]["attempts"], 1);
    assert_eq!(server.status_row("inbox").await["failedAttempts"], 1);
}

#[tokio::test]
async fn without_a_token_it_is_closed_wherever_others_could_reach_it() {
    let server = Server::start_with(
        &resource("leat.dev", "PullSink", "inbox", ""),
        &["--external-url=http://leat.localhost"],
    )
    .await;
    assert_has(
        &server.condition("pullsink/inbox", "Ready", "False").await.to_string(),
        &["token-secret"],
    );
    assert_eq!(
        status_of(
            server.http.post(format!(
                "http://{}/pullsinks/default/inbox/receive",
                server.address("events")
            ))
        )
        .await,
        503
    );
}

#[tokio::test]
async fn a_request_whose_consumer_has_gone_takes_no_event() {
    use tokio::io::{AsyncReadExt, AsyncWriteExt};

    let server = Server::start(&(broker("") + &pulled("delivery: {retry: 0}"))).await;
    let mut socket = tokio::net::TcpStream::connect(server.address("events")).await.unwrap();
    let head =
        "POST /pullsinks/default/inbox/receive HTTP/1.1\r\nhost: a\r\nauthorization: Bearer s3cret";
    let request = format!("{head}\r\ncontent-length: 11\r\n\r\n{}", r#"{"wait":60}"#);
    socket.write_all(request.as_bytes()).await.unwrap();
    until("it to wait", async || {
        (server.metric("pull_requests_waiting", &[]).await == 1.0).then_some(())
    })
    .await;
    socket.shutdown().await.unwrap();
    let mut answer = String::new();
    socket.read_to_string(&mut answer).await.unwrap();
    assert_has(&answer, &["200 OK", r#""messages":[]"#]);
    server.post([1], "t").await;
    receive(&server, "1", 600.0).await;
}
