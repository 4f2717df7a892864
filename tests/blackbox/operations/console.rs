use super::*;
use rustix::process::Signal;

#[tokio::test]
async fn its_token_opens_the_operations_and_nothing_else() {
    let server = Server::start(&(broker("") + &trigger("t", "http://ann:two words@a/", ""))).await;
    let link = server.leat("console").await.ok();
    let (base, token) = link.trim().split_once("/#token=").unwrap();
    let status = async |path: &str, token: &str| {
        server.http.post(format!("{base}{path}")).bearer_auth(token).send().await.unwrap().status()
    };
    assert_eq!(
        [status("/leat/v1/graph", token).await, status("/leat/v1/graph", "other").await],
        [200, 401]
    );
    assert_eq!(status("/api/v1/namespaces/default/secrets", token).await, 404);
    let request = server.http.post(format!("{base}/leat/v1/resource")).bearer_auth(token);
    let shown = request
        .json(&json!({"namespace": "default", "name": "trigger/t"}))
        .send()
        .await
        .unwrap()
        .text()
        .await
        .unwrap();
    assert!(shown.contains("kind: Trigger") && !shown.contains("words"), "{shown}");
    let renewal = server
        .http
        .post(format!("{base}/leat/v1/sessions"))
        .bearer_auth(token)
        .send()
        .await
        .unwrap();
    assert_has(&renewal.text().await.unwrap(), &["no operation"]);
    let backup =
        server.http.post(format!("{base}/leat/v1/backup")).bearer_auth(token).send().await.unwrap();
    assert_has(&backup.text().await.unwrap(), &["no operation"]);
}

#[tokio::test]
#[ignore = "needs Chromium and chromedriver"]
async fn it_is_used_by_keyboard_alone_and_shows_markup_as_text() {
    let ((sink, answer), browser) = (switchable(503), Browser::start().await);
    let billing = trigger(
        "billing",
        &sink.at("/billing"),
        &format!("filters: [{{prefix: {{type: invoice}}}}], {ONCE}"),
    );
    let server =
        Server::start(&(include_str!("../../../examples/serving/app.yaml").to_owned() + &billing))
            .await;
    server.ready("ksvc/greeter").await;
    server.apply(include_str!("../../../examples/serving/canary.yaml")).await.ok();
    let id = "<img/src=x/onerror=document.title='owned'>";
    server
        .event(id, "invoice.<b>")
        .header("content-type", "text/html")
        .body("<script>alert(1)</script>")
        .send()
        .await
        .unwrap();
    server.dead_lettered(1).await;
    server.post(1..3, "invoice.due").await;
    server.drained().await;

    browser.open(&format!("http://{}", server.address("admin"))).await;
    assert!(!browser.shows(&["Sign in", "leat console"]).await.contains("billing"));
    browser.open(server.leat("console").await.ok().trim()).await;
    browser.shows(&["visitor", "greeter", "billing", "failing"]).await;
    assert_eq!(browser.eval("location.hash").await, "#/");
    browser.errors().await;
    let samples = if std::env::var("SCREENSHOTS").is_ok() { 6 } else { 1 };
    let is_flowing = format!(
        "!!document.querySelector('.flowing') && document.querySelector('polyline').points.length >= {samples}"
    );
    server
        .post_during(until("traffic", async || {
            (browser.eval(&is_flowing).await == true).then_some(())
        }))
        .await;
    browser.screenshot("overview").await;
    browser.type_at("#doctor", "\n").await;
    browser.shows(&["data plane", "3 dead letter(s)"]).await;
    browser.type_at("#theme", "\n").await;
    assert_eq!(
        browser.eval("getComputedStyle(document.body).backgroundColor").await,
        "rgb(15, 20, 26)"
    );

    browser.type_at("nav a[href$=trace]", "\n").await;
    browser.type_at("#event-id", &format!("{id}\n")).await;
    browser.shows(&["dead-lettered", "invoice.<b>", "<img src=x onerror", "not matched"]).await;
    browser.screenshot("trace").await;
    browser.type_at("nav a[href$=filter]", "\n").await;
    browser.type_at("#cesql", "source = '/shop'\n").await;
    browser.shows(&["Your filtermatches", "type is \"order.created\""]).await;
    browser.screenshot("filter").await;
    browser.type_at("nav a[href$=services]", "\n").await;
    browser.shows(&["greeter-v1", "90%", "canary"]).await;
    browser.screenshot("services").await;

    browser.type_at("nav a[href$=letters]", "\n").await;
    browser.type_at("summary", "\n").await;
    browser.shows(&[id, "<script>alert(1)</script>"]).await;
    assert_eq!(
        browser.eval("[document.title, document.querySelector('main :is(img, b, script)')]").await,
        json!(["Dead letters · Leat", null])
    );
    browser.screenshot("dead-letters").await;
    answer(202);
    browser.type_at("#redrive-all", "\n").await;
    browser.shows(&["Send 3 dead letter(s) again?"]).await;
    browser.type_at("#confirm", "\n").await;
    browser.shows(&["Delivered 3 of 3", "No dead letters"]).await;
    assert_eq!((sink.received("/billing").len(), browser.errors().await), (6, json!([])));
}

