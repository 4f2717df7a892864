//! Sinks and proxies as they really behave.

use std::sync::Arc;

use axum::http::{HeaderMap, StatusCode};
use axum::response::IntoResponse;
use rcgen::{BasicConstraints, CertificateParams, IsCa, KeyPair};
use serde_json::json;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;

use crate::harness::*;

const ONCE: &str = "delivery: {retry: 0}";

/// A sink with a certificate like that of `openssl req -x509`, and the certificate in PEM.
fn self_signed(name: &str, last_year: i32) -> (Sink, String) {
    let (mut params, key) =
        (CertificateParams::new([name.into()]).unwrap(), KeyPair::generate().unwrap());
    params.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
    params.not_after = rcgen::date_time_ymd(last_year, 1, 1);
    let certificate = params.self_signed(&key).unwrap();
    let provider = rustls::crypto::aws_lc_rs::default_provider();
    let config = rustls::ServerConfig::builder_with_provider(provider.into());
    let config = config.with_safe_default_protocol_versions().unwrap().with_no_client_auth();
    let mut sink = Sink::down();
    sink.tls = Some(Arc::new(
        config.with_single_cert(vec![certificate.der().clone()], key.into()).unwrap(),
    ));
    sink.accept();
    (sink, certificate.pem())
}

fn trusting(name: &str, url: &str, pem: &str) -> String {
    let spec =
        format!("broker: default, {ONCE}, subscriber: {{uri: '{url}', CACerts: {}}}", json!(pem));
    resource("eventing.knative.dev", "Trigger", name, &spec)
}

#[tokio::test]
async fn a_sinks_own_certificate_is_trusted_for_its_names_while_it_is_valid() {
    let sinks =
        [("127.0.0.1", 4000), ("other.example", 4000), ("127.0.0.1", 2001), ("127.0.0.1", 4000)];
    let sinks = sinks.map(|(name, year)| self_signed(name, year));
    let url = |index: usize| sinks[index].0.url.replace("http", "https");
    let triggers = [
        trusting("own", &url(0), &sinks[0].1),
        trusting("misnamed", &url(1), &sinks[1].1),
        trusting("expired", &url(2), &sinks[2].1),
        trusting("another", &url(3), &sinks[0].1),
    ];
    let server = Server::start(&(broker("") + &triggers.concat())).await;
    server.post([1], "t").await;
    server.drained().await;
    assert_eq!(sinks.each_ref().map(|(sink, _)| sink.received("/").len()), [1, 0, 0, 0]);
    assert_has(&json!(server.dead_letters().await).to_string(), &["not valid for name", "expired"]);
}

#[tokio::test]
async fn the_proxy_variables_are_honoured_but_not_for_loopback() {
    let (near, (far, pem)) = (Sink::accepting(), self_signed("far.example", 4000));
    let far_address = far.url.replace("http://", "");
    let proxy = RawSink::start(move |head, mut stream| {
        let far_address = far_address.clone();
        async move {
            let answer = b"HTTP/1.1 200 OK\r\nconnection: close\r\ncontent-length: 0\r\n\r\n";
            stream.write_all(answer).await.unwrap();
            if head.starts_with("CONNECT") {
                let mut far = TcpStream::connect(far_address).await.unwrap();
                let _ = tokio::io::copy_bidirectional(&mut stream, &mut far).await;
            }
        }
    })
    .await;
    let triggers = [
        trigger("near", &near.url, ONCE),
        trigger("plain", "http://plain.example/in?a=b", ONCE),
        trigger("exempt", "http://a.exempt.example/", ONCE),
        trusting("far", "https://far.example/", &pem),
    ];
    let mut server = Server::start(&(broker("") + &triggers.concat())).await;
    let url = proxy.url.replace("://", "://ann:secret@");
    server
        .restart_with(&[
            ("http_proxy", &url),
            ("HTTPS_PROXY", &url),
            ("NO_PROXY", "*.exempt.example"),
        ])
        .await;
    server.post([1], "t").await;
    server.drained().await;
    let mut heads = proxy.heads();
    heads.sort();
    assert_eq!(heads.len(), 2, "{heads:?}");
    assert_has(&heads[0], &["CONNECT far.example:443 ", "Basic YW5uOnNlY3JldA=="]);
    assert_has(&heads[1], &["POST http://plain.example/in?a=b ", "Basic YW5uOnNlY3JldA=="]);
    assert_eq!(far.first("/").await.header("proxy-authorization"), "");
    assert_eq!(
        near.first("/").await.header("user-agent"),
        concat!("leat/", env!("CARGO_PKG_VERSION"))
    );
    assert_has(&server.dead_letters().await[0].to_string(), &["cannot resolve a.exempt.example"]);
}

