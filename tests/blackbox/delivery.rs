use std::future::pending;
use std::sync::Arc;
use std::time::Duration;

use axum::http::StatusCode;
use axum::response::IntoResponse;
use base64::prelude::{BASE64_STANDARD, Engine};
use rustix::process::Signal;
use serde_json::json;
use tokio::io::{AsyncBufReadExt, AsyncWriteExt, BufReader};
use tokio::net::TcpListener;

use crate::harness::*;

fn retrying(retry: u32, sink: &Sink) -> String {
    broker(&format!(
        "delivery: {{retry: {retry}, backoffDelay: PT0.01S, deadLetterSink: {{uri: '{}'}}}}",
        sink.at("/dead")
    ))
}

#[tokio::test]
async fn statuses_are_retried_by_knatives_table() {
    let sink = Sink::answering(|received| async move {
        let status = if received.path == "/dead" { 202 } else { received.number() as u16 };
        (StatusCode::from_u16(status).unwrap(), [("location", "/elsewhere")], "x".repeat(2000))
    });
    let server = Server::start(&(retrying(2, &sink) + &trigger("t", &sink.at("/"), ""))).await;
    let (retried, not_retried) = ([404, 408, 409, 429, 500, 503], [301, 400, 401, 413]);
    server.post(retried.into_iter().chain(not_retried), "t").await;
    for letter in sink.requests("/dead", 10).await {
        let attempts = sink.received("/").iter().filter(|r| r.number() == letter.number()).count();
        assert_eq!(
            attempts,
            if retried.contains(&letter.number()) { 3 } else { 1 },
            "{}",
            letter.number()
        );
        assert_eq!(letter.header("ce-knativeerrorcode"), letter.header("ce-id"));
        assert_eq!(letter.header("ce-knativeerrordest"), sink.at("/"));
        assert_eq!(letter.header("ce-knativeerrordata"), BASE64_STANDARD.encode("x".repeat(768)));
        assert_eq!(letter.header("prefer"), "");
    }
}

#[tokio::test]
async fn retry_after_is_honoured() {
    let sink = Sink::answering(|received| async move {
        (
            if received.index == 0 { StatusCode::TOO_MANY_REQUESTS } else { StatusCode::OK },
            [("retry-after", "3")],
        )
    });
    let server = Server::start(&(broker("") + &trigger("t", &sink.at("/"), ""))).await;
    server.post([1], "t").await;
    let attempts = sink.requests("/", 2).await;
    assert!(attempts[1].at - attempts[0].at >= Duration::from_secs(3));
}

#[tokio::test]
async fn a_held_event_and_a_hung_subscriber_delay_nothing_else() {
    let sink = Sink::answering(|received| async move {
        if received.path == "/hung" || (received.path == "/holding" && received.number() == 0) {
            pending::<()>().await;
        }
    });
    let hung = annotated(&trigger("hung", &sink.at("/hung"), ""), "leat.dev/max-concurrency", "5");
    let server =
        Server::start(&(broker("") + &hung + &trigger("holding", &sink.at("/holding"), ""))).await;
    server.post(0..=50, "t").await;
    sink.gets("/holding", 0..=50).await;
    sink.gets("/hung", 0..5).await;
    assert_eq!(sink.received("/hung").len(), 5);
}

#[tokio::test]
async fn filters_choose_what_each_trigger_gets() {
    let sink = Sink::accepting();
    let filters = [
        ("present", "filter: {attributes: {subject: ''}}", vec![2, 3]),
        (
            "both",
            "filter: {attributes: {type: none}}, filters: [{prefix: {type: order.}}]",
            vec![1, 2],
        ),
        (
            "nested",
            "filters: [{any: [{suffix: {type: .paid}}, {not: {exact: {source: /test}}}]}]",
            vec![2],
        ),
        ("cesql", "filters: [{cesql: \"subject LIKE 'b%' AND id > 2\"}]", vec![3]),
    ];
    let triggers: String = filters
        .iter()
        .map(|(name, spec, _)| trigger(name, &sink.at(&format!("/{name}")), spec))
        .collect();
    let mut server =
        Server::start_with(&(broker("") + &triggers), &["--default-channel=memory"]).await;
    for (id, kind, subject) in [(1, "order.placed", ""), (2, "order.paid", "a"), (3, "user", "bob")]
    {
        server.event(id, kind).header("ce-subject", subject).send().await.unwrap();
    }
    // An in-memory channel is drained before a stop, so nothing more can come.
    server.stop(Signal::TERM).await.ok();
    for (name, _, expected) in filters {
        assert_eq!(Vec::from_iter(sink.numbers(&format!("/{name}"))), expected, "{name}");
    }
}

