//! `leat send`.

use std::io::{self, Write};
use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, anyhow, bail};
use leat_event::http::Format;
use leat_event::{Event, Printable};
use reqwest::header::{AUTHORIZATION, HeaderMap};
use url::Url;

use crate::events::{Attributes, read_events};

const MAX_ANSWER_BYTES: usize = 64 * 1024;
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
    /// The bearer token that the address demands
    #[arg(long, env = "LEAT_TOKEN", hide_env_values = true)]
    token: Option<String>,
    /// Certificates to trust, in PEM, instead of the system's
    #[arg(long, value_name = "PATH")]
    ca_file: Option<PathBuf>,
}

pub async fn run(options: Options) -> anyhow::Result<()> {
    let events = match &options.events {
        Some(path) => {
            read_events(path).with_context(|| format!("cannot send {}", path.display()))?
        }
        None => vec![options.attributes.event()?],
    };
    let format = if options.structured { Format::Structured } else { Format::Binary };
    let client = options.client(&options.url)?;
    for (sent, event) in events.iter().enumerate() {
        let progress = if events.len() > 1 {
            format!(", after {sent} of {}", events.len())
        } else {
            String::new()
        };
        post(&client, &options.url, event, format)
            .await
            .with_context(|| format!("cannot send event {:?}{progress}", event.id()))?;
        // Sending goes on even if nobody reads this.
        let _ = writeln!(io::stdout(), "sent {}", Printable(&event.id()));
    }
    Ok(())
}

impl Options {
    fn client(&self, url: &Url) -> anyhow::Result<reqwest::Client> {
        let mut client = reqwest::Client::builder()
            .user_agent(leat_platform::http_client::USER_AGENT)
            .timeout(TIMEOUT)
            .redirect(reqwest::redirect::Policy::none());
        if leat_platform::proxy::for_url(url)?.is_none() {
            client = client.no_proxy();
        }
        if let Some(token) = &self.token {
            let value = format!("Bearer {}", token.trim())
                .parse()
                .context("the token is not one line of text")?;
            client = client.default_headers(HeaderMap::from_iter([(AUTHORIZATION, value)]));
        }
        if let Some(path) = &self.ca_file {
            let pem =
                std::fs::read(path).with_context(|| format!("cannot read {}", path.display()))?;
            client = client.tls_certs_only(reqwest::Certificate::from_pem_bundle(&pem)?);
        }
        Ok(client.build()?)
    }
}

async fn post(
    client: &reqwest::Client,
    url: &Url,
    event: &Event,
    format: Format,
) -> anyhow::Result<()> {
    let mut headers = HeaderMap::new();
    let body = leat_event::http::encode(event, format, &mut headers);
    let mut response =
        client.post(url.clone()).headers(headers).body(body).send().await.map_err(|error| {
            let origin = url.origin().ascii_serialization();
            let failed = anyhow::Error::new(error.without_url());
            anyhow!(
                "no answer from {origin} ({}); is `leat serve` running there?",
                failed.root_cause()
            )
        })?;
    if response.status().is_success() {
        return Ok(());
    }
    let mut answer = Vec::new();
    while answer.len() < MAX_ANSWER_BYTES
        && let Ok(Some(chunk)) = response.chunk().await
    {
        answer.extend(chunk);
    }
    let problem: serde_json::Value = serde_json::from_slice(&answer).unwrap_or_default();
    let text = String::from_utf8_lossy(&answer);
    bail!("{}: {:.1000}", response.status(), problem["detail"].as_str().unwrap_or(&text))
}
