use rustix::process::Signal;
use serde_json::{Value, json};

use super::{ONCE, switchable};
use crate::harness::*;

fn picky(sink: &Sink, kinds: &str) -> String {
    trigger("t", &sink.at("/"), &format!("filters: [{{prefix: {{type: {kinds}}}}}]"))
}

#[tokio::test]
async fn a_replay_of_what_was_missed_sends_nothing_that_the_subscriber_got() {
    let sink = Sink::accepting();
    let mut server = Server::start(&broker("")).await;
    server.post([0], "order.paid").await;
    server.reload(&(broker("") + &picky(&sink, "order.paid"))).await;
    server.ready("trigger/t").await;
    for (id, kind) in [(1, "order.paid"), (2, "order.sent"), (3, "other")] {
        server.post([id], kind).await;
    }
    server.drained().await;
    server.reload(&(broker("") + &picky(&sink, "order"))).await;
    server.ready("trigger/t").await;
    server.post([4], "order.sent").await;
    server.drained().await;
    server.stop(Signal::TERM).await.ok();
    server.start_again().await;

    assert_eq!(server.traced(1, "trigger/t").await["state"], "delivered");
    assert_eq!(server.traced(2, "trigger/t").await["note"], "the filter has changed since");
    assert_has(&server.leat("replay t").await.refused(), &["say what to replay"]);
    assert_has(&server.leat("replay t --missed").await.ok(), &["delivered 2 of 2"]);
    assert_has(&server.leat("replay t --id 1 --id 3").await.ok(), &["delivered 1 of 1"]);
    let mut got = Vec::from_iter(
        sink.received("/").iter().map(|one| (one.number(), one.header("leat-replay") == "true")),
    );
    got.sort();
    assert_eq!(got, [(0, true), (1, false), (1, true), (2, true), (4, false)]);
}

#[tokio::test]
async fn a_filter_too_long_to_remember_makes_its_events_unknown_and_not_missed() {
    let sink = Sink::accepting();
    let long = "x".repeat(2000);
    let mut server = Server::start(&(broker("") + &picky(&sink, &long))).await;
    server.post([1], &long).await;
    server.drained().await;
    server.stop(Signal::TERM).await.ok();
    server.write_manifests(&(broker("") + &picky(&sink, "x")));
    server.start_again().await;
    server.ready("trigger/t").await;
    assert_has(
        &server.traced(1, "trigger/t").await.to_string(),
        &["unknown", "today's would match"],
    );
    let replay = server.leat("replay t --missed").await;
    assert_has(&(replay.stdout + &replay.stderr), &["delivered 0 of 0", "1 event(s) are left out"]);
}

