//! The program that the black-box tests have Leat run. It speaks HTTP/1.1 and h2c.
//!
//! Environment variables control it. `CRASH_IF` and `SICK_IF` name files whose presence makes it
//! exit at startup or fail `/health`. `STATUS` is its response status, `START_MS` and `WORK_MS`
//! slow it down, and `DEAF` makes it ignore SIGTERM. `LISTEN_IF` names a file that it waits for
//! before it listens, and `OTHER_PORT` gives a second port. With the arguments `--write PATH` it only appends a line
//! to that file. As a Job, it notes its event's id in the file `RUNS`, waits while `HOLD_IF` exists, and fails
//! while `SICK_IF` does.

#![allow(clippy::unwrap_used)]

use std::collections::BTreeMap;
use std::convert::Infallible;
use std::env::var;
use std::io::Write;
use std::path::Path;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Duration;

use axum::body::{Body, Bytes};
use axum::extract::Request;
use axum::http::{HeaderMap, StatusCode};
use axum::response::{IntoResponse, Response};
use futures_util::{StreamExt, stream};
use http_body_util::{BodyExt, StreamBody};
use hyper::body::Frame;
use hyper_util::rt::TokioIo;
use serde_json::json;
use tokio::signal::unix::{SignalKind, signal};
use tokio::sync::Notify;
use tokio::time::{sleep, timeout};
use tokio_util::sync::CancellationToken;

static BUSY: AtomicUsize = AtomicUsize::new(0);
/// Notifying this makes the program close its port and keep running.
static LET_GO: Notify = Notify::const_new();

fn is_there(variable: &str) -> bool {
    var(variable).is_ok_and(|path| Path::new(&path).exists())
}

fn millis(text: Option<&str>) -> Duration {
    Duration::from_millis(text.map_or(0, |text| text.parse().unwrap()))
}

#[tokio::main(flavor = "current_thread")]
async fn main() {
    let mut terminated = signal(SignalKind::terminate()).unwrap();
    if is_there("CRASH_IF") {
        eprintln!("cannot go on");
        std::process::exit(3);
    }
    if let [_, flag, path] = &Vec::from_iter(std::env::args())[..]
        && flag == "--write"
    {
        return append(path, "written");
    }
    if let Ok(folder) = var("K_EVENT_PATH") {
        let event: serde_json::Value =
            serde_json::from_slice(&std::fs::read(format!("{folder}/event")).unwrap()).unwrap();
        println!("job for {}", event["id"]);
        append(&var("RUNS").unwrap(), event["id"].as_str().unwrap());
        while is_there("HOLD_IF") {
            if timeout(Duration::from_millis(10), terminated.recv()).await.is_ok() {
                std::process::exit(143);
            }
        }
        std::process::exit(is_there("SICK_IF").into());
    }
    if let Ok(sink) = var("K_SINK") {
        let request = reqwest::Client::builder().tls_certs_only([]).build().unwrap().post(sink);
        let request = request
            .header("ce-specversion", "1.0")
            .header("ce-id", "1")
            .header("ce-source", "/app");
        let sent =
            request.header("ce-type", "started").body(var("K_CE_OVERRIDES").unwrap()).send().await;
        sent.unwrap().error_for_status().unwrap();
    }
    sleep(millis(var("START_MS").ok().as_deref())).await;
    if let Ok(port) = var("OTHER_PORT") {
        let note = async |headers: HeaderMap| {
            println!("other port got {:?}", headers.get("ce-id").unwrap())
        };
        listen(&port, axum::Router::new().fallback(note), CancellationToken::new()).await;
    }
    if let Ok(port) = var("PORT") {
        if var("LISTEN_IF").is_ok() {
            println!("will listen on {port}");
            while !is_there("LISTEN_IF") {
                if timeout(Duration::from_millis(10), terminated.recv()).await.is_ok() {
                    return;
                }
            }
        }
        let stop = CancellationToken::new();
        listen(&port, axum::Router::new().fallback(answer), stop.clone()).await;
        tokio::spawn(async move {
            LET_GO.notified().await;
            stop.cancel();
        });
    }
    println!("started {} \x1b[31m", std::process::id());
    while terminated.recv().await.is_some() && var("DEAF").is_ok() {}
    println!("terminated");
}

