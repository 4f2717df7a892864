use cloudevents::binding::http::to_event;
use cloudevents::{AttributesReader, Data, EventBuilder, EventBuilderV03, EventBuilderV10};
use serde_json::{Value, json};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;

use crate::harness::*;

const STRUCTURED: &str = "application/cloudevents+json";
const BATCH: &str = "application/cloudevents-batch+json";

async fn relay(flags: &[&str]) -> (Server, Sink) {
    let sink = Sink::accepting();
    let triggers = trigger("binary", &sink.at("/binary"), "")
        + &trigger("json", &sink.at("/json"), "delivery: {format: json}");
    (Server::start_with(&(broker("") + &triggers), flags).await, sink)
}

fn whole(id: u32) -> Value {
    json!({"specversion": "1.0", "id": id.to_string(), "source": "/test", "type": "t"})
}

async fn post_as(server: &Server, media_type: &str, body: String) -> reqwest::Response {
    server
        .http
        .post(server.broker_url())
        .header("content-type", media_type)
        .body(body)
        .send()
        .await
        .unwrap()
}

#[tokio::test]
async fn the_official_sdk_reads_back_what_it_sent_in_every_mode() {
    let (server, sink) = relay(&[]).await;
    let v10 = EventBuilderV10::new()
        .id("a")
        .source("/sdk")
        .ty("t")
        .subject("s")
        .time("2026-01-02T03:04:05Z");
    let v10 = v10.extension("region", "eu").data("application/json", json!({"n": [1, 2]}));
    let v03 =
        EventBuilderV03::new().id("b").source("/sdk").ty("t").data("image/png", vec![0_u8, 255]);
    let mut count = 0;
    for sent in [v10.build().unwrap(), v03.build().unwrap()] {
        let binary = axum::http::Request::<Option<Vec<u8>>>::try_from(sent.clone()).unwrap();
        let (head, body) = binary.into_parts();
        let binary =
            server.http.post(server.broker_url()).headers(head.headers).body(body.unwrap());
        assert_eq!(binary.send().await.unwrap().status(), 202);
        assert_eq!(post_as(&server, STRUCTURED, json!(sent).to_string()).await.status(), 202);
        assert_eq!(post_as(&server, BATCH, json!([sent]).to_string()).await.status(), 202);
        count += 3;
        for path in ["/binary", "/json"] {
            for received in &sink.requests(path, count).await[count - 3..] {
                let mut read = to_event(&received.headers, received.body.to_vec()).unwrap();
                assert!(read.remove_extension("knativearrivaltime").is_some());
                if let (Some(Data::Binary(bytes)), "a") = (read.data(), read.id()) {
                    read.set_data_unchecked(serde_json::from_slice::<Value>(bytes).unwrap());
                }
                assert_eq!(read, sent, "{path}");
            }
        }
    }
}

#[tokio::test]
async fn headers_are_passed_on_added_and_dropped_as_in_knative() {
    let (server, sink) = relay(&[]).await;
    let passed = [
        ("traceparent", "00-1-2-01"),
        ("x-b3-spanid", "7"),
        ("knative-x", "y"),
        ("ce-subject", "a%20b"),
        ("ce-pct", "100%"),
    ];
    let dropped = [("authorization", "secret"), ("x-other", "1"), ("ce-knativebrokerttl", "9")];
    let request = passed
        .iter()
        .chain(&dropped)
        .fold(server.event(1, "t"), |request, (n, v)| request.header(*n, *v));
    assert_eq!(request.send().await.unwrap().status(), 202);

    let binary = sink.first("/binary").await;
    for (name, value) in passed.into_iter().chain([
        ("prefer", "reply"),
        ("kn-namespace", "default"),
        ("content-length", "0"),
    ]) {
        assert_eq!(binary.header(name), value);
    }
    assert_eq!(dropped.map(|(name, _)| binary.header(name)), ["", "", ""]);
    let structured = sink.first("/json").await.json();
    assert_eq!((&structured["subject"], &structured["pct"]), (&json!("a b"), &json!("100%")));
}

