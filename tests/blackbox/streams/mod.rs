//! Tests with NATS and RabbitMQ. Most need a server at `NATS_URL` or `RABBITMQ_URL`, and the others
//! start their own.

mod knative;
mod outages;
mod replicas;
mod rotation;
mod security;
mod sources;

use async_nats::jetstream;
use lapin::options::{BasicPublishOptions, QueueDeclareOptions};
use lapin::types::{AMQPValue, FieldTable};
use lapin::{BasicProperties, Connection};
use serde_json::{Value, json};

use crate::harness::*;

async fn nats(url: &str) -> jetstream::Context {
    jetstream::new(async_nats::connect(Vec::from_iter(url.split(','))).await.unwrap())
}

/// Calls JetStream's API.
async fn call(nats: &jetstream::Context, method: &str, body: Value) -> Value {
    let answer: Value = nats.request(method.to_owned(), &body).await.unwrap();
    assert!(answer["error"].is_null(), "{method}: {answer}");
    answer
}

async fn create_stream(nats: &jetstream::Context, name: &str, subject: &str) {
    call(nats, &format!("STREAM.CREATE.{name}"), json!({"name": name, "subjects": [subject]}))
        .await;
}

/// A client of RabbitMQ's, whose publishes are confirmed.
struct Amqp {
    channel: lapin::Channel,
    _connection: Connection,
}

impl Amqp {
    async fn connect(url: &str) -> Self {
        let connection = Connection::connect(url, Default::default()).await.unwrap();
        let channel = connection.create_channel().await.unwrap();
        channel.confirm_select(Default::default()).await.unwrap();
        Self { channel, _connection: connection }
    }

    /// Declares a queue unless it exists, and returns how many messages are ready in it.
    async fn queue(&self, name: &str) -> u32 {
        let options = QueueDeclareOptions { durable: true, ..Default::default() };
        self.channel
            .queue_declare(name.into(), options, Default::default())
            .await
            .unwrap()
            .message_count()
    }

    async fn publish(
        &self,
        (exchange, key): (&str, &str),
        properties: BasicProperties,
        body: &str,
    ) {
        let options = BasicPublishOptions::default();
        let sent = self.channel.basic_publish(
            exchange.into(),
            key.into(),
            options,
            body.as_bytes(),
            properties,
        );
        assert!(sent.await.unwrap().await.unwrap().is_ack());
    }
}

fn with_headers(headers: &[(&str, &str)]) -> BasicProperties {
    let mut table = FieldTable::default();
    for (name, value) in headers {
        table.insert((*name).into(), AMQPValue::LongString((*value).into()));
    }
    BasicProperties::default().with_headers(table)
}

fn structured(id: u32) -> String {
    json!({"specversion": "1.0", "id": id.to_string(), "source": "/old", "type": "t"}).to_string()
}

fn v1alpha1(group: &str, kind: &str, name: &str, spec: &str) -> String {
    resource(group, kind, name, spec).replacen("/v1,", "/v1alpha1,", 1)
}

fn nats_source(name: &str, sink: &str, spec: &str) -> String {
    resource("leat.dev", "NatsSource", name, &format!("sink: {{uri: '{sink}'}}, {spec}"))
}

fn rabbitmq_source(name: &str, sink: &str, resources: &str, spec: &str) -> String {
    let spec = format!("sink: {{uri: '{sink}'}}, rabbitmqResourcesConfig: {{{resources}}}, {spec}");
    v1alpha1("sources.knative.dev", "RabbitmqSource", name, &spec)
}

/// A ConfigMap or a Secret in Knative's namespace. It is JSON, so that the harness leaves it there.
fn in_knative(kind: &str, name: &str, entries: Value) -> String {
    let field = if kind == "Secret" { "stringData" } else { "data" };
    let metadata = json!({"name": name, "namespace": "knative-eventing"});
    format!(
        "---\n{}\n",
        json!({"apiVersion": "v1", "kind": kind, "metadata": metadata, field: entries})
    )
}

/// The name of a stream of the Broker `default`.
fn stream_of(tenant: &Tenant, suffix: &str) -> String {
    match tenant.on {
        Streams::Nats => format!("LEAT_brokers_{}_default_{suffix}", tenant.namespace),
        Streams::Rabbitmq => format!("leat.brokers.{}.default.{suffix}", tenant.namespace),
    }
}

async fn delete_stream(tenant: &Tenant, suffix: &str) {
    let name = stream_of(tenant, suffix);
    match tenant.on {
        Streams::Nats => drop(nats(&tenant.url).await.delete_stream(name).await.unwrap()),
        Streams::Rabbitmq => {
            Amqp::connect(&tenant.url)
                .await
                .channel
                .queue_delete(name.into(), Default::default())
                .await
                .unwrap();
        }
    }
}

/// Posts events until each of the replicas has delivered some, and returns the next free number.
async fn until_shared(replicas: &[&Server], mut number: u32) -> u32 {
    let mut before = Vec::new();
    for replica in replicas {
        before.push(replica.metric("deliveries_total", &[]).await);
    }
    for (replica, before) in replicas.iter().zip(before) {
        until("each replica to deliver", async || {
            replicas[0].post([number], "t").await;
            number += 1;
            (replica.metric("deliveries_total", &[]).await > before).then_some(())
        })
        .await;
    }
    number
}
