//! What the tests of the shared backends have in common.

use super::{Received, Server, until};

/// Posts events whose partition key is their number modulo five.
pub async fn post_keyed(server: &Server, numbers: impl IntoIterator<Item = u32>) {
    for number in numbers {
        let request = server.event(number, "t").header("ce-partitionkey", number % 5);
        assert_eq!(request.send().await.unwrap().status(), 202);
    }
}

/// Asserts that each key's events first arrived in the order of their numbers.
#[track_caller]
pub fn assert_in_order(received: &[Received]) {
    let mut next = [0, 1, 2, 3, 4];
    for number in received.iter().map(Received::number) {
        let next = &mut next[number as usize % 5];
        assert!(number <= *next, "{number} came before {next}");
        *next = (number + 5).max(*next);
    }
}

/// Posts each event until it is accepted, as a producer should.
pub async fn post_patiently(server: &Server, numbers: std::ops::Range<u32>) {
    for number in numbers {
        until("the server to take an event", async || {
            let request = server.event(number, "t").header("ce-partitionkey", number % 5);
            let status = request.send().await.unwrap().status();
            assert!(status == 202 || status == 503, "{status}");
            (status == 202).then_some(())
        })
        .await;
    }
}

pub async fn not_ready(server: &Server, resource: &str, cause: &str) {
    until(cause, async || {
        server.condition(resource, "Ready", "False").await.to_string().contains(cause).then_some(())
    })
    .await;
}
