//! Input that passes a limit must be refused clearly, within a gibibyte of memory and a bounded
//! processor time.

use reqwest::{RequestBuilder, StatusCode};
use serde_json::json;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::process::Command;

use crate::harness::*;

fn capped(command: &Command) -> Command {
    limited(command, "ulimit -d 1048576; ulimit -t 60")
}

#[tokio::test]
async fn requests() {
    let mut server = Server::start(&broker("")).await;
    server.stop(rustix::process::Signal::TERM).await;
    server.start_as(capped(&server.command())).await;
    let whole = json!({"specversion": "1.0", "id": "1", "source": "/", "type": "t"});
    let post = |media_type: &str, body: String| {
        server.http.post(server.broker_url()).header("content-type", media_type).body(body)
    };
    let with = |members: &mut dyn Iterator<Item = (String, serde_json::Value)>| {
        let mut event = whole.clone();
        event.as_object_mut().unwrap().extend(members);
        post(leat_event::http::STRUCTURED, event.to_string())
    };
    let encoded = |name: &str, body: Vec<u8>| {
        server.event(1, "t").header("content-encoding", name).body(body)
    };
    for (request, status, words) in [
        (server.event(1, "t").body(vec![0; (4 << 20) + 1]), 413, "--max-body-size"),
        (encoded("gzip", gzip(&vec![0; 1 << 20]).repeat(3000)), 413, "--max-body-size"),
        (with(&mut [("data".into(), json!("x".repeat(4 << 20)))].into_iter()), 413, "--max-body"),
        (encoded("gzip", b"plain".into()), 400, "not the gzip"),
        (encoded("br", Vec::new()), 415, "use gzip"),
        (
            server.event(1, "t").header("transfer-encoding", "gzip, chunked").body(gzip(b"")),
            501,
            "Content-Encoding",
        ),
        (post(leat_event::http::BATCH, json!(vec![&whole; 10_001]).to_string()), 400, "10000"),
        (post(leat_event::http::BATCH, "[".repeat(4 << 20)), 400, "not"),
        (with(&mut (0..100_000).map(|number| (format!("a{number}"), json!(1)))), 400, "256"),
        (with(&mut [("subject".into(), json!("x".repeat(70_000)))].into_iter()), 400, "bytes"),
    ] {
        let response = request.send().await.unwrap();
        assert_eq!(response.status(), status, "{words}");
        assert_has(&response.text().await.unwrap(), &[words]);
    }
    let mut stream = tokio::net::TcpStream::connect(server.address("events")).await.unwrap();
    stream
        .write_all(format!("POST / HTTP/1.1\r\n{}", "a: b\r\n".repeat(400)).as_bytes())
        .await
        .unwrap();
    let mut answer = [0; 12];
    stream.read_exact(&mut answer).await.unwrap();
    assert_eq!((&answer, server.metric("events_stored_total", &[]).await), (b"HTTP/1.1 431", 0.0));
}

/// Posts events that are each at a limit. Follows them into the dead-letter queue, out of it by an
/// export and by a redrive, and through a second Leat in both content modes.
async fn what_got_202_can_be_sent_again(start: impl AsyncFnOnce(&str) -> Server) {
    let sink = Sink::accepting();
    let second = Server::start(&(broker("") + &trigger("t", &sink.at("/"), ""))).await;
    let refusing = Sink::answering(|_| async { StatusCode::BAD_REQUEST });
    let manifests = |first: &str| {
        let sinks =
            format!("delivery: {{retry: 0, deadLetterSink: {{uri: '{}'}}}}", second.broker_url());
        broker("")
            + &trigger("queued", first, "delivery: {retry: 0}")
            + &trigger("sunk", &refusing.url, &sinks)
            + &trigger("json", &second.broker_url(), "delivery: {format: json}")
    };
    let server = start(&manifests(&refusing.url)).await;
    for name in ["queued", "sunk", "json"] {
        server.ready(&format!("trigger/{name}")).await;
    }

    let room = leat_event::MAX_ATTRIBUTE_BYTES - "specversion1.0id1source/testtypetx".len();
    let data: Vec<u8> = (0..4 << 20).map(|at: u32| (at % 251) as u8).collect();
    let many = |request| {
        (4..256).fold(request, |request: RequestBuilder, n| request.header(format!("ce-x{n}"), n))
    };
    let wide = "é".repeat(room / 2);
    let whole = json!({"specversion": "1.0", "id": "2", "source": "/test", "type": "t", "x": wide});
    let structured =
        server.http.post(server.broker_url()).header("content-type", leat_event::http::STRUCTURED);
    for request in [
        many(server.event(0, "t")),
        server.event(1, "t").header("ce-x", "x".repeat(room)).body(data.clone()),
        structured.body(whole.to_string()),
    ] {
        assert_eq!(request.send().await.unwrap().status(), 202);
    }
    assert_eq!(many(server.event(3, "t")).header("ce-x", 1).send().await.unwrap().status(), 400);
    until("the letters", async || (server.metric("dead_letters", &[]).await == 3.0).then_some(()))
        .await;

    let exported = server.leat("dlq export trigger/queued").await.ok();
    server.leat("dlq show trigger/queued").await.ok();
    run(&mut leat(&["send", &second.broker_url(), "-f", "-"]), &exported).await.ok();
    server.reload(&manifests(&second.broker_url())).await;
    server.ready("trigger/queued").await;
    server.leat("dlq redrive trigger/queued").await.ok();

    let received = sink.requests("/", 12).await;
    for number in 0..3 {
        let copies: Vec<_> = received.iter().filter(|copy| copy.number() == number).collect();
        assert_eq!(copies.len(), 4);
        assert!(copies.iter().all(|copy| match number {
            0 => copy.header("ce-x255") == "255",
            1 => copy.header("ce-x").len() == room && copy.body == data,
            _ => copy.header("ce-x") == "%C3%A9".repeat(room / 2),
        }));
    }
}