#[tokio::test]
async fn replies_enter_the_broker_and_plain_bodies_do_not() {
    let sink = Sink::answering(|received| async move {
        let reply = |id: &str, kind: &str| json!({"specversion": "1.0", "id": id, "source": "/sink", "type": kind});
        let batch = json!([reply("10", "left"), reply("11", "right")]).to_string();
        match received.header("ce-type") {
            "plain" => axum::Json(json!({"ok": true})).into_response(),
            "batch" => {
                ([("content-type", "application/cloudevents-batch+json")], batch).into_response()
            }
            "broken" if received.path == "/all" => [("ce-specversion", "1.0")].into_response(),
            _ => ().into_response(),
        }
    });
    let left = trigger("left", &sink.at("/left"), "filter: {attributes: {type: left}}");
    let server =
        Server::start(&(retrying(0, &sink) + &left + &trigger("all", &sink.at("/all"), ""))).await;
    server.post([1], "plain").await;
    server.event(2, "batch").header("traceparent", "00-a").send().await.unwrap();
    server.post([3], "broken").await;
    sink.gets("/all", [1, 2, 3, 10, 11]).await;
    assert_eq!(sink.first("/left").await.header("traceparent"), "00-a");
    sink.gets("/dead", [3]).await;
    server.drained().await;
    assert!(server.dead_letters().await.is_empty());
    assert_eq!(
        [("/all", 5), ("/left", 1), ("/dead", 1)].map(|(p, n)| sink.received(p).len() == n),
        [true; 3]
    );
}

#[tokio::test]
async fn a_reply_loop_ends_in_the_built_in_queue() {
    let sink = Sink::answering(|_| async {
        [("ce-specversion", "1.0"), ("ce-id", "7"), ("ce-source", "/s"), ("ce-type", "t")]
    });
    let server = Server::start(&(retrying(5, &sink) + &trigger("echo", &sink.at("/"), ""))).await;
    server.post([1], "t").await;
    server.process.logged("dead-lettered").await;
    let letters = server.dead_letters().await;
    assert_eq!(
        (sink.received("/").len(), sink.received("/dead").len(), letters.len()),
        (255, 0, 1)
    );
    assert_has(&letters[0]["error"].to_string(), &["knativebrokerttl"]);
}

#[tokio::test]
async fn only_307_and_308_within_the_origin_are_followed() {
    let other = Sink::accepting();
    let elsewhere = other.at("/");
    let sink = Sink::answering(move |received| {
        let to = [("/same", "moved?x=1"), ("/other", &elsewhere), ("/round", "/round")];
        let to = to.iter().find(|(from, _)| *from == received.path).map(|(_, to)| to.to_string());
        async {
            to.map_or(().into_response(), |to| {
                (StatusCode::TEMPORARY_REDIRECT, [("location", to)]).into_response()
            })
        }
    });
    let triggers =
        ["same", "other", "round"].map(|name| trigger(name, &sink.at(&format!("/{name}")), ""));
    let server = Server::start(&(retrying(3, &sink) + &triggers.concat())).await;
    server.event(1, "t").body("kept").send().await.unwrap();
    assert_eq!(sink.first("/moved?x=1").await.body, "kept");
    sink.requests("/dead", 2).await;
    assert_eq!((other.received("/").len(), sink.received("/other").len()), (0, 1));
}

#[tokio::test]
async fn https_trusts_the_given_authority_and_no_other() {
    let made = rcgen::generate_simple_self_signed(["127.0.0.1".to_owned()]).unwrap();
    let config = rustls::ServerConfig::builder_with_provider(
        rustls::crypto::aws_lc_rs::default_provider().into(),
    );
    let config = config.with_safe_default_protocol_versions().unwrap().with_no_client_auth();
    let (mut secure, sink) = (Sink::down(), Sink::accepting());
    secure.tls = Some(Arc::new(
        config.with_single_cert(vec![made.cert.der().clone()], made.signing_key.into()).unwrap(),
    ));
    secure.accept();
    let url = secure.url.replace("http", "https");
    let spec = format!(
        "broker: default, subscriber: {{uri: '{url}/trusted', CACerts: {}}}",
        json!(made.cert.pem())
    );
    let triggers = resource("eventing.knative.dev", "Trigger", "trusted", &spec)
        + &trigger("wary", &format!("{url}/wary"), "");
    let server = Server::start(&(retrying(0, &sink) + &triggers)).await;
    server.post([1], "t").await;
    secure.gets("/trusted", [1]).await;
    assert_eq!(sink.first("/dead").await.header("ce-knativeerrordest"), format!("{url}/wary"));
    assert!(secure.received("/wary").is_empty());
}