async fn signed_in(server: &Server, words: &str) -> Browser {
    let browser = Browser::start().await;
    browser.open(server.leat(words).await.ok().trim()).await;
    browser.shows(&["live", "Stored"]).await;
    browser
}

#[tokio::test]
#[ignore = "needs Chromium and chromedriver"]
async fn an_action_on_dead_letters_does_what_was_counted_and_outlasts_the_page() {
    let (sink, answer) = switchable(500);
    let manifests = |url: &str| broker(ONCE) + &trigger("t", url, "");
    let server = Server::start(&manifests(&sink.at("/"))).await;
    for source in ["/a", "/b", "/c"] {
        let data = "-d={\"n\":1234567890123456789,\n\"price\":10.10}";
        run(
            &mut leat(&["send", &server.broker_url(), "-t=twin", "--id=0", "-s", source, data]),
            "",
        )
        .await
        .ok();
        server.drained().await;
    }
    server.post(1..61, "order.paid").await;
    server.drained().await;
    let browser = signed_in(&server, "console").await;
    browser.click("nav a[href$=letters]").await;
    browser.shows(&["63 of trigger/t", "1 to 50 of 63"]).await;
    browser.click("summary").await;
    browser.shows(&["1234567890123456789", "10.10"]).await;

    answer(202);
    browser
        .eval("[0, 0, 1].forEach(row => document.querySelectorAll('.redrive')[row].click())")
        .await;
    browser.shows(&["1 to 50 of 61"]).await;
    let sources = Vec::from_iter(
        sink.received("/")[63..].iter().map(|one| one.header("ce-source").to_owned()),
    );
    assert_eq!(sources, ["/a", "/b"]);

    browser.click("#next").await;
    browser.shows(&["51 to 61 of 61"]).await;
    browser.reload().await;
    browser.shows(&["51 to 61 of 61"]).await;
    browser.type_at("#text", "TWIN\n").await;
    browser.shows(&["1 to 1 of 1"]).await;
    // Neither a change of the form nor a later dead letter widens what is listed.
    browser.eval("document.querySelector('#text').value = ''").await;
    answer(500);
    server.post(100..105, "twin").await;
    server.drained().await;
    browser.click("#purge-all").await;
    browser.shows(&["Delete 1 dead letter(s) for good?"]).await;
    browser.screenshot("confirm").await;
    browser.click("#confirm").await;
    browser.shows(&["Purged 1.", "1 to 50 of 65"]).await;

    // A question does not follow to another page.
    browser.click("#purge-all").await;
    browser.shows(&["Delete 65 dead letter(s) for good? They are of trigger/t."]).await;
    browser.eval("location.hash = '#/overview'").await;
    until("the question to close", async || {
        (browser.eval("!document.querySelector('dialog')").await == true).then_some(())
    })
    .await;
    browser.eval("history.back()").await;
    browser.shows(&["1 to 50 of 65"]).await;

    let hanging = Sink::answering(|_| std::future::pending::<()>());
    server.reload(&manifests(&hanging.at("/"))).await;
    server.ready("trigger/t").await;
    browser.click("#redrive-all").await;
    browser.click("#confirm").await;
    hanging.first("/").await;
    browser.reload().await;
    browser.shows(&["running", "Delivered 0 of 65 so far"]).await;
    browser.set_width(390).await;
    assert_eq!(browser.eval("document.documentElement.scrollWidth <= 390").await, true);
    browser.screenshot("dead-letters-narrow").await;
    browser.click(".cancel").await;
    browser.shows(&["stopped"]).await;
    assert_eq!(server.dead_letters().await.len(), 65);
}

