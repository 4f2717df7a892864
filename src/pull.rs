//! `leat pull`: a consumer of a PullSink.

use std::io::{self, Write};
use std::time::Duration;

use anyhow::Context;
use futures_util::future::try_join_all;
use leat_broker::Printer;
use leat_event::http::Format;
use leat_event::{Event, Printable};
use reqwest::Client;
use serde::Deserialize;
use serde_json::value::RawValue;
use serde_json::{Value, json};
use tokio::net::TcpStream;
use tokio::time::sleep;
use tokio_util::sync::CancellationToken;
use url::Url;

use crate::logging;
use crate::poster::{Access, event_request, no_answer, refusal};
use crate::signals::StopSignals;

/// A lease is extended for as long as its event is being handled, so it can be short.
const LEASE: Duration = Duration::from_secs(30);
const WAIT: Duration = Duration::from_secs(20);
const FORWARD_TIMEOUT: Duration = Duration::from_secs(600);
const PAUSE: Duration = Duration::from_secs(1);
const EVENTS_AT_ONCE: u64 = 16;

#[derive(Debug, clap::Args)]
pub struct Options {
    /// The PullSink's address
    url: Url,
    /// Post each event here instead of printing it. The answer decides, as a subscriber's would
    #[arg(long, value_name = "URL", value_parser = http_url)]
    forward: Option<Url>,
    /// How events are printed; json gives one on each line
    #[arg(short, long, value_enum, default_value = "text", conflicts_with = "forward")]
    output: logging::Format,
    /// Stop after this many events
    #[arg(long, value_name = "N")]
    count: Option<u64>,
    #[command(flatten)]
    access: Access,
}

fn http_url(text: &str) -> Result<Url, &'static str> {
    let url = Url::parse(text).ok().filter(|url| matches!(url.scheme(), "http" | "https"));
    url.ok_or("expected a URL such as http://127.0.0.1:3000/events")
}

#[derive(Deserialize)]
struct Received {
    messages: Vec<Message>,
}

#[derive(Deserialize)]
struct Message {
    receipt: String,
    event: Box<RawValue>,
}

struct Consumer {
    url: Url,
    client: Client,
    /// The local server has its own client, which has no token.
    forward: Option<(Url, Client)>,
    printer: Printer,
    stopping: CancellationToken,
}

pub async fn run(options: Options) -> anyhow::Result<()> {
    let (mut signals, mut left) = (StopSignals::catch()?, options.count.unwrap_or(u64::MAX));
    let local =
        |url: Url| Access::default().client(&url, FORWARD_TIMEOUT).map(|client| (url, client));
    let consumer = Consumer {
        client: options.access.client(&options.url, 3 * WAIT)?,
        url: options.url,
        forward: options.forward.map(local).transpose()?,
        printer: match options.output {
            logging::Format::Text => Printer::Text("Event".into()),
            logging::Format::Json => Printer::JsonLines,
        },
        stopping: CancellationToken::new(),
    };
    tokio::select! {
      () = consumer.local_server_listens() => {}
      () = signals.next() => return Ok(()),
    }
    while left > 0 {
        let parameters = json!({"max": left.min(EVENTS_AT_ONCE), "wait": WAIT.as_secs(), "lease": LEASE.as_secs()});
        let body = tokio::select! {
            body = consumer.call("receive", parameters) => body?,
            () = signals.next() => break,
        };
        let Received { messages } =
            serde_json::from_slice(&body).context("the address is not that of a PullSink")?;
        left = left.saturating_sub(messages.len() as u64);
        let mut handled = std::pin::pin!(consumer.handle_all(&messages));
        tokio::select! {
            handled = &mut handled => handled?,
            () = signals.next() => {
                note("stopping once the events that it has are handled, or at a second signal"); consumer.stopping.cancel();
                return tokio::select! {
                    handled = handled => handled,
                    () = signals.next() => Ok(()),
                };
            }
        }
    }
    Ok(())
}

fn note(text: &str) {
    let _ = writeln!(io::stderr(), "{}", Printable(text));
}

