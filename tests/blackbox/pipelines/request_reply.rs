use futures_util::future::join_all;

use super::*;

fn asking(timeout: &str) -> String {
    alpha(
        "RequestReply",
        "ask",
        &format!("brokerRef: {}, timeout: {timeout}", reference("Broker", "default")),
    )
}

/// Replies with the request's body. For the type `forge` it guesses the reply id.
fn responder() -> Sink {
    Sink::answering(|received| async move {
        let id = received.header(if received.header("ce-type") == "forge" {
            "ce-id"
        } else {
            "ce-correlationid"
        });
        let headers = [
            ("ce-specversion", "1.0"),
            ("ce-id", "r"),
            ("ce-source", "/responder"),
            ("ce-type", "answer"),
            ("ce-replyid", id),
        ];
        (headers.map(|(name, value)| (name, value.to_owned())), received.body.clone())
    })
}

fn responding(sink: &Sink) -> String {
    trigger("t", &sink.at("/"), "filters: [{not: {exact: {type: answer}}}]")
}

/// All the requests have the same id.
async fn each_gets_its_own_reply(servers: &[&Server]) {
    let ask = async |number: usize| {
        let server = servers[number % servers.len()];
        let answer = event(&server.http, &server.url_of("requestreplies", "ask"), "a:b", "t")
            .body(number.to_string())
            .send()
            .await
            .unwrap();
        assert_eq!(
            (answer.status().as_u16(), answer.text().await.unwrap()),
            (200, number.to_string())
        );
    };
    join_all((0..60).map(ask)).await;
}

on_each_backend!(a_caller_gets_the_reply_to_its_own_request);
async fn a_caller_gets_the_reply_to_its_own_request(on: On) {
    let sink = responder();
    let mut server = on.start(&(on.broker() + &responding(&sink) + &asking("PT60S"))).await;
    each_gets_its_own_reply(&[&server]).await;
    on.crash(&mut server).await;
    each_gets_its_own_reply(&[&server]).await;
    let said = run(
        &mut leat(&["send", &server.url_of("requestreplies", "ask"), "-t", "t", "-d", "hello"]),
        "",
    )
    .await
    .ok();
    assert_has(&said, &["type: answer", "hello"]);

    server.apply(&asking("PT1S")).await.ok();
    let url = server.address_of("requestreply/ask").await;
    assert_eq!(
        status_of(event(&server.http, &url, "x", "forge").header("ce-correlationid", "x")).await,
        504
    );
}

#[cfg(feature = "kafka")]
#[tokio::test]
#[ignore = "needs Kafka"]
async fn a_reply_finds_its_caller_on_any_replica() {
    let (sink, kafka) = (responder(), Kafka::shared());
    let manifests = On::Kafka.broker() + &responding(&sink) + &asking("PT80S");
    let (one, other) = (kafka.replica(&manifests).await, kafka.replica(&manifests).await);
    until("both to deliver", async || {
        each_gets_its_own_reply(&[&one, &other]).await;
        let delivered = [
            one.metric("deliveries_total", &[]).await,
            other.metric("deliveries_total", &[]).await,
        ];
        delivered.iter().all(|count| *count > 0.0).then_some(())
    })
    .await;
}

#[tokio::test]
async fn it_is_no_way_round_its_brokers_token() {
    let sink = responder();
    let manifests = with(&broker(""), &[("token-secret", "tokens")])
        + &secret("tokens", "a: s3cret")
        + &responding(&sink)
        + &asking("PT60S");
    let server = Server::start(&manifests).await;
    let ask = || event(&server.http, &server.url_of("requestreplies", "ask"), 1, "t");
    assert_eq!([status_of(ask()).await, status_of(ask().bearer_auth("s3cret")).await], [401, 200]);
}