#[tokio::test]
async fn a_stale_connection_spends_no_attempt() {
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let only_once =
        trigger("t", &format!("http://{}", listener.local_addr().unwrap()), "delivery: {retry: 0}");
    let server =
        Server::start(&(broker("") + &annotated(&only_once, "leat.dev/max-concurrency", "1")))
            .await;
    server.post(0..5, "t").await;
    // Each connection answers one request, and closes on getting the next.
    for answered in 1..=5 {
        let mut lines = BufReader::new(listener.accept().await.unwrap().0).lines();
        while !lines.next_line().await.unwrap().unwrap().is_empty() {}
        lines
            .get_mut()
            .write_all(b"HTTP/1.1 202 Accepted\r\ncontent-length: 0\r\n\r\n")
            .await
            .unwrap();
        if answered < 5 {
            lines.next_line().await.unwrap().unwrap();
        }
    }
    assert!(server.dead_letters().await.is_empty());
}

#[tokio::test]
async fn a_timeout_and_an_oversized_reply_are_failures_in_the_built_in_queue() {
    let sink = Sink::answering(|received| async move {
        if received.path == "/slow" {
            pending::<()>().await;
        }
        (
            [("ce-specversion", "1.0"), ("ce-id", "7"), ("ce-source", "/s"), ("ce-type", "t")],
            "x".repeat(2000),
        )
    });
    let slow = trigger("slow", &sink.at("/slow"), "delivery: {retry: 1, timeout: PT0.1S}");
    let manifests =
        broker("") + &slow + &trigger("wordy", &sink.at("/wordy"), "delivery: {retry: 0}");
    let server = Server::start_with(&manifests, &["--max-body-size=1KiB"]).await;
    server.event(1, "t").body("whole").send().await.unwrap();
    until("two burials", async || {
        (server.process.stderr().matches("dead-lettered").count() == 2).then_some(())
    })
    .await;
    let mut letters = server.dead_letters().await;
    letters.sort_by_key(|letter| letter["attempts"].as_u64());
    for (letter, (attempts, cause)) in letters.iter().zip([(1, "passes the limit"), (2, "timeout")])
    {
        assert_eq!(
            (&letter["attempts"], &letter["event"]["data_base64"]),
            (&attempts.into(), &"d2hvbGU=".into())
        );
        assert_has(&letter["error"].to_string(), &[cause]);
    }
    assert_eq!(letters.len(), 2);
}

#[tokio::test]
async fn events_wait_for_a_cluster_name_until_it_is_resolved() {
    let sink = Sink::accepting();
    let spec = "broker: default, delivery: {retry: 0}, subscriber: {uri: /in, ref: {apiVersion: v1, kind: Service, name: orders}}";
    let mut server =
        Server::start(&(broker("") + &resource("eventing.knative.dev", "Trigger", "t", spec)))
            .await;
    server.post(0..3, "t").await;
    server.process.logged("--resolve orders.default=").await;
    assert!(server.dead_letters().await.is_empty());
    server.stop(rustix::process::Signal::TERM).await.ok();
    server.flags.push(format!("--resolve=orders={}", sink.url));
    server.start_again().await;
    sink.gets("/in", 0..3).await;
}

#[tokio::test]
async fn a_delivery_that_sets_only_a_timeout_keeps_its_retries() {
    let sink = Sink::answering(|received| async move {
        if received.index < 2 { StatusCode::SERVICE_UNAVAILABLE } else { StatusCode::OK }
    });
    let timed = trigger("t", &sink.at("/"), "delivery: {timeout: PT20S}");
    let server = Server::start(&(broker("") + &timed)).await;
    server.post([1], "t").await;
    server.drained().await;
    assert_eq!((sink.received("/").len(), server.dead_letters().await.len()), (3, 0));
}
