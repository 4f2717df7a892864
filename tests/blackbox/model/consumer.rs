//! Consumes a PullSink on behalf of a part's sink.

use std::time::Duration;

use serde_json::{Value, json};
use tokio::sync::watch;

use super::history::{History, SinkRole, as_received};
use super::topology::Id;
use crate::harness::client;

/// `base` is the address under which the server has its PullSinks, which changes with each start.
pub async fn consume(history: History, base: watch::Receiver<String>, (id, address): (Id, u32)) {
    let (http, path, mut index) = (client().build().unwrap(), SinkRole::Take.path(id, address), 0);
    loop {
        let url = format!("{}{id}-{address}", *base.borrow());
        let call = async |action: &str, body: Value| {
            http.post(format!("{url}/{action}"))
                .json(&body)
                .send()
                .await?
                .error_for_status()?
                .json::<Value>()
                .await
        };
        let Ok(received) = call("receive", json!({"max": 10, "wait": 1, "lease": 30})).await else {
            // The PullSink is not there, or the server is not.
            tokio::time::sleep(Duration::from_millis(200)).await;
            continue;
        };
        for message in received["messages"].as_array().unwrap() {
            let event = leat_event::json::decode(message["event"].to_string().as_bytes()).unwrap();
            index += 1;
            let status = history.answer(&as_received(&event, &path, index)).status();
            let body = json!({"receipts": [message["receipt"]], "retry": status.is_server_error()});
            if call(if status.is_success() { "ack" } else { "nack" }, body).await.is_err() {
                break;
            }
        }
    }
}
