use base64::prelude::{BASE64_STANDARD, Engine};
use futures_util::{StreamExt, stream};
use leat_platform::signatures::{Digest, SigningKey};
use tokio::process::Command;

use super::*;

#[tokio::test]
async fn the_shop_reshapes_a_signed_webhook_batches_it_and_reminds_a_day_later() {
    let sink = Sink::accepting();
    let manifests = include_str!("../../../examples/shop/shop.yaml")
        .replace("http://127.0.0.1:9000", &sink.url);
    let mut server = Server::start(&manifests).await;
    let first = 8_209_829_119_461_545_081_u64;
    for (id, topic) in (first..first + 30)
        .map(|id| (id, "orders/create"))
        .chain([(first, "orders/create"), (1, "carts/update")])
    {
        let body = json!({"id": id, "email": "Jo@example.com", "line_items": [{"price": "9.50", "quantity": 2}]}).to_string();
        let signature = BASE64_STANDARD
            .encode(SigningKey::new(Digest::Sha256, b"change-me").sign("", body.as_bytes()));
        let request = server
            .http
            .post(server.url_of("webhooksources", "shop"))
            .header("content-type", "application/json");
        assert!(
            status_of(
                request
                    .header("x-shopify-topic", topic)
                    .header("x-shopify-hmac-sha256", signature)
                    .body(body)
            )
            .await
                < 300
        );
    }
    let stored = || {
        Vec::from_iter(
            sink.received("/warehouse")
                .iter()
                .flat_map(|batch| batch.json().as_array().unwrap().clone()),
        )
    };
    until("the warehouse", async || (stored().len() == 30).then_some(())).await;
    let order = stored().into_iter().find(|order| order["id"] == format!("order-{first}")).unwrap();
    assert_eq!(order["data"], json!({"order": first, "email": "jo@example.com", "total": 19}));
    assert!(sink.received("/warehouse").len() < 30);

    server.crash_and_restart().await;
    until("the reminders", async || {
        (server.status_row("reminder").await["delayed"] == 30).then_some(())
    })
    .await;
    let due: jiff::Timestamp =
        server.traced(format!("order-{first}"), "trigger/reminder").await["due"]
            .as_str()
            .unwrap()
            .parse()
            .unwrap();
    assert_eq!(due.duration_since(jiff::Timestamp::now()).as_hours(), 23);
    server.leat("doctor").await.ok();
    assert!(sink.received("/reminder").is_empty());
    server.reload(&manifests.replace("P1D", "PT1S")).await;
    sink.requests("/reminder", 30).await;
}

#[tokio::test]
async fn two_hundred_customers_each_get_only_their_own_signed_webhooks() {
    let sink = Sink::answering(|received| async move {
        match &*received.path {
            "/c0" => std::future::pending().await,
            "/c1" => StatusCode::GONE,
            _ => StatusCode::OK,
        }
    });
    let server = Server::start_with(
        include_str!("../../../examples/customers/customers.yaml"),
        &["--external-allow=127.0.0.1"],
    )
    .await;
    let customer = async |words: &[&str]| {
        let mut command =
            Command::new(concat!(env!("CARGO_MANIFEST_DIR"), "/examples/customers/customer"));
        run(
            command
                .args(words)
                .env("LEAT", env!("CARGO_BIN_EXE_leat"))
                .current_dir(server.path("")),
            "",
        )
        .await
    };
    let add = async |number: u32| {
        customer(&["add", &format!("c{number}"), &sink.at(&format!("/c{number}"))]).await.ok()
    };
    let keys: Vec<_> = stream::iter(0..200).map(add).buffered(4).collect().await;
    customer(&["add", "x", "http://127.0.0.1/\"}"]).await.refused();
    let post_all = async |id: u32| {
        for number in 0..200 {
            assert_eq!(
                status_of(
                    server
                        .event(id, "invoice.paid")
                        .header("ce-customer", format!("c{number}"))
                        .json(&json!({"invoice": number}))
                )
                .await,
                202
            );
        }
    };
    let have = async |count: usize| {
        until("the Triggers", async || {
            (server.json("status").await["items"].as_array()?.len() == count).then_some(())
        })
        .await
    };
    have(200).await;
    post_all(1).await;
    for (number, key) in keys.iter().enumerate() {
        let received = sink.first(&format!("/c{number}")).await;
        standardwebhooks::Webhook::new(key.trim())
            .unwrap()
            .verify(&received.body, &received.headers)
            .unwrap();
        assert_eq!(received.json(), json!({"invoice": number}));
    }
    until("the pause", async || (server.status_row("c1").await["paused"] == true).then_some(()))
        .await;
    for number in 180..200 {
        customer(&["remove", &format!("c{number}")]).await.ok();
    }
    have(180).await;
    post_all(2).await;
    for number in 2..180 {
        sink.gets(&format!("/c{number}"), [1, 2]).await;
    }
    assert!(
        [1].into_iter()
            .chain(180..200)
            .all(|number| sink.received(&format!("/c{number}")).len() == 1)
    );
}