#[tokio::test]
async fn one_dead_letter_of_several_with_its_id_is_mended_and_redriven() {
    let (sink, answer) = switchable(422);
    let deduplicating = annotated(&broker(ONCE), "leat.dev/dedup-window", "PT1H");
    let server = Server::start(&(deduplicating + &trigger("t", &sink.at("/"), ""))).await;
    for source in ["/a", "/b", "/c"] {
        let words =
            ["send", &server.broker_url(), "-t=t", "--id=1", "-s", source, r#"-d={"n":-1}"#];
        run(&mut leat(&words), "").await.ok();
        server.drained().await;
    }
    answer(202);
    let letters = server.dead_letters().await;
    let second = letters[1]["letter"].as_str().unwrap();
    let export = server.leat(&format!("dlq export --letter {second}")).await.ok();
    let redrive =
        async |events: &str| run(&mut server.client_command("dlq redrive t -f -"), events).await;
    assert_has(&redrive(&export.replace("/b", "/z")).await.refused(), &["have no dead letter"]);
    assert_has(&redrive(&export.replace(":-1}", ":1.10}")).await.ok(), &["delivered 1 of 1"]);
    let mended = sink.received("/").remove(3);
    assert_eq!((mended.header("ce-source"), &mended.body[..]), ("/b", &br#"{"n":1.10}"#[..]));

    server.leat("pause t").await.ok();
    assert_has(&server.leat("dlq redrive t").await.refused(), &["is paused"]);
    server.leat("resume t").await.ok();
    assert_eq!(server.status_row("t").await["error"], Value::Null);
    assert_has(&server.leat("dlq purge --text /C -y").await.ok(), &["purged 1"]);
    assert_eq!(server.dead_letters().await, letters[..1]);
}

#[tokio::test]
async fn detached_jobs_go_on_without_their_client_and_are_listed_and_cancelled() {
    let (sink, answer) = switchable(500);
    let server = Server::start(&(broker(ONCE) + &trigger("t", &sink.at("/"), ""))).await;
    server.post(0..20, "t").await;
    server.drained().await;
    answer(202);
    let states = async || {
        let jobs = server.json("jobs").await;
        let facts = |job: &Value| json!([job["job"], job["state"], job["delivered"]]);
        jobs["items"].as_array().unwrap().iter().map(facts).collect::<Value>()
    };
    server.leat("replay t --since 1h --rate 1/h --detach").await.ok();
    server.leat("dlq redrive t --rate 40/s --detach").await.ok();
    let ended = json!([["replay", "running", 1], ["redrive", "done", 20]]);
    until("the redrive's end", async || (states().await == ended).then_some(())).await;
    assert_has(&server.leat("replay t --since 1h --dry-run").await.ok(), &["20 event(s) would"]);
    server.leat("jobs --cancel t").await.ok();
    assert_eq!(states().await, json!([["replay", "stopped", 1], ["redrive", "done", 20]]));
    assert_has(&server.leat("jobs").await.ok(), &["trigger/t", "stopped after 1 event(s)"]);
    assert_has(&server.leat("jobs --cancel t").await.refused(), &["no such job"]);
}

#[tokio::test]
async fn a_detached_redrive_follows_an_edit_and_a_rename_leaves_the_rest_of_its_letters() {
    let (sink, _answer) = switchable(500);
    let hanging = Sink::answering(|_| std::future::pending::<()>());
    let manifests = |name: &str, url: &str| broker(ONCE) + &trigger(name, url, "");
    let server = Server::start(&manifests("t", &sink.at("/"))).await;
    server.post(0..10, "t").await;
    server.dead_lettered(10).await;
    server.reload(&manifests("t", &hanging.at("/"))).await;
    server.ready("trigger/t").await;
    server.leat("dlq redrive t --rate 1/h --detach").await.ok();
    hanging.first("/").await;

    server.reload(&manifests("t", &sink.at("/ok"))).await;
    sink.gets("/ok", [0]).await;
    until("its letter to go", async || (server.dead_ids("").await.len() == 9).then_some(())).await;
    server.reload(&manifests("renamed", &sink.at("/ok"))).await;
    server.gone("trigger/t").await;
    until("the job to stop", async || {
        (server.items("jobs").await[0]["state"] == "stopped").then_some(())
    })
    .await;
    assert_eq!((server.dead_ids("").await, sink.received("/ok").len()), (Vec::from_iter(1..10), 1));
}

#[tokio::test]
async fn a_mended_event_takes_the_place_of_no_other_that_has_its_id() {
    let (sink, answer) = switchable(422);
    let server = Server::start(&(broker(ONCE) + &trigger("t", &sink.at("/"), ""))).await;
    for body in ["one", "two"] {
        server.event(1, "t").header("content-type", "text/plain").body(body).send().await.unwrap();
    }
    server.drained().await;
    answer(202);
    let export = server.leat("dlq export").await.ok();
    let first = export.lines().next().unwrap();
    for events in [&export, first] {
        assert_has(
            &run(&mut server.client_command("dlq redrive t -f -"), events).await.refused(),
            &["with --letter"],
        );
    }
    let letter = server.dead_letters().await[0]["letter"].take();
    let words = format!("dlq redrive t -f - --letter {}", letter.as_str().unwrap());
    assert_has(&run(&mut server.client_command(&words), first).await.ok(), &["delivered 1 of 1"]);
    assert_eq!(server.dead_letters().await.len(), 1);
}

#[tokio::test]
async fn send_says_when_it_was_a_repeat_and_the_api_takes_an_age() {
    let server = Server::start(&with(&broker(""), &[("dedup-window", "PT1H")])).await;
    let send = format!("send {} -t t --id 1", server.broker_url());
    assert_eq!(server.leat(&send).await.ok(), "sent 1\n");
    assert_has(&server.leat(&send).await.ok(), &["dropped as a repeat"]);
    let api = Api::of(&server);
    for (since, found) in
        [("1h", "\"found\":1"), ("0s", "\"found\":0"), ("soon", "expected an age")]
    {
        let answer = api
            .request(reqwest::Method::POST, "/leat/v1/search")
            .json(&serde_json::json!({"since": since}))
            .send();
        assert_has(&answer.await.unwrap().text().await.unwrap(), &[found]);
    }
}
