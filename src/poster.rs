//! The HTTP requests of `leat send` and `leat pull`.

use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, anyhow};
use leat_event::Event;
use leat_event::http::Format;
use reqwest::header::{AUTHORIZATION, HeaderMap};
use reqwest::{Client, RequestBuilder, Response};
use url::Url;

const MAX_ANSWER_BYTES: usize = 64 * 1024;

#[derive(Debug, Default, clap::Args)]
pub struct Access {
    /// The bearer token that the address demands
    #[arg(long, env = "LEAT_TOKEN", hide_env_values = true)]
    token: Option<String>,
    /// Certificates to trust, in PEM, instead of the system's
    #[arg(long, value_name = "PATH")]
    ca_file: Option<PathBuf>,
}

impl Access {
    pub fn client(&self, url: &Url, timeout: Duration) -> anyhow::Result<Client> {
        let mut client = Client::builder()
            .user_agent(leat_platform::http_client::USER_AGENT)
            .timeout(timeout)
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

pub fn event_request(client: &Client, url: &Url, event: &Event, format: Format) -> RequestBuilder {
    let mut headers = HeaderMap::new();
    let body = leat_event::http::encode(event, format, &mut headers);
    client.post(url.clone()).headers(headers).body(body)
}

/// Describes a request that got no answer. The URL is left out, since it may hold a password.
pub fn no_answer(url: &Url, error: reqwest::Error) -> String {
    let failed = anyhow::Error::new(error.without_url());
    format!("no answer from {} ({})", url.origin().ascii_serialization(), failed.root_cause())
}

/// Describes a response that is not a success.
pub async fn refusal(mut response: Response) -> anyhow::Error {
    let mut answer = Vec::new();
    while answer.len() < MAX_ANSWER_BYTES
        && let Ok(Some(chunk)) = response.chunk().await
    {
        answer.extend(chunk);
    }
    let problem: serde_json::Value = serde_json::from_slice(&answer).unwrap_or_default();
    let text = String::from_utf8_lossy(&answer);
    anyhow!("{}: {:.1000}", response.status(), problem["detail"].as_str().unwrap_or(&text))
}
