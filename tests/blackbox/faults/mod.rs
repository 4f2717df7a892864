//! Tests that inject faults. The subscriber that they check is always the Trigger `t`.

mod checker;
mod disk;
mod machine;
mod peers;
mod soak;

use std::time::Duration;

use axum::http::StatusCode;
use rustix::process::Signal;
use tokio::process::Command;

use self::checker::Checker;
use crate::harness::*;

const PATIENT: &str = "delivery: {retry: 1000000, backoffDelay: PT0.01S, backoffMax: PT0.2S}";

fn checked(sink: &Sink, delivery: &str) -> String {
    broker("") + &trigger("t", &sink.at("/"), delivery)
}

impl Checker {
    fn mend(&self, sink: &mut Sink) {
        let checker = self.clone();
        sink.answer(move |received| std::future::ready(checker.note(&received, StatusCode::OK)));
    }

    fn flaky_sink(&self, seed: u64) -> Sink {
        let (checker, random) = (
            self.clone(),
            std::sync::Arc::new(parking_lot::Mutex::new(fastrand::Rng::with_seed(seed))),
        );
        Sink::answering(move |received| {
            let status = if random.lock().u8(..3) == 0 {
                StatusCode::INTERNAL_SERVER_ERROR
            } else {
                StatusCode::OK
            };
            std::future::ready(checker.note(&received, status))
        })
    }
}
