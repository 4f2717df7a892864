//! Records as other programs write them.

use std::time::Duration;

use rdkafka::message::{Header, OwnedHeaders};
use rdkafka::producer::{FutureProducer, FutureRecord};

use super::*;

const JSON_EVENT: &[u8] =
    br#"{"specversion": "1.0", "id": "7", "source": "/s", "type": "t", "data": {"a": 1}}"#;
const PLAIN: (&str, &str) = ("ce-type", "dev.knative.kafka.event");

type Headers<'a> = Vec<(&'a str, Option<&'a [u8]>)>;

fn binary<'a>(more: &[(&'a str, &'a str)]) -> Headers<'a> {
    let usual = [("ce_specversion", "1.0"), ("ce_id", "7"), ("ce_type", "t")];
    let source = more.iter().all(|(name, _)| *name != "ce_source").then_some(("ce_source", "/s"));
    usual
        .iter()
        .chain(&source)
        .chain(more)
        .map(|&(name, text)| (name, Some(text.as_bytes())))
        .collect()
}

fn text<'a>(headers: &[(&'a str, &'a str)]) -> Headers<'a> {
    headers.iter().map(|&(name, text)| (name, Some(text.as_bytes()))).collect()
}

#[tokio::test]
#[ignore = "needs Kafka"]
async fn each_record_arrives_as_its_event_or_says_why_not() {
    let (kafka, sink) = (Kafka::shared(), Sink::accepting());
    let topic = &kafka.namespace;
    kafka
        .create(
            topic,
            1,
            &[
                ("max.message.bytes", "20000000"),
                ("message.timestamp.after.max.ms", "9223372036854775807"),
            ],
        )
        .await;
    let reading = |name: &str| {
        source(
            name,
            &format!(
                "topics: [{topic}], initialOffset: earliest, sink: {{uri: '{}'}}",
                sink.at(&format!("/{name}"))
            ),
        )
    };
    let server = kafka
        .replica(
            &(reading("usual")
                + &annotated(&reading("detecting"), "leat.dev/detect-cloudevents", "true")),
        )
        .await;
    let (large, long) = (vec![b'x'; 10_000_000], vec![b'y'; 65_000]);
    let audit = br#"{"specversion": "1.0", "id": "7", "source": "/s", "type": "t", "confluentRouting": {"route": "r"}}"#;
    let structured = text(&[("content-type", "application/cloudevents+json; charset=UTF-8")]);
    let records: Vec<(Headers, Option<&[u8]>, _)> = vec![
        (vec![], Some(JSON_EVENT), PLAIN),
        (
            binary(&[("ce_time", "Thu, 31 Jan 2030 12:00:00 GMT")]),
            Some(b"{}"),
            ("ce-time", "2030-01-31T12:00:00Z"),
        ),
        (
            binary(&[("ce_time", "noon")]),
            Some(b"{}"),
            ("ce-leatdecodeerror", "\"time\" must be an RFC 3339 time"),
        ),
        (binary(&[("ce_source", "\"/quoted\"")]), Some(b"{}"), ("ce-source", "/quoted")),
        (binary(&[("ce_datacontenttype", "text/csv")]), Some(b"a,b"), ("content-type", "text/csv")),
        (binary(&[]), None, ("ce-id", "7")),
        (
            text(&[
                ("ce-specversion", "1.0"),
                ("ce-id", "8"),
                ("ce-source", "/s"),
                ("ce-type", "t"),
            ]),
            Some(b"{}"),
            ("ce-id", "8"),
        ),
        (structured.clone(), Some(JSON_EVENT), ("ce-id", "7")),
        (structured, Some(audit), ("ce-leatdecodeerror", "confluentRouting")),
        (
            vec![
                ("x-opt", Some(b"\xa1\x011")),
                ("none", None),
                ("none", Some(b"\r\n")),
                ("long", Some(&long)),
            ],
            Some(b"{}"),
            PLAIN,
        ),
        (vec![], None, PLAIN),
        (vec![], Some(&large), PLAIN),
    ];
    let count = records.len();
    for (index, (headers, payload, (name, expected))) in records.into_iter().enumerate() {
        let codec = ["none", "gzip", "snappy", "lz4", "zstd"][index % 5];
        let producer: FutureProducer = kafka
            .config()
            .set("compression.type", codec)
            .set("message.max.bytes", "20000000")
            .create()
            .unwrap();
        let headers = headers
            .into_iter()
            .fold(OwnedHeaders::new(), |all, (key, value)| all.insert(Header { key, value }));
        // The last records have no time, and one in microseconds.
        let timestamp = [1_900_000_000_000_000, -1].get(count - 1 - index).copied();
        let record = FutureRecord {
            payload,
            timestamp,
            ..FutureRecord::to(topic).key(b"\0\0\x01\x86").headers(headers)
        };
        producer.send(record, Duration::ZERO).await.map_err(|(error, _)| error).unwrap();
        let received = sink.requests("/usual", index + 1).await.remove(index);
        // An event whose data is itself an envelope travels in structured mode.
        let envelope: serde_json::Value =
            serde_json::from_slice(&received.body).unwrap_or_default();
        let found = envelope["leatdecodeerror"].as_str().unwrap_or(received.header(name));
        assert!(found.contains(expected) && !found.starts_with('%'), "{index}: {found}");
    }
    assert_eq!(sink.first("/detecting").await.body, r#"{"a": 1}"#);
    server.process.logged("a malformed CloudEvent is sent as a plain record").await;
    server.drained().await;
    assert!(server.dead_letters().await.is_empty());
}