#[tokio::test]
#[ignore = "needs Chromium and chromedriver"]
async fn what_fails_comes_first_and_old_figures_say_so() {
    let (sink, _) = switchable(500);
    let healthy = String::from_iter((0..120).map(|number| {
        trigger(&format!("a{number}"), &sink.at(&format!("/ok/hooks/customers/{number}")), "")
    }));
    let server = Server::start_in(
        "shop",
        &(broker(ONCE) + &healthy + &trigger("returns", &sink.at("/"), "")),
        &[],
    )
    .await;
    server.event(1, "order").header("ce-subject", "4711").send().await.unwrap();
    server.drained().await;
    let browser = signed_in(&server, "console").await;
    browser.shows(&["Needs attention", "21 more are not shown", "Stored1", "4711"]).await;
    let first_rows =
        "[...document.querySelectorAll('tbody')].map(body => body.querySelector('a').text)";
    assert_eq!(browser.eval(first_rows).await, json!(["trigger/returns", "1", "trigger/returns"]));
    browser.screenshot("crowd").await;

    browser
        .eval("getSelection().selectAllChildren(document.querySelector('[data-title=Cause]'))")
        .await;
    server.post([2], "order").await;
    browser.shows(&["Stored2"]).await;
    assert_has(&browser.eval("getSelection().toString()").await.to_string(), &["answered 500"]);

    browser.type_at("input[type=search]", "Trigger/Returns ").await;
    assert_eq!(browser.eval("document.querySelectorAll('.graph > [data-key]').length").await, 3);
    browser.click("tbody a").await;
    browser
        .shows(&["kind: Trigger", "SubscriberResolved", "Latest events in broker/default"])
        .await;
    browser.screenshot("resource").await;
    // The replay ends where the backlog begins, so the page must have seen that empty.
    until("no backlog", async || (browser.eval("document.querySelector('[data-title=Dead]').textContent + document.querySelector('[data-title=Backlog]').textContent").await == "20").then_some(())).await;
    browser.click("#replay").await;
    browser.shows(&["Send 2 event(s) to trigger/returns?"]).await;
    browser.click("#confirm").await;
    browser.shows(&["replay of trigger/returns", "2 failed"]).await;

    browser.click("nav a[href*=search]").await;
    browser.type_at("#text", "4711\n").await;
    browser.shows(&["1 event(s), newest first", "dead letter"]).await;
    browser.screenshot("search").await;
    assert_eq!(browser.eval("location.hash").await, "#/search?ns=shop&text=4711");
    browser.type_at("#period", "L").await;
    server.event("fresh", "order").header("ce-subject", "4711").send().await.unwrap();
    browser.shows(&["fresh"]).await;
    assert_eq!(browser.errors().await, json!([]));

    server.process.signal(Signal::STOP);
    browser.shows(&["stale", "These figures are from"]).await;
    browser.eval("location.hash = '#/?ns=other'").await;
    assert!(!browser.shows(&["Waiting for the server"]).await.contains("fresh"));
    server.process.signal(Signal::CONT);
    browser.shows(&["live", "Nothing is declared here"]).await;
    browser.click("#doctor").await;
    browser.shows(&["trigger/returns", "As of"]).await;
}

