use std::io::{self, Write};
use std::time::Duration;

use anyhow::{Context, ensure};
use leat_apiserver::api::Pause;
use leat_operations::short_name;
use leat_resources::kinds::TRIGGER;
use leat_resources::settings::PAUSED;
use reqwest::Method;
use reqwest::header::CONTENT_TYPE;
use serde_json::{Value, json};
use tokio::time::{sleep, timeout};

use super::Answer;
use crate::client::connection::Client;
use crate::client::{ConnectOptions, key_of};

const TIMEOUT: Duration = Duration::from_secs(30);
const POLL_INTERVAL: Duration = Duration::from_millis(20);

#[derive(Debug, clap::Args)]
pub struct Options {
    /// A Trigger's name, or KIND/NAME of a Subscription, a Sequence, a Parallel, or a source
    /// that reads Kafka, NATS or RabbitMQ
    subscriber: String,
    #[command(flatten)]
    connect: ConnectOptions,
}

/// Pauses or resumes a subscriber, and returns once the change has taken effect.
pub async fn run(options: Options, is_paused: bool) -> anyhow::Result<()> {
    let client = options.connect.connect().await?;
    let key = key_of(&options.subscriber, &TRIGGER, &client)?;
    ensure!(
        key.kind.takes(&PAUSED),
        "a {} cannot be paused; name a Trigger, a Subscription, a flow, or a source that reads Kafka, NATS or RabbitMQ",
        key.kind.name
    );
    let patched = store(&client, &Pause::new(key.clone(), is_paused)).await?;
    let owner = &patched["metadata"]["ownerReferences"][0];
    if let Some((kind, name)) = owner["kind"].as_str().zip(owner["name"].as_str())
        && !is_paused
    {
        let flow = key_of(&format!("{kind}/{name}"), &TRIGGER, &client)?;
        let declared = client.json(client.resource(Method::GET, &flow)).await?;
        let flow = short_name(&flow);
        ensure!(
            declared["metadata"]["annotations"][PAUSED.name] != "true",
            "it is paused along with its flow; see `leat resume {flow}`"
        );
    }
    let request = json!({"namespace": key.namespace, "resource": short_name(&key)});
    // There is no need to wait for a subscriber that is not subscribed yet: it delivers nothing,
    // and will start with the new setting.
    let in_force = async {
        while let Ok(mut answer) =
            Answer::to(&client, "status", &request).await.map(Answer::without_warnings)
            && let Ok(rows) = answer.all().await
        {
            if rows.iter().all(|row| row["exists"] != true || row["paused"] == is_paused)
                && answer.result["lagging"] != true
            {
                return answer.result["shared"] == true;
            }
            sleep(POLL_INTERVAL).await;
        }
        false
    };
    let is_shared = timeout(TIMEOUT, in_force)
        .await
        .ok()
        .context("the change is stored, but not yet in force; see `leat doctor`")?;
    if is_shared {
        crate::client::warn_of_other_replicas();
    }
    Ok(writeln!(
        io::stdout(),
        "{} {}",
        short_name(&key),
        if is_paused { "paused" } else { "resumed" }
    )?)
}

/// Returns the resource as it is afterwards.
pub(super) async fn store(client: &Client, Pause { key, patch }: &Pause) -> anyhow::Result<Value> {
    let request =
        client.resource(Method::PATCH, key).header(CONTENT_TYPE, "application/merge-patch+json");
    client.json(request.body(patch.to_string())).await
}
