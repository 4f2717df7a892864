mod console;
mod dead_letters;
mod doctor;
mod repairs;
mod search;
mod story;
mod telemetry;
mod trace;

use std::sync::Arc;
use std::sync::atomic::{AtomicU16, Ordering};

use axum::http::StatusCode;
use serde_json::{Value, json};

use crate::harness::*;

const ONCE: &str = "delivery: {retry: 0}";
const HOSTILE: &str = "<img src=x onerror=document.title='owned'>\u{1b}[31m";

/// A sink whose status the test sets. A failure has a hostile body.
fn switchable(status: u16) -> (Sink, impl Fn(u16)) {
    let status = Arc::new(AtomicU16::new(status));
    let shared = status.clone();
    let sink = Sink::answering(move |received| {
        let status =
            if received.path.starts_with("/ok") { 202 } else { shared.load(Ordering::SeqCst) };
        async move { (StatusCode::from_u16(status).unwrap(), HOSTILE) }
    });
    (sink, move |new| status.store(new, Ordering::SeqCst))
}

impl Server {
    /// Returns what `leat trace` says of the delivery to `subscriber`, for the event's first
    /// arrival.
    pub async fn traced(&self, id: impl std::fmt::Display, subscriber: &str) -> Value {
        let trace = self.json(&format!("trace {id}")).await;
        let mut deliveries = trace["items"][0]["deliveries"].as_array().into_iter().flatten();
        deliveries
            .find(|delivery| delivery["subscriber"] == subscriber)
            .cloned()
            .unwrap_or_default()
    }

    pub async fn traced_as(&self, id: u32, subscriber: &str, state: &str) -> Value {
        until(state, async || {
            Some(self.traced(id, subscriber).await).filter(|delivery| delivery["state"] == state)
        })
        .await
    }

    pub async fn status_row(&self, subscriber: &str) -> Value {
        self.json(&format!("status {subscriber}")).await["items"][0].take()
    }

    async fn dead_ids(&self, words: &str) -> Vec<u32> {
        let list = self.json(format!("dlq list {words}").trim_end()).await;
        let ids = list["items"]
            .as_array()
            .unwrap()
            .iter()
            .map(|dead_letter| dead_letter["id"].as_str().unwrap().parse().unwrap());
        ids.collect::<std::collections::BTreeSet<_>>().into_iter().collect()
    }
}
