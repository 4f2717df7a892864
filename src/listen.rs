//! `leat listen`: a sink for trying things out.

use std::io::{self, Write};
use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use anyhow::Context;
use axum::Router;
use axum::extract::{Request, State};
use axum::http::{HeaderMap, Method, StatusCode};
use axum::response::{IntoResponse, Response};
use leat_broker::Printer;
use leat_broker::ingress::{Content, EventReader, Problem};
use leat_event::http::Format;
use leat_event::{Draft, Event, InvalidEvent};
use tokio::net::TcpListener;
use tokio_util::sync::CancellationToken;
use uuid::Uuid;

use crate::signals::StopSignals;
use crate::{logging, units};

const MAX_BODY_BYTES: usize = 64 * 1024 * 1024;
const REPLY_SOURCE: &str = "/leat/listen";

#[derive(Debug, clap::Args)]
pub struct Options {
    /// The port to listen on; 0 picks a free one
    #[arg(short, long, env = "PORT", default_value_t = 9000)]
    port: u16,
    /// The address to listen on
    #[arg(long, default_value = "127.0.0.1")]
    host: IpAddr,
    /// How events are printed; json gives one on each line, of those that were accepted
    #[arg(short, long, value_enum, default_value = "text")]
    output: logging::Format,
    /// Fail the first N requests
    #[arg(long, value_name = "N", default_value_t = 0)]
    fail_first: u64,
    /// Fail this share of the requests, from 0 to 1
    #[arg(long, value_name = "SHARE", default_value = "0", value_parser = share)]
    fail_rate: f64,
    /// The status of a failure
    #[arg(
        long,
        value_name = "CODE",
        default_value_t = 500,
        value_parser = clap::value_parser!(u16).range(300..600)
    )]
    fail_status: u16,
    /// Wait this long before each answer, such as 250ms
    #[arg(long, value_name = "DURATION", default_value = "0s", value_parser = units::duration)]
    delay: Duration,
    /// Reply to each event with one of this type that has the same data
    #[arg(long, value_name = "TYPE", value_parser = event_type)]
    reply: Option<String>,
}

fn share(text: &str) -> Result<f64, &'static str> {
    text.parse()
        .ok()
        .filter(|share| (0.0..=1.0).contains(share))
        .ok_or("expected a number from 0 to 1")
}

fn event_type(text: &str) -> Result<String, InvalidEvent> {
    Draft::default().text("type", text).map(|()| text.to_owned())
}

struct Sink {
    options: Options,
    reader: EventReader,
    requests: AtomicU64,
}

pub async fn run(options: Options) -> anyhow::Result<()> {
    let mut signals = StopSignals::catch()?;
    let address = SocketAddr::new(options.host, options.port);
    let listener = TcpListener::bind(address).await;
    let listener =
        listener.with_context(|| format!("cannot listen on {address}; choose another --port"))?;
    let _ = writeln!(io::stderr(), "listening on http://{}", listener.local_addr()?);
    let sink =
        Sink { options, reader: EventReader::new(MAX_BODY_BYTES), requests: AtomicU64::new(0) };
    let router = Router::new().fallback(answer).with_state(Arc::new(sink));
    let stop = CancellationToken::new();
    let server =
        tokio::spawn(leat_platform::http_server::serve(listener, router, None, stop.clone()));
    signals.next().await;
    stop.cancel();
    tokio::select! {
        _ = server => {}
        () = signals.next() => {}
    }
    Ok(())
}

async fn answer(State(sink): State<Arc<Sink>>, request: Request) -> Result<Response, Problem> {
    if request.method() != Method::POST {
        return Ok(StatusCode::OK.into_response());
    }
    let (options, (content, _memory)) = (&sink.options, sink.reader.read(request, None).await?);
    let Content::Events(events) = content else { return Ok(StatusCode::OK.into_response()) };
    let fails = sink.requests.fetch_add(1, Ordering::Relaxed) < options.fail_first
        || fastrand::f64() < options.fail_rate;
    let failure = StatusCode::from_u16(options.fail_status).ok().filter(|_| fails);
    let printer = match (options.output, failure) {
        (logging::Format::Json, None) => Some(Printer::JsonLines),
        (logging::Format::Json, Some(_)) => None,
        (logging::Format::Text, None) => Some(Printer::Text("Event".into())),
        (logging::Format::Text, Some(status)) => {
            Some(Printer::Text(format!("Event, refused with {status}")))
        }
    };
    if let Some(printer) = printer {
        let unprintable = |error| {
            Problem::new(StatusCode::INTERNAL_SERVER_ERROR, format!("cannot print: {error}"))
        };
        printer.print(&events).await.map_err(unprintable)?;
    }
    tokio::time::sleep(options.delay).await;
    match (failure, options.reply.as_deref().zip(events.first())) {
        (Some(status), _) => Err(Problem::new(status, "leat listen was asked to fail")),
        (None, None) => Ok(StatusCode::ACCEPTED.into_response()),
        (None, Some((kind, cause))) => {
            let mut headers = HeaderMap::new();
            let body = leat_event::http::encode(&reply(kind, cause)?, Format::Binary, &mut headers);
            let mut response = Response::new(body.into());
            *response.headers_mut() = headers;
            Ok(response)
        }
    }
}

fn reply(kind: &str, cause: &Event) -> Result<Event, InvalidEvent> {
    let mut draft = Draft::new(&Uuid::new_v4().to_string(), REPLY_SOURCE, kind)?;
    draft.text("datacontenttype", &cause.content_type().unwrap_or_default())?;
    cause.data().into_iter().for_each(|data| draft.data(data.clone()));
    draft.finish()
}