#[tokio::test]
async fn a_bad_event_refuses_its_whole_batch_and_is_named() {
    let (server, sink) = relay(&[]).await;
    let mut bad = whole(2);
    bad["time"] = "yesterday".into();
    let response = post_as(&server, BATCH, json!([whole(1), bad]).to_string()).await;
    assert_eq!(response.status(), 400);
    assert_eq!(response.headers()["content-type"], "application/problem+json");
    let problem: Value = response.json().await.unwrap();
    assert_eq!((&problem["attribute"], &problem["index"]), (&json!("time"), &json!(1)));

    let media_type = "Application/CloudEvents+JSON; charset=UTF-8";
    assert_eq!(post_as(&server, media_type, whole(3).to_string()).await.status(), 202);
    assert_eq!(sink.first("/binary").await.number(), 3);
}

#[tokio::test]
async fn other_requests_get_their_statuses() {
    let (server, sink) = relay(&[]).await;
    let (http, url) = (&server.http, server.broker_url());
    let admin = |path: &str| http.get(format!("http://{}/{path}", server.address("admin")));
    let h2c = client().http2_prior_knowledge().build().unwrap();
    for (request, status) in [
        (event(&h2c, &url, 1, "t"), 202),
        (event(http, &format!("{url}/"), 2, "t"), 202),
        (event(http, &format!("{url}x"), 3, "t"), 404),
        (server.event(4, "t").header("ce-bad_name", "x"), 400),
        (server.event(5, "t").header("ce-knativebrokerttl", "0"), 400),
        (http.post(&url).body("plain"), 400),
        (http.get(&url), 405),
        (admin("healthz"), 200),
        (admin("readyz"), 200),
    ] {
        assert_eq!(request.send().await.unwrap().status(), status);
    }
    let options = http.request(reqwest::Method::OPTIONS, &url).send().await.unwrap();
    assert_eq!(options.headers()["allow"], "POST, OPTIONS");
    assert_eq!(options.headers()["webhook-allowed-origin"], "*");
    sink.gets("/binary", [1, 2]).await;
}

#[tokio::test]
async fn a_body_past_the_limit_is_refused_before_it_is_sent() {
    let (server, sink) = relay(&[]).await;
    let limit = 4 << 20;
    assert_eq!(server.event(1, "t").body(vec![7; limit]).send().await.unwrap().status(), 202);
    assert_eq!(sink.first("/binary").await.body.len(), limit);

    let mut stream = TcpStream::connect(server.address("events")).await.unwrap();
    let head = format!(
        "POST /default/default HTTP/1.1\r\nhost: x\r\ncontent-length: {}\r\n\r\n",
        limit + 1
    );
    stream.write_all(head.as_bytes()).await.unwrap();
    let mut answer = [0; 12];
    stream.read_exact(&mut answer).await.unwrap();
    assert_eq!(&answer, b"HTTP/1.1 413");
    // A client that sends regardless is not cut off.
    stream.write_all(&vec![7; limit + 1]).await.unwrap();
}

#[tokio::test]
async fn an_event_may_have_as_many_headers_as_attributes() {
    let (server, sink) = relay(&[]).await;
    let request =
        (0..250).fold(server.event(1, "t"), |request, n| request.header(format!("ce-x{n}"), n));
    assert_eq!(request.send().await.unwrap().status(), 202);
    assert_eq!(sink.first("/binary").await.header("ce-x249"), "249");
}

#[tokio::test]
async fn a_full_channel_names_its_holder_and_recovers() {
    for flags in [["--disk-quota", "200KiB"], ["--default-channel=memory", "--memory-quota=200KiB"]]
    {
        let mut sink = Sink::down();
        let retry = "delivery: {retry: 10000, backoffMax: PT0.2S}";
        let server =
            Server::start_with(&(broker("") + &trigger("slow", &sink.at("/"), retry)), &flags)
                .await;
        let post =
            async |id: u32| server.event(id, "t").body(vec![0; 10_000]).send().await.unwrap();
        let mut accepted = 0;
        let refusal = loop {
            match post(accepted).await {
                response if response.status() == 202 && accepted < 100 => accepted += 1,
                response => break response,
            }
        };
        assert_eq!(
            (refusal.status().as_u16(), refusal.headers().contains_key("retry-after")),
            (429, true)
        );
        assert_has(&refusal.text().await.unwrap(), &["trigger/slow"]);
        sink.accept();
        until("room", async || (post(accepted).await.status() == 202).then_some(())).await;
        sink.gets("/", 0..=accepted).await;
    }
}
