use rustix::process::Signal;
use tokio::process::Command;

use super::*;

#[tokio::test]
async fn spans_continue_the_producers_trace() {
    let (collector, sink) = (Sink::answering(|_| async { "{}" }), Sink::accepting());
    let mut server = Server::start(&(broker("") + &trigger("t", &sink.url, ""))).await;
    server.stop(Signal::TERM).await.ok();
    let mut command = server.command();
    command
        .env("OTEL_EXPORTER_OTLP_ENDPOINT", &collector.url)
        .env("OTEL_EXPORTER_OTLP_PROTOCOL", "http/json");
    server.start_as(command).await;
    let (trace, parent) = ("0af7651916cd43dd8448eb211c80319c", "b7ad6b7169203331");
    server
        .event(1, "t")
        .header("traceparent", format!("00-{trace}-{parent}-01"))
        .send()
        .await
        .unwrap();
    let received = sink.first("/").await;
    server.stop(Signal::TERM).await.ok();

    let exports: Vec<_> = collector.received("/v1/traces").iter().map(Received::json).collect();
    assert_has(&exports[0].to_string(), &["service.name", "\"leat\"", "cloudevents.event_id"]);
    let spans = exports.iter().flat_map(|export| {
        export["resourceSpans"][0]["scopeSpans"][0]["spans"].as_array().unwrap()
    });
    let [receive, deliver] = ["receive /default/default", "deliver trigger/t"]
        .map(|name| spans.clone().find(|span| span["name"] == name).unwrap());
    assert_eq!((&receive["traceId"], &receive["parentSpanId"]), (&json!(trace), &json!(parent)));
    assert_eq!(deliver["parentSpanId"], receive["spanId"]);
    assert_eq!(
        received.header("traceparent"),
        format!("00-{trace}-{}-01", deliver["spanId"].as_str().unwrap())
    );
}

#[tokio::test]
#[ignore = "needs promtool"]
async fn promtool_passes_the_metrics_with_the_alerts_and_the_dashboard_that_use_them() {
    let server = Server::start(include_str!("../../../examples/serving/app.yaml")).await;
    server.post([1], "t").await;
    server.drained().await;
    let metrics = server.metrics().await;
    assert_has(&metrics, &["leat_cold_start_seconds_bucket", "leat_event_latency_seconds_count"]);
    run(Command::new("promtool").args(["check", "metrics"]), &metrics).await.ok();
    let folder = concat!(env!("CARGO_MANIFEST_DIR"), "/examples/prometheus");
    run(
        Command::new("promtool").args(["check", "config", "prometheus.yml"]).current_dir(folder),
        "",
    )
    .await
    .ok();
    let alerts = std::fs::read_to_string(format!("{folder}/alerts.yml")).unwrap();
    let dashboard: serde_json::Value =
        serde_json::from_str(include_str!("../../../examples/prometheus/dashboard.json")).unwrap();
    let targets = dashboard["panels"]
        .as_array()
        .unwrap()
        .iter()
        .flat_map(|panel| panel["targets"].as_array().unwrap());
    let rules = targets.enumerate().map(
        |(number, target)| json!({"record": format!("panel{number}"), "expr": target["expr"]}),
    );
    let rules = json!({"groups": [{"name": "dashboard", "rules": Vec::from_iter(rules)}]})
        .to_string()
        .replace("$__rate_interval", "1m");
    std::fs::write(server.path("rules.yml"), &rules).unwrap();
    run(Command::new("promtool").args(["check", "rules"]).arg(server.path("rules.yml")), "")
        .await
        .ok();
    // Only a channel on Kafka has warnings, and only a server in a cluster has a connection to one.
    for name in (alerts + &rules.replace("_bucket", ""))
        .split([' ', '(', ')', '{', '[', '\n'])
        .filter(|word| {
            word.starts_with("leat_")
                && !word.ends_with("_warnings")
                && !word.starts_with("leat_cluster_")
        })
    {
        assert_has(&metrics, &[&format!("# TYPE {name} ")]);
    }
}

#[tokio::test]
async fn trace_flags_and_state_follow_w3c_and_spans_leave_as_protobuf() {
    let (collector, sink) = (Sink::answering(|_| async {}), Sink::accepting());
    let mut server = Server::start(&(broker("") + &trigger("t", &sink.url, ""))).await;
    server.restart_with(&[("OTEL_EXPORTER_OTLP_ENDPOINT", &collector.url)]).await;
    let valid = "00-0af7651916cd43dd8448eb211c80319c-b7ad6b7169203331-03";
    for (id, (parent, flags, state)) in
        [(valid, "-03", "a=b"), ("00-0af7-b7ad-03", "-01", "")].into_iter().enumerate()
    {
        let request =
            server.event(id, "t").header("traceparent", parent).header("tracestate", "a=b");
        request.send().await.unwrap();
        let received = sink.requests("/", id + 1).await.remove(id);
        assert_eq!(
            (&received.header("traceparent")[52..], received.header("tracestate")),
            (flags, state)
        );
    }
    server.stop(Signal::TERM).await.ok();
    assert_eq!(
        collector.first("/v1/traces").await.header("content-type"),
        "application/x-protobuf"
    );
}

#[tokio::test]
async fn spans_leave_by_grpc() {
    let collector =
        Sink::answering(|_| async { [("content-type", "application/grpc"), ("grpc-status", "0")] });
    let mut server = Server::start(&broker("")).await;
    server
        .restart_with(&[
            ("OTEL_EXPORTER_OTLP_ENDPOINT", &collector.url),
            ("OTEL_EXPORTER_OTLP_PROTOCOL", "grpc"),
        ])
        .await;
    server.post([4711], "t").await;
    server.stop(Signal::TERM).await.ok();
    let export = collector
        .first(&collector.at("/opentelemetry.proto.collector.trace.v1.TraceService/Export"))
        .await;
    let (prefix, message) = export.body.split_at(5);
    assert_eq!(
        (export.header("content-type"), &prefix[1..]),
        ("application/grpc", &(message.len() as u32).to_be_bytes()[..])
    );
    assert_has(&String::from_utf8_lossy(message), &["receive /default/default", "4711"]);
}
