//! `leat send`.

use std::io::{self, Write};
use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, anyhow};
use leat_event::http::Format;
use leat_event::{Event, Printable};

use leat_broker::Printer;
use url::Url;

use crate::events::{Attributes, read_events};
use crate::poster::{Access, event_request, no_answer, refusal};

const MAX_REPLY_BYTES: usize = 64 * 1024 * 1024;
const TIMEOUT: Duration = Duration::from_secs(60);

#[derive(Debug, clap::Args)]
pub struct Options {
    /// Where to post
    #[arg(default_value = "http://127.0.0.1:8080/default/default")]
    url: Url,
    /// Whole events in JSON instead: one, an array, or one on each line; - is standard input
    #[arg(short = 'f', long = "filename", value_name = "PATH", conflicts_with = "Attributes")]
    events: Option<PathBuf>,
    #[command(flatten)]
    attributes: Attributes,
    /// Send in structured mode
    #[arg(long)]
    structured: bool,
    #[command(flatten)]
    access: Access,
}

pub async fn run(options: Options) -> anyhow::Result<()> {
    let events = match &options.events {
        Some(path) => {
            read_events(path).with_context(|| format!("cannot send {}", path.display()))?
        }
        None => vec![options.attributes.event()?],
    };
    let format = if options.structured { Format::Structured } else { Format::Binary };
    let client = options.access.client(&options.url, TIMEOUT)?;
    for (sent, event) in events.iter().enumerate() {
        let progress = if events.len() > 1 {
            format!(", after {sent} of {}", events.len())
        } else {
            String::new()
        };
        let (is_repeat, replies) = post(&client, &options.url, event, format)
            .await
            .with_context(|| format!("cannot send event {:?}{progress}", event.id()))?;
        // Sending goes on even if nobody reads this.
        let note =
            if is_repeat { ", which was dropped as a repeat within the dedup-window" } else { "" };
        let _ = writeln!(io::stdout(), "sent {}{note}", Printable(&event.id()));
        let _ = Printer::Text("Reply".into()).print(&replies).await;
    }
    Ok(())
}

/// Returns whether it was dropped as a repeat, and the replies, such as the answer of a RequestReply.
async fn post(
    client: &reqwest::Client,
    url: &Url,
    event: &Event,
    format: Format,
) -> anyhow::Result<(bool, Vec<Event>)> {
    let sent = event_request(client, url, event, format).send().await;
    let response =
        sent.map_err(|error| anyhow!("{}; is `leat serve` running there?", no_answer(url, error)))?;
    if !response.status().is_success() {
        return Err(refusal(response).await);
    }
    if response.status() != 200 || !leat_event::http::claims_event(response.headers()) {
        return Ok((response.headers().contains_key(leat_broker::ingress::REPEATS), Vec::new()));
    }
    let headers = response.headers().clone();
    let body = axum::body::Body::new(axum::http::Response::from(response).into_body());
    let body = axum::body::to_bytes(body, MAX_REPLY_BYTES)
        .await
        .context("it was sent, but its reply cannot be read")?;
    Ok((
        false,
        leat_event::http::decode(&headers, body)
            .context("it was sent, but its reply is not valid")?,
    ))
}
