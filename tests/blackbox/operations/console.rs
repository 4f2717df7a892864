use super::*;

#[tokio::test]
async fn its_token_opens_the_operations_and_nothing_else() {
    let server = Server::start(&broker("")).await;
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
    let renewal = server
        .http
        .post(format!("{base}/leat/v1/sessions"))
        .bearer_auth(token)
        .send()
        .await
        .unwrap();
    assert_has(&renewal.text().await.unwrap(), &["no operation"]);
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
    server.post(1..3, "invoice.due").await;
    server.drained().await;

    browser.open(&format!("http://{}", server.address("admin"))).await;
    assert!(!browser.shows(&["Sign in", "leat console"]).await.contains("billing"));
    browser.open(server.leat("console").await.ok().trim()).await;
    browser.shows(&["visitor", "greeter", "billing", "failing"]).await;
    assert_eq!(browser.eval("location.hash").await, "#/");
    browser.errors().await;
    let samples = if std::env::var("SCREENSHOTS").is_ok() { 45 } else { 3 };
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
    browser.type_at("main select", "t").await;
    browser.type_at("#redrive-all", "\n").await;
    browser.shows(&["Delivered 3 of 3", "No dead letters"]).await;
    assert_eq!((sink.received("/billing").len(), browser.errors().await), (6, json!([])));
}