#[tokio::test]
async fn what_got_202_on_a_local_channel_can_be_sent_again() {
    for flag in ["--default-channel=sled", "--default-channel=memory"] {
        what_got_202_can_be_sent_again(async |manifests| {
            Server::start_with(manifests, &[flag]).await
        })
        .await;
    }
}

#[cfg(feature = "kafka")]
#[tokio::test]
#[ignore = "needs Kafka"]
async fn what_got_202_on_kafka_can_be_sent_again() {
    let kafka = Kafka::shared();
    // The largest dead letter does not fit in a record of this topic.
    let topic = format!("--create --topic {} --partitions 1", kafka.dead_letter_topic());
    kafka.tool("TopicCommand", &(topic + " --config cleanup.policy=compact")).await;
    let flags = ["--default-channel=kafka", "--kafka-bootstrap", &kafka.bootstrap];
    let start = async |manifests: &str| Server::start_in(&kafka.namespace, manifests, &flags).await;
    what_got_202_can_be_sent_again(start).await;
}

on_streams!(what_got_202_on_streams_can_be_sent_again);
async fn what_got_202_on_streams_can_be_sent_again(on: Streams) {
    let tenant = on.shared();
    what_got_202_can_be_sent_again(async |manifests: &str| tenant.replica(manifests).await).await;
}

#[tokio::test]
async fn manifests() {
    let filtered = |filter: String| {
        broker("") + &trigger("t", "http://127.0.0.1:1", &format!("filters: [{filter}]"))
    };
    let data_filter = |source: String| {
        annotated(&trigger("t", "http://127.0.0.1:1", ""), "leat.dev/data-filter", &source)
    };
    let laughs: String =
        (1..12).map(|n| format!("a{n}: &a{n} [{}]\n", format!("*a{},", n - 1).repeat(9))).collect();
    for (text, words) in [
        ("#".repeat(17 << 20), "split it"),
        (format!("a0: &a0 x\n{laughs}"), "manifest"),
        (format!("a: &a {}\nb: [{}]", "x".repeat(1 << 20), "*a,".repeat(100_000)), "manifest"),
        ("{a: ".repeat(100_000), "manifest"),
        (
            filtered(format!("{}{{exact: {{a: b}}}}{}", "{not: ".repeat(17), "}".repeat(17))),
            "16 nested",
        ),
        (filtered(format!("{{cesql: '{}'}}", "(".repeat(10_000))), "CESQL"),
        (filtered(format!("{{cesql: '{}a'}}", "a OR ".repeat(10_000))), "16384 bytes"),
        (data_filter("(".repeat(4000)), "CEL"),
        (data_filter("a || ".repeat(4000)), "4096 bytes"),
    ] {
        assert_has(
            &run(&mut capped(&leat(&["validate", "-f", "-"])), &text).await.refused(),
            &[words],
        );
    }
}

#[tokio::test]
async fn a_request_as_clients_really_send_it_gives_the_same_event() {
    let sink = Sink::accepting();
    let server = Server::start(&(broker("") + &trigger("t", &sink.at("/"), ""))).await;
    let mut stream = tokio::net::TcpStream::connect(server.address("events")).await.unwrap();
    let head = "POST /default/default HTTP/1.1\r\nHOST: x\r\nCE-SpecVersion: 1.0\r\nCe-Id: 1\r\nce-SOURCE: /\r\nCE-TYPE: t\r\n\
                Content-Type: Text/Plain; Charset=UTF-8\r\nContent-Encoding: GZip\r\nTransfer-Encoding: Chunked\r\nExpect: 100-Continue\r\n\r\n";
    stream.write_all(head.as_bytes()).await.unwrap();
    let mut answer = [0; 25];
    stream.read_exact(&mut answer).await.unwrap();
    assert_eq!(&answer, b"HTTP/1.1 100 Continue\r\n\r\n");
    for chunk in gzip("grüße".as_bytes()).chunks(7).chain([&[][..]]) {
        stream
            .write_all(&[format!("{:x}\r\n", chunk.len()).as_bytes(), chunk, b"\r\n"].concat())
            .await
            .unwrap();
    }
    let received = sink.first("/").await;
    assert_eq!((&received.body[..], received.header("content-encoding")), ("grüße".as_bytes(), ""));
}
