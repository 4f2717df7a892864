use std::convert::Infallible;

use axum::body::Bytes;
use futures_util::stream;
use http_body_util::{BodyExt, StreamBody};
use hyper::body::Frame;
use hyper_util::rt::{TokioExecutor, TokioIo};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;

use super::*;

#[tokio::test]
async fn the_host_stays_and_the_forwarded_headers_are_set() {
    let server = App::default().start().await;
    let headers = server.ask("app").await["headers"].take();
    assert_eq!(
        [&headers["host"], &headers["x-forwarded-for"], &headers["x-forwarded-proto"]],
        ["app.default.localhost", "127.0.0.1", "http"]
    );
    assert_eq!(headers["forwarded"], "for=127.0.0.1;host=app.default.localhost;proto=http");

    let request = server
        .request("app", "/")
        .header("x-forwarded-for", "2001:db8::1")
        .header("x-forwarded-proto", "https");
    let request = request
        .header("connection", "x-hop")
        .header("x-hop", "1")
        .header("knative-serving-revision", "x");
    let headers = request.send().await.unwrap().json::<Value>().await.unwrap()["headers"].take();
    assert_eq!(headers["x-forwarded-for"], "2001:db8::1, 127.0.0.1");
    assert_eq!(
        headers["forwarded"],
        "for=\"[2001:db8::1]\";host=app.default.localhost;proto=https, for=127.0.0.1"
    );
    assert_eq!((headers.get("x-hop"), headers.get("knative-serving-revision")), (None, None));
}

#[tokio::test]
async fn h2c_streams_both_ways_with_trailers() {
    let server = App { container: "ports: [{name: h2c, containerPort: 50051}]", ..App::default() }
        .start()
        .await;
    assert_eq!(server.ask("app").await["version"], "HTTP/2.0");
    let stream = TokioIo::new(TcpStream::connect(server.address("events")).await.unwrap());
    let (mut sender, driver) =
        hyper::client::conn::http2::handshake(TokioExecutor::new(), stream).await.unwrap();
    tokio::spawn(driver);
    let (parts, mut queue) = tokio::sync::mpsc::channel::<Bytes>(1);
    let body = StreamBody::new(stream::poll_fn(move |context| {
        queue.poll_recv(context).map(|part| part.map(|part| Ok::<_, Infallible>(Frame::data(part))))
    }));
    let request =
        hyper::Request::post("http://app.default.localhost/echo").header("te", "trailers");
    let mut response = sender.send_request(request.body(body).unwrap()).await.unwrap().into_body();
    for part in ["one", "two"] {
        parts.send(part.into()).await.unwrap();
        assert_eq!(response.frame().await.unwrap().unwrap().into_data().unwrap(), part);
    }
    drop(parts);
    assert_eq!(response.collect().await.unwrap().trailers().unwrap()["grpc-status"], "0");
}

#[tokio::test]
async fn a_websocket_is_carried_and_holds_its_place() {
    let server =
        App { revision: "containerConcurrency: 1", scaling: &["max-scale=2"], ..App::default() }
            .start()
            .await;
    let pid = server.ask("app").await["pid"].take();
    let request = server
        .request("app", "/socket")
        .header("connection", "Upgrade")
        .header("upgrade", "websocket");
    let mut socket = request.send().await.unwrap().upgrade().await.unwrap();
    for byte in [0x81, 0] {
        socket.write_u8(byte).await.unwrap();
        assert_eq!(socket.read_u8().await.unwrap(), byte);
    }
    assert_ne!(server.ask("app").await["pid"], pid);
}

#[tokio::test]
async fn events_are_sent_as_they_come_and_each_timeout_holds() {
    let server = App::default().start().await;
    let mut endless = server.request("app", "/stall").send().await.unwrap();
    assert_eq!(endless.chunk().await.unwrap().unwrap(), "data: first\n\n");
    for revision in ["timeoutSeconds: 1", "idleTimeoutSeconds: 1", "responseStartTimeoutSeconds: 1"]
    {
        App { revision, ..App::default() }.deploy(&server).await;
        assert_eq!(server.status_of("app", "/?600000").await, 504, "{revision}");
        if !revision.starts_with("responseStart") {
            let error =
                server.request("app", "/stall").send().await.unwrap().bytes().await.unwrap_err();
            assert!(!error.is_timeout(), "{revision}");
        }
    }
}

#[tokio::test]
async fn the_proxy_is_an_intermediary_as_the_rfcs_describe_one() {
    let server = App { env: &["WORK_MS=200"], ..App::default() }.start().await;
    let ask = async |start: &str, more: &str| {
        let request = format!("{start} / HTTP/1.1\r\nhost: app.default.localhost\r\n{more}\r\n");
        crate::http::exchange(&server, request.as_bytes()).await
    };
    let response = ask("GET", "proxy-authorization: hidden\r\nupgrade: hidden\r\n").await;
    assert_has(&response, &["HTTP/1.1 200", "1.1 leat"]);
    assert!(!response.contains("hidden"), "{response}");
    assert_has(&ask("OPTIONS", "max-forwards: 7\r\n").await, &["\"max-forwards\":\"6\""]);
    assert_has(&ask("OPTIONS", "max-forwards: 0\r\n").await, &["HTTP/1.1 204"]);
}
