//! What is particular to RabbitMQ.

use std::cell::{Cell, RefCell};
use std::path::Path;
use std::task::Poll;

use futures_util::future::join_all;
use lapin::options::QueueDeclareOptions;

use super::contract::Backend;
use super::streams::{On, Rabbitmq};
use super::*;
use crate::backends::{Mapping, rabbitmq};

async fn amqp() -> lapin::Channel {
    let url = std::env::var("RABBITMQ_URL").expect("see CONTRIBUTING.md");
    let connection = lapin::Connection::connect(&url, Default::default()).await.unwrap();
    connection.create_channel().await.unwrap()
}

#[tokio::test]
#[ignore = "needs RabbitMQ at RABBITMQ_URL"]
async fn a_feed_that_is_dropped_at_any_step_of_its_opening_leaves_no_consumer() {
    let (backend, amqp) = (On::<Rabbitmq>::new(ROOMY).await, amqp().await);
    let queue = format!("test-{:x}", fastrand::u64(..));
    let consumers = async || {
        let options = QueueDeclareOptions { durable: true, ..Default::default() };
        let declared = amqp.queue_declare(queue.as_str().into(), options, Default::default());
        declared.await.unwrap().consumer_count()
    };
    consumers().await;
    let spec = FeedSpec::Rabbitmq(rabbitmq::FeedSpec {
        connection: Rabbitmq::connection(),
        queue: queue.clone(),
        exchange: None,
        mapping: Mapping { kind: "t", source: "/".into(), extensions: Default::default() },
    });
    for steps in 1.. {
        let (mut opening, mut polls) = (Box::pin(backend.providers.feed(&spec)), 0);
        let is_open = std::future::poll_fn(|context| {
            polls += 1;
            match opening.as_mut().poll(context) {
                Poll::Pending if polls < steps => Poll::Pending,
                poll => Poll::Ready(poll.map(Result::unwrap).is_ready()),
            }
        });
        if is_open.await {
            break;
        }
    }
    until(async || consumers().await == 0).await;
}

#[tokio::test]
#[ignore = "needs RabbitMQ at RABBITMQ_URL"]
async fn a_rotation_under_load_keeps_each_event_once_and_in_order_until_it_is_settled() {
    const WRITERS: u64 = 40;
    let first = On::<Rabbitmq>::new(Limits { retention: Duration::ZERO, ..ROOMY }).await;
    let second = first.another().await;
    let logs = [first.log(), second.log()];
    let settle = async |next: u64| {
        logs[0].checkpoint(Partition::FIRST, vec![checkpoint("a", next, &[], &[])]).await.unwrap();
        let stored = logs[0]
            .save_filter_history(&"a".into(), Partition::FIRST, "stores the progress too".into())
            .await;
        stored.unwrap();
        logs[0].end(Partition::FIRST).await.unwrap();
        logs[0].trim().await.unwrap();
    };
    resume(&*logs[0], "a").await;
    append(&*logs[0], 0..WRITERS).await;
    settle(1).await;

    // Each writer alternates between the replicas, and goes on a little after the rotation.
    let has_rotated = Cell::new(false);
    let write = async |writer: u64| {
        let mut rounds_after = 0;
        for round in 1.. {
            let log = &logs[(round + writer) as usize % 2];
            log.append(vec![event(round * WRITERS + writer).with_data("")], Origin::Producer)
                .await
                .unwrap();
            rounds_after += u64::from(has_rotated.get());
            if rounds_after == 3 {
                return round + 1;
            }
        }
        unreachable!()
    };
    let followed = RefCell::new(Vec::new());
    let follow = async || loop {
        let from = at(followed.borrow().len() as u64);
        logs[1].wait_for(from).await;
        let page = logs[1].read(from, 1000).await.unwrap();
        assert_eq!(page.next - from.offset, page.records.len() as u64);
        followed.borrow_mut().extend(numbers(&page.records));
    };
    let run = async {
        let rotation = async {
            until(async || has_rotated_in(first.folder.path())).await;
            has_rotated.set(true);
        };
        let total: u64 = tokio::join!(join_all((0..WRITERS).map(write)), rotation).0.iter().sum();
        until(async || followed.borrow().len() as u64 >= total).await;
        total
    };
    let total = tokio::select! { total = run => total, _ = follow() => unreachable!() };

    let mut next = Vec::from_iter(0..WRITERS);
    for number in followed.borrow().iter() {
        let expected = &mut next[(number % WRITERS) as usize];
        assert_eq!(number, expected);
        *expected += WRITERS;
    }
    settle(1).await;
    let stored = async || numbers(&read_all(&*first.another().await.log(), Offset::ZERO).await);
    assert!(stored().await == followed.take(), "a later reader sees other events");

    settle(total).await;
    assert!((WRITERS..total).contains(&(stored().await.len() as u64)));
    assert_eq!(logs[0].losses().await, []);
}

/// Whether the replica with that data folder has noted a second generation.
fn has_rotated_in(folder: &Path) -> bool {
    let files = std::fs::read_dir(folder.join("stream-ids")).unwrap();
    let mut texts = files.filter_map(|file| std::fs::read_to_string(file.ok()?.path()).ok());
    texts.any(|text| text.contains(r#""number":1"#))
}

async fn until(mut is_reached: impl AsyncFnMut() -> bool) {
    let reached = async {
        while !is_reached().await {
            tokio::time::sleep(Duration::from_millis(10)).await;
        }
    };
    tokio::time::timeout(Duration::from_secs(60), reached).await.unwrap();
}