#[tokio::test]
#[ignore = "needs Chromium and chromedriver"]
async fn a_flow_is_one_thing_and_a_test_event_can_be_paused_and_followed() {
    let sink = Sink::accepting();
    let server = Server::start(
        &pipeline(&sink)
            .replace("name: invoices}", "name: invoices, annotations: {leat.dev/history: 'true'}}"),
    )
    .await;
    server.ready("trigger/orders").await;
    let browser = signed_in(&server, "console").await;
    let boxes = browser
        .eval(
            "[...document.querySelectorAll('.graph .name')].map((name) => name.textContent).join()",
        )
        .await
        .to_string();
    assert!(boxes.contains("billing") && !boxes.contains("sequence"), "{boxes}");

    browser.eval("location.hash = '#/resource/sequence%2Fbilling'").await;
    browser.click("#pause").await;
    browser.shows(&["Resume"]).await;
    browser.eval("location.hash = '#/resource/broker%2Fdefault'").await;
    browser.shows(&["Send a test event"]).await;
    browser.eval(r#"document.querySelector('#test-event').value = '{"specversion": "1.0", "id": "7", "source": "/", "type": "order"}'"#).await;
    browser.click("#send").await;
    browser.click("#confirm").await;
    browser.shows(&["Sent 7"]).await;
    browser.screenshot("broker").await;
    // The server has counted it, so a page that is opened later shows it too.
    browser.eval("location.hash = '#/'").await;
    browser.shows(&["● backlog 1"]).await;
    browser.reload().await;
    browser.shows(&["● backlog 1"]).await;
    browser.screenshot("flow").await;
    assert!(sink.received("/ok").is_empty());

    browser.eval("location.hash = '#/resource/sequence%2Fbilling'").await;
    browser.shows(&["Resume"]).await;
    browser.click("#pause").await;
    sink.gets("/ok", [17]).await;
    server.drained().await;
    browser.eval("location.hash = '#/trace/7'").await;
    browser
        .shows(&["17: invoice", "It follows from 7, through trigger/orders", "delivery: 202"])
        .await;
    browser.screenshot("followed").await;
    browser.eval("location.hash = '#/resource/trigger%2Finvoices'").await;
    browser.click("#history").await;
    browser.shows(&["202", " ms"]).await;
    browser.screenshot("history").await;

    browser.eval("location.hash = '#/filter'").await;
    browser.type_at("#filters", "- prefix: {type: refund}").await;
    browser.type_at("#cesql", "TRUE AND TRUE OR FALSE\n").await;
    browser.shows(&["Your filtersno match", "add parentheses"]).await;
    assert_eq!(browser.errors().await, json!([]));
}

#[cfg(feature = "kafka")]
#[tokio::test]
#[ignore = "needs Chromium, chromedriver and Kafka"]
async fn on_kafka_it_shows_and_repairs_what_either_of_two_replicas_did() {
    let ((sink, answer), kafka) = (switchable(500), Kafka::shared());
    let manifests = broker(ONCE) + &with(&trigger("t", &sink.at("/"), ""), &[("history", "true")]);
    let (here, there) = (kafka.for_all(&manifests).await, kafka.for_all(&manifests).await);
    let mut posted = 0;
    until("both to deliver", async || {
        there.post(posted..posted + 5, "order").await;
        posted += 5;
        there.drained().await;
        let failed =
            async |server: &Server| server.metric("deliveries_total", &["failed"]).await > 0.0;
        (failed(&here).await && failed(&there).await).then_some(())
    })
    .await;
    let browser = signed_in(&here, "console").await;
    browser.shows(&[&format!("Dead letters{posted}"), "Backlog0"]).await;

    browser.click("nav a[href*=letters]").await;
    answer(202);
    browser.click("#redrive-all").await;
    browser.shows(&[&format!("Send {posted} dead letter(s) again?")]).await;
    browser.click("#confirm").await;
    browser.shows(&[&format!("Delivered {posted} of {posted}"), "No dead letters"]).await;
    assert!(there.dead_letters().await.is_empty());
    assert!(there.items("history t --limit 10000").await.len() as u32 >= 2 * posted);

    browser.eval(&format!("location.hash = '#/resource/trigger%2Ft?ns={}'", kafka.namespace)).await;
    browser.click("#pause").await;
    browser.shows(&["Resume", "do the same on any other replica"]).await;
    there.diagnosed("another replica has other Triggers").await;
    assert_eq!(browser.errors().await, json!([]));
}
