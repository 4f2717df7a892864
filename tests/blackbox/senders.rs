//! Events as real senders write them.

use serde_json::{Value, json};

use crate::harness::*;

async fn post(server: &Server, id: u32, members: Value) -> u16 {
    let mut event =
        json!({"specversion": "1.0", "id": id.to_string(), "source": "/s", "type": "t"});
    event.as_object_mut().unwrap().extend(members.as_object().unwrap().clone());
    let request = server.http.post(server.broker_url());
    let request = request.header("content-type", "application/cloudevents+json; charset=utf-8");
    request.body(event.to_string()).send().await.unwrap().status().as_u16()
}

#[tokio::test]
async fn what_has_one_meaning_is_taken() {
    let sink = Sink::accepting();
    let server = Server::start(&(broker("") + &trigger("t", &sink.url, ""))).await;
    let noon = "2030-01-31T12:00:00Z";
    for (id, (members, header, expected)) in (0..).zip([
        // Azure Event Grid.
        (json!({"dataschema": "#"}), "ce-dataschema", "#"),
        (
            json!({"time": "2030-01-31T12:00:00.4589254+00:00"}),
            "ce-time",
            "2030-01-31T12:00:00.4589254+00:00",
        ),
        // Dapr.
        (json!({"traceid": "", "tracestate": "", "pubsubname": "p"}), "ce-pubsubname", "p"),
        // Debezium on Postgres.
        (
            json!({"iodebeziumtxId": "565", "iodebeziumtxid": "565:2", "iodebeziumxmin": null}),
            "ce-iodebeziumtxid2",
            "565",
        ),
        (json!({"iodebeziumtxId": "565", "iodebeziumtxid": null}), "ce-iodebeziumtxid", "565"),
        // Spring, Python's str() and JavaScript.
        (json!({"time": "2030-01-31T13:00+01:00"}), "ce-time", noon),
        (json!({"time": "2030-01-31 12:00:00+00:00"}), "ce-time", noon),
        (json!({"time": "Thu, 31 Jan 2030 12:00:00 GMT"}), "ce-time", noon),
        (json!({"time": "2030-01-31T12:00:00GMT"}), "ce-time", noon),
        (json!({"sent": 1_700_000_000_000_u64}), "ce-sent", "1700000000000"),
        (json!({"share": 1.5}), "ce-share", "1.5"),
        // The quotes belong to the value, so the receiver must not take them off.
        (json!({"etag": "\"a\""}), "ce-etag", "%22a\""),
    ]) {
        assert_eq!(post(&server, id, members.clone()).await, 202, "{members}");
        assert_eq!(sink.requests("/", id as usize + 1).await[id as usize].header(header), expected);
    }
    for members in
        [json!({"time": "2030-01-31T12:00:00"}), json!({"nested": {}}), json!({"subject": 1.5})]
    {
        assert_eq!(post(&server, 99, members.clone()).await, 400, "{members}");
    }
}

#[tokio::test]
async fn filters_see_a_quoted_header_unquoted_and_the_sink_gets_it_as_it_came() {
    let sink = Sink::accepting();
    let filter = r#"filter: {attributes: {type: order, subject: 'a "b" c'}}"#;
    let server = Server::start(&(broker("") + &trigger("t", &sink.url, filter))).await;
    let subject = r#""a \"b\"%20c""#;
    server.event(1, "\"order\"").header("ce-subject", subject).send().await.unwrap();
    assert_eq!(sink.first("/").await.header("ce-subject"), subject);
}