fn append(path: &str, line: &str) {
    std::fs::create_dir_all(Path::new(path).parent().unwrap()).unwrap();
    let mut file = std::fs::File::options().create(true).append(true).open(path).unwrap();
    file.write_all(format!("{line}\n").as_bytes()).unwrap();
}

async fn listen(port: &str, router: axum::Router, stop: CancellationToken) {
    let host = var("HOST").unwrap_or("127.0.0.1".into());
    let listener = tokio::net::TcpListener::bind(format!("{host}:{port}")).await.unwrap();
    tokio::spawn(leat_platform::http_server::serve(listener, router, None, stop));
}

async fn answer(mut request: Request) -> Response {
    let (path, query) = (request.uri().path().to_owned(), request.uri().query().map(str::to_owned));
    match path.as_str() {
        "/health" if is_there("SICK_IF") => StatusCode::INTERNAL_SERVER_ERROR.into_response(),
        "/health" => StatusCode::OK.into_response(),
        "/let-go" => {
            LET_GO.notify_one();
            StatusCode::OK.into_response()
        }
        "/grpc.health.v1.Health/Check" => {
            [0, 0, 0, 0, 2, 8, if is_there("SICK_IF") { 2 } else { 1_u8 }].into_response()
        }
        "/call" => {
            let request =
                reqwest::Client::builder().tls_certs_only([]).build().unwrap().post(query.unwrap());
            let event =
                [("specversion", "1.0"), ("id", "7"), ("source", "/app"), ("type", "called")];
            let request = event.iter().fold(request, |request, (name, value)| {
                request.header(format!("ce-{name}"), *value)
            });
            match request.send().await {
                Ok(response) => {
                    (response.status(), response.bytes().await.unwrap()).into_response()
                }
                Err(error) => (StatusCode::BAD_GATEWAY, format!("{error:?}")).into_response(),
            }
        }
        "/exit" => std::process::exit(4),
        "/file" => std::fs::read(query.unwrap()).unwrap_or_default().into_response(),
        "/touch" => {
            format!("{}", std::fs::write(query.unwrap(), "touched").is_ok()).into_response()
        }
        "/stall" => {
            let first = stream::iter([Ok::<_, Infallible>("data: first\n\n")]);
            (
                [("content-type", "text/event-stream")],
                Body::from_stream(first.chain(stream::pending())),
            )
                .into_response()
        }
        "/echo" => {
            let trailers =
                HeaderMap::from_iter([("grpc-status".parse().unwrap(), "0".parse().unwrap())]);
            let frames =
                request.into_body().into_data_stream().map(|data| data.map(Frame::<Bytes>::data));
            Body::new(StreamBody::new(frames.chain(stream::iter([Ok(Frame::trailers(trailers))]))))
                .into_response()
        }
        "/socket" => {
            let upgraded = hyper::upgrade::on(&mut request);
            tokio::spawn(async {
                let (mut reader, mut writer) =
                    tokio::io::split(TokioIo::new(upgraded.await.unwrap()));
                tokio::io::copy(&mut reader, &mut writer).await
            });
            (StatusCode::SWITCHING_PROTOCOLS, [("connection", "upgrade"), ("upgrade", "websocket")])
                .into_response()
        }
        _ => describe(request, millis(query.or(var("WORK_MS").ok()).as_deref())).await,
    }
}

async fn describe(request: Request, work: Duration) -> Response {
    let busy = BUSY.fetch_add(1, Ordering::SeqCst) + 1;
    let (head, body) = request.into_parts();
    let headers: BTreeMap<_, _> =
        head.headers.iter().map(|(name, value)| (name.as_str(), value.to_str().unwrap())).collect();
    let _ = body.collect().await;
    if let Some(id) = headers.get("ce-id") {
        println!("event {id} at {} with {busy} busy", head.uri);
    }
    if !work.is_zero() {
        println!("working");
        sleep(work).await;
    }
    BUSY.fetch_sub(1, Ordering::SeqCst);
    let description = json!({
        "pid": std::process::id(),
        "busy": busy,
        "version": format!("{:?}", head.version),
        "headers": headers,
        "env": std::env::vars().collect::<BTreeMap<_, _>>(),
        "args": std::env::args().skip(1).collect::<Vec<_>>(),
        "cwd": std::env::current_dir().unwrap(),
    });
    (var("STATUS").map_or(StatusCode::OK, |code| code.parse().unwrap()), axum::Json(description))
        .into_response()
}
