//! The fault model's oracle, for a test that brings its own fault and has one Trigger to check.

use std::collections::HashSet;

use axum::http::StatusCode;
use tokio::task::JoinSet;

use crate::harness::*;
use crate::model::history::{Disruption, History, SinkRole, Tick};
use crate::model::oracle::{Fault, Oracle};
use crate::model::topology::{Controls, Holder, Id, Kind, Part, Topology};

const BROKER: Id = 1;
const TRIGGER: Id = 2;

#[derive(Clone)]
pub struct Checker(History);

impl Default for Checker {
    fn default() -> Self {
        let parts = vec![Part { id: TRIGGER, types: u8::MAX, ..Part::default() }];
        let broker = Holder { kind: Kind::Broker, controls: Controls::default(), parts };
        let history = History::default();
        history.lock().begin_version(Topology { holders: [(BROKER, broker)].into() });
        // These faults may cause a repeated delivery at any time.
        history.lock().disruptions.push(Disruption { from: 0, until: Tick::MAX, part: None });
        history.lock().limits_retries = true;
        Self(history)
    }
}

impl Checker {
    pub fn accepted(&self) -> usize {
        self.0.lock().posts.iter().filter(|post| post.is_accepted).count()
    }

    /// Records a request that the sink answers with `status`, and returns that status.
    pub fn note(&self, received: &Received, status: StatusCode) -> StatusCode {
        self.0.receive(received, (TRIGGER, SinkRole::Take, 0), status);
        status
    }

    pub fn sink(&self) -> Sink {
        let checker = self.clone();
        Sink::answering(move |received| std::future::ready(checker.note(&received, StatusCode::OK)))
    }

    pub async fn post(
        &self,
        http: &reqwest::Client,
        url: &str,
    ) -> reqwest::Result<reqwest::Response> {
        self.0.post(http, BROKER, url).await
    }

    pub async fn post_some(&self, server: &Server, count: usize) {
        for _ in 0..count {
            assert_eq!(self.post(&server.http, &server.broker_url()).await.unwrap().status(), 202);
        }
    }

    /// Starts eight producers, which post until the server stops.
    pub fn load(&self, server: &Server) -> JoinSet<()> {
        let produce = |_| {
            let (checker, http, url) = (self.clone(), server.http.clone(), server.broker_url());
            async move { while checker.post(&http, &url).await.is_ok() {} }
        };
        (0..8).map(produce).collect()
    }

    /// Returns how many accepted events are neither delivered nor dead letters. Any other fault
    /// fails the test.
    pub async fn lost(&self, server: &Server) -> usize {
        server.leat("status t --wait-drained").await.ok();
        let letters = server.dead_letters().await;
        let letters = letters.iter().filter(|letter| letter["subscriber"] == "trigger/t");
        let numbers = letters.map(|letter| letter["id"].as_str().unwrap().parse().unwrap());
        let letters = HashSet::from_iter(numbers.map(|number| (number, TRIGGER)));
        let violations = Oracle::judge(&self.0.lock(), &letters);
        assert!(violations.iter().all(|(fault, _)| *fault == Fault::Lost), "{violations:?}");
        violations.len()
    }
}
