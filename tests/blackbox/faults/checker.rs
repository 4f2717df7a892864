//! What must hold through any fault: each event that got a 202 is delivered or dead-lettered,
//! unchanged, and none appears that was not sent.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering::SeqCst};

use axum::http::StatusCode;
use parking_lot::Mutex;
use tokio::task::JoinSet;

use crate::harness::*;

#[derive(Clone, Default)]
pub struct Checker(Arc<Books>);

#[derive(Default)]
struct Books {
    sent: AtomicU32,
    accepted: Mutex<BTreeSet<u32>>,
    /// With how often.
    taken: Mutex<BTreeMap<u32, u32>>,
    strange: Mutex<Vec<u32>>,
}

fn body(number: u32) -> String {
    format!("{number};").repeat(number as usize % 97 + 1)
}

impl Checker {
    pub fn accepted(&self) -> usize {
        self.0.accepted.lock().len()
    }

    /// For a sink that answers with `status`.
    pub fn note(&self, received: &Received, status: StatusCode) -> StatusCode {
        self.inspect(received.number(), &received.body);
        if status.is_success() {
            *self.0.taken.lock().entry(received.number()).or_default() += 1;
        }
        status
    }

    pub fn sink(&self) -> Sink {
        let own = self.clone();
        Sink::answering(move |received| std::future::ready(own.note(&received, StatusCode::OK)))
    }

    pub async fn post(
        &self,
        http: &reqwest::Client,
        url: &str,
    ) -> reqwest::Result<reqwest::Response> {
        let number = self.0.sent.fetch_add(1, SeqCst);
        let response = event(http, url, number, "t")
            .header("content-type", "text/plain")
            .body(body(number))
            .send()
            .await?;
        self.0.accepted.lock().extend((response.status() == 202).then_some(number));
        Ok(response)
    }

    pub async fn post_some(&self, server: &Server, count: usize) {
        for _ in 0..count {
            assert_eq!(self.post(&server.http, &server.broker_url()).await.unwrap().status(), 202);
        }
    }

    /// Eight producers, which end when the server does.
    pub fn load(&self, server: &Server) -> JoinSet<()> {
        let produce = |_| {
            let (own, http, url) = (self.clone(), server.http.clone(), server.broker_url());
            async move { while own.post(&http, &url).await.is_ok() {} }
        };
        (0..8).map(produce).collect()
    }

    /// Returns how many accepted events are neither delivered nor dead letters.
    pub async fn lost(&self, server: &Server) -> usize {
        server.leat("status t --wait-drained").await.ok();
        let mut dead = BTreeSet::new();
        for letter in
            server.dead_letters().await.iter().filter(|own| own["subscriber"] == "trigger/t")
        {
            let number = letter["id"].as_str().unwrap().parse().unwrap();
            self.inspect(number, letter["event"]["data"].as_str().unwrap().as_bytes());
            dead.insert(number);
        }
        assert_eq!(*self.0.strange.lock(), [0_u32; 0], "these were changed, or never sent");
        let (accepted, taken) = (self.0.accepted.lock(), self.0.taken.lock());
        let duplicates: u32 = taken.values().map(|times| times - 1).sum();
        println!(
            "{} accepted, {} delivered, {} dead, {duplicates} duplicates",
            accepted.len(),
            taken.len(),
            dead.len()
        );
        accepted.iter().filter(|own| !taken.contains_key(own) && !dead.contains(own)).count()
    }

    fn inspect(&self, number: u32, data: &[u8]) {
        if number >= self.0.sent.load(SeqCst) || data != body(number).as_bytes() {
            self.0.strange.lock().push(number);
        }
    }
}
