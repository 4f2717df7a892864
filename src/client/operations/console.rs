use std::collections::BTreeMap;
use std::io::{self, Write};
use std::net::Ipv4Addr;
use std::sync::Arc;

use axum::Router;
use axum::body::Body;
use axum::extract::{Request, State};
use axum::http::StatusCode;
use axum::response::Response;
use leat_apiserver::api::{ApiError, Pause, read_operation, serve_console};
use leat_platform::tokens::{bearer, is_same};
use serde_json::value::{RawValue, to_raw_value};
use serde_json::{Value, json};
use tokio::net::TcpListener;
use tokio_util::sync::CancellationToken;

use super::text::plain;
use super::{Common, Everywhere};
use crate::client::connection::{Client, Refusal};

#[derive(Debug, clap::Args)]
pub struct Options {
    #[command(flatten)]
    everywhere: Everywhere,

    #[command(flatten)]
    common: Common,
}

/// A cluster's console is served from the user's machine, and makes its requests with the user's rights.
struct LocalConsole {
    client: Client,
    token: String,
    /// With `None`, it shows all namespaces.
    namespace: Option<String>,
}

pub async fn run(Options { everywhere, common }: Options) -> anyhow::Result<()> {
    let client = common.connect.connect().await?;
    let print = |mut session: Value| {
        // The page takes its first namespace, and whether it may act, from its link.
        let mut url = session["url"].as_str().unwrap_or_default().to_owned();
        if client.namespace != "default" {
            url += &format!("&ns={}", client.namespace);
        }
        if session["readOnly"] == true {
            url += "&read-only";
        }
        session["url"] = url.into();
        writeln!(
            io::stdout(),
            "{}",
            if common.wants_json() { session.to_string() } else { plain(&session["url"]) }
        )
    };
    if !client.is_for_cluster() {
        return Ok(print(client.json(client.operation("sessions")?).await?)?);
    }
    let namespace = everywhere.namespace(&client, false)?.map(str::to_owned);
    client.send(client.operation("graph")?.json(&json!({"namespace": namespace}))).await?;
    let (listener, token) = (
        TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).await?,
        uuid::Uuid::new_v4().simple().to_string(),
    );
    print(json!({"url": format!("http://{}/#token={token}", listener.local_addr()?)}))?;
    eprintln!("The link works until you stop this command.");
    let router = Router::new().fallback(handle).with_state(Arc::new(LocalConsole {
        client,
        token,
        namespace,
    }));
    leat_platform::http_server::serve(listener, router, None, CancellationToken::new()).await;
    Ok(())
}

async fn handle(State(console): State<Arc<LocalConsole>>, request: Request) -> Response {
    serve_console(request, |name, request| async move {
        if !bearer(request.headers()).is_some_and(|token| is_same(&console.token, token)) {
            return Err(ApiError::signed_out());
        }
        let body = read_operation(request, &CancellationToken::new()).await?;
        console.forward(&name, &body).await.map_err(|error| {
            let code = error
                .downcast_ref()
                .map(|refusal: &Refusal| refusal.code)
                .filter(|code| *code != StatusCode::UNAUTHORIZED);
            ApiError::new(code.unwrap_or(StatusCode::BAD_GATEWAY), "", error.to_string())
        })
    })
    .await
}

impl LocalConsole {
    async fn forward(&self, name: &str, request: &[u8]) -> anyhow::Result<Response> {
        anyhow::ensure!(
            name.bytes().all(|byte| byte.is_ascii_lowercase() || byte == b'-'),
            "there is no operation {name:?}"
        );
        if name == Pause::NAME {
            let pause =
                Pause::parse(request).map_err(|_| anyhow::anyhow!("that cannot be paused"))?;
            return super::pause::store(&self.client, &pause).await.map(|_| Pause::answer(false));
        }
        let mut fields: BTreeMap<String, Box<RawValue>> = serde_json::from_slice(request)?;
        if fields.get("namespace").is_none_or(|given| given.get() == "null") {
            fields.insert("namespace".into(), to_raw_value(&self.namespace)?);
        }
        let answer = self.client.send_quietly(self.client.operation(name)?.json(&fields)).await?;
        Ok(axum::http::Response::from(answer).map(Body::new))
    }
}