#[tokio::test]
async fn what_a_response_holds_is_a_reply_only_if_it_is_meant_as_one() {
    let sink = Sink::answering(|received| async move {
        let reply = |id: &str| {
            json!({"specversion": "1.0", "id": id, "source": "/sink", "type": "reply"}).to_string()
        };
        let (labelled, zipped) =
            (("content-type", leat_event::http::STRUCTURED), ("content-encoding", "gzip"));
        match received.header("ce-type") {
            "echo" => {
                let own =
                    received.headers.iter().filter(|(name, _)| name.as_str().starts_with("ce-"));
                let own: HeaderMap =
                    own.map(|(name, value)| (name.clone(), value.clone())).collect();
                (StatusCode::ACCEPTED, own, "OK").into_response()
            }
            "other" => (StatusCode::ACCEPTED, [labelled], reply("10")).into_response(),
            "zipped" => ([labelled, zipped], gzip(reply("11").as_bytes())).into_response(),
            "bomb" => ([labelled, zipped], gzip(&vec![b' '; 5 << 20])).into_response(),
            "empty" => [labelled].into_response(),
            _ => (StatusCode::NO_CONTENT, [labelled]).into_response(),
        }
    });
    let server = Server::start(&(broker(ONCE) + &trigger("t", &sink.url, ""))).await;
    for (id, kind) in (1..).zip(["echo", "other", "zipped", "bomb", "empty", "none"]) {
        server.post([id], kind).await;
    }
    server.drained().await;
    let mut numbers: Vec<_> = sink.received("/").iter().map(Received::number).collect();
    numbers.sort_unstable();
    assert_eq!(numbers, [1, 2, 3, 4, 5, 6, 10, 11]);
    let letters = server.dead_letters().await;
    assert_eq!(letters.len(), 1);
    assert_has(&letters[0]["error"].to_string(), &["passes the limit"]);
}

#[tokio::test]
async fn an_answer_that_comes_before_the_request_has_ended_counts() {
    let sink = RawSink::start(|_, mut stream| async move {
        stream.write_all(b"HTTP/1.1 413 Too Large\r\ncontent-length: 0\r\n\r\n").await.unwrap();
    })
    .await;
    let server = Server::start(&(broker("") + &trigger("t", &sink.url, ""))).await;
    for id in 0..10 {
        assert_eq!(
            server.event(id, "t").body(vec![0; 4_000_000]).send().await.unwrap().status(),
            202
        );
    }
    server.drained().await;
    let letters = server.json("dlq list").await["items"].take();
    let outcomes = letters
        .as_array()
        .unwrap()
        .iter()
        .map(|letter| (letter["status"].clone(), letter["attempts"].clone()));
    assert_eq!(Vec::from_iter(outcomes), vec![(json!(413), json!(1)); 10]);
    assert_eq!(sink.heads().len(), 10);
}

#[tokio::test]
async fn responses_are_read_in_the_forms_that_a_client_must_tolerate() {
    const EVENT: &str = "ce-specversion: 1.0\r\nce-source: /s\r\nce-type: reply\r\nce-id";
    let sink = RawSink::start(|head, mut stream| async move {
        let response = match head.split("ce-id: ").nth(1).unwrap().split('\r').next().unwrap() {
            "1" => {
                "HTTP/1.1 100 Continue\r\n\r\nHTTP/1.1 103 Early Hints\r\n\r\nHTTP/1.1 204\r\n\r\n"
                    .into()
            }
            "2" => {
                "HTTP/1.1 200 OK\r\nx-folded: a\r\n b\r\nx-spaced : c\r\ncontent-length: 0\r\n\r\n"
                    .into()
            }
            "3" => "HTTP/1.0 200 OK\nserver: old\n\nuntil the end".into(),
            "4" => format!("HTTP/1.0 200 OK\r\n{EVENT}: 14\r\n\r\nuntil the end"),
            "5" => format!("HTTP/1.1 200 OK\r\n{EVENT}: 15\r\ncontent-length: 99\r\n\r\ncut short"),
            _ => "HTTP/1.1 299 Odd\r\ncontent-length: 0, 0\r\n\r\n".into(),
        };
        stream.write_all(response.as_bytes()).await.unwrap();
        stream.shutdown().await.unwrap();
        stream.read_to_end(&mut Vec::new()).await
    })
    .await;
    let replies = Sink::accepting();
    let triggers = trigger("t", &sink.url, "filter: {attributes: {type: t}}")
        + &trigger("replies", &replies.url, "filter: {attributes: {type: reply}}");
    let server = Server::start(&(broker(ONCE) + &triggers)).await;
    server.post(1..=6, "t").await;
    server.drained().await;
    assert_eq!(
        (replies.numbers("/"), replies.first("/").await.body),
        ([14].into(), "until the end".into())
    );
    let letters = server.dead_letters().await;
    assert_eq!(letters.len(), 1, "{letters:?}");
    assert_has(&letters[0]["error"].to_string(), &["the reply broke off"]);
}

#[tokio::test]
async fn a_dead_letter_says_where_it_was_sent_and_what_each_sink_answered() {
    let sink = Sink::answering(|received| async move {
        match &*received.path {
            "/moved" => (
                StatusCode::TEMPORARY_REDIRECT,
                [("location", "https://127.0.0.1:1/new?key=secret")],
            )
                .into_response(),
            "/dead" => (StatusCode::SERVICE_UNAVAILABLE, "down").into_response(),
            _ => (StatusCode::BAD_REQUEST, "no").into_response(),
        }
    });
    let spec = format!(
        "broker: default, subscriber: {{ref: {{apiVersion: v1, kind: Service, name: orders}}}}, delivery: {{deadLetterSink: {{uri: '{}'}}}}",
        sink.at("/dead")
    );
    let triggers = resource("eventing.knative.dev", "Trigger", "t", &spec)
        + &trigger("moved", &sink.at("/moved"), "");
    let server =
        Server::start_with(&(broker("") + &triggers), &[&format!("--resolve=orders={}", sink.url)])
            .await;
    server.post([1], "t").await;
    server.drained().await;
    assert_eq!(sink.first("/dead").await.header("ce-knativeerrordest"), sink.url);
    let trace = server.leat("trace 1").await.ok();
    assert_has(
        &trace,
        &["503 Service Unavailable: down", "400 Bad Request: no", "to https://127.0.0.1:1/new;"],
    );
    assert!(!trace.contains("secret"));
}