impl Consumer {
    /// No event is taken before this, since a lease may be limited.
    async fn local_server_listens(&self) {
        let Some((url, _)) = &self.forward else { return };
        let address = format!(
            "{}:{}",
            url.host_str().unwrap_or_default(),
            url.port_or_known_default().unwrap_or(0)
        );
        let mut has_waited = false;
        while let Err(cause) = TcpStream::connect(&address).await {
            if !std::mem::replace(&mut has_waited, true) {
                note(&format!("cannot connect to {address}: {cause}; trying again"));
            }
            sleep(PAUSE).await;
        }
    }

    /// Makes a request to the PullSink, and tries again for as long as that is away.
    async fn call(&self, action: &str, parameters: Value) -> anyhow::Result<Vec<u8>> {
        let mut url = self.url.clone();
        url.set_path(&format!("{}/{action}", self.url.path().trim_end_matches('/')));
        let mut has_failed = false;
        loop {
            let cause = match self.client.post(url.clone()).json(&parameters).send().await {
                Ok(response) if response.status().is_success() => match response.bytes().await {
                    Ok(body) => return Ok(body.into()),
                    Err(error) => no_answer(&url, error),
                },
                Ok(response) if response.status().is_server_error() => {
                    refusal(response).await.to_string()
                }
                Ok(response) => return Err(refusal(response).await),
                Err(error) => no_answer(&url, error),
            };
            if !std::mem::replace(&mut has_failed, true) {
                note(&format!("{cause}; trying again"));
            }
            sleep(PAUSE).await;
        }
    }

    async fn handle_all(&self, messages: &[Message]) -> anyhow::Result<()> {
        let decode =
            |message: &Message| leat_event::json::decode_stored(message.event.get().as_bytes());
        let events: Vec<_> = messages.iter().map(decode).collect::<Result<_, _>>()?;
        let receipts = Vec::from_iter(messages.iter().map(|message| message.receipt.as_str()));
        let handled = async {
            match &self.forward {
                Some(to) => try_join_all(
                    events
                        .iter()
                        .zip(&receipts)
                        .map(|(event, receipt)| self.forward(to, event, receipt)),
                )
                .await
                .map(drop),
                None if events.is_empty() => Ok(()),
                None => {
                    self.printer.print(&events).await?;
                    self.answer("ack", json!({"receipts": receipts})).await
                }
            }
        };
        let extending = async {
            loop {
                sleep(LEASE / 3).await;
                self.call("extend", json!({"receipts": receipts, "lease": LEASE.as_secs()}))
                    .await?;
            }
        };
        tokio::select! {
            handled = handled => handled,
            failed = extending => failed,
        }
    }

    /// An event spends no attempt while the local server is not listening.
    async fn forward(
        &self,
        (url, client): &(Url, Client),
        event: &Event,
        receipt: &str,
    ) -> anyhow::Result<()> {
        let mut has_waited = false;
        let (reason, retry) = loop {
            match event_request(client, url, event, Format::Binary).send().await {
                Ok(response) if response.status().is_success() => {
                    note(&format!("{}: {}", event.id(), response.status()));
                    return self.answer("ack", json!({"receipts": [receipt]})).await;
                }
                Ok(response) => {
                    let retry = leat_dispatcher::is_retryable(response.status());
                    break (refusal(response).await.to_string(), retry);
                }
                Err(error) if error.is_connect() && self.stopping.is_cancelled() => return Ok(()),
                Err(error) if error.is_connect() => {
                    if !std::mem::replace(&mut has_waited, true) {
                        note(&format!("{}: {}; trying again", event.id(), no_answer(url, error)));
                    }
                    sleep(PAUSE).await;
                }
                Err(error) => break (no_answer(url, error), true),
            }
        };
        note(&format!("{}: {reason}", event.id()));
        self.answer("nack", json!({"receipts": [receipt], "retry": retry, "reason": reason})).await
    }

    async fn answer(&self, action: &str, parameters: Value) -> anyhow::Result<()> {
        let answer: Value = serde_json::from_slice(&self.call(action, parameters).await?)?;
        if let Some(count @ 1..) = answer["expired"].as_array().map(Vec::len) {
            note(&format!("the lease of {count} event(s) had ended, so they may come again"));
        }
        Ok(())
    }
}
