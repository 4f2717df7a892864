//! What is particular to RabbitMQ.

use std::task::Poll;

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
    let none_left = async { while consumers().await > 0 {} };
    tokio::time::timeout(Duration::from_secs(30), none_left).await.expect("a consumer is left");
}
