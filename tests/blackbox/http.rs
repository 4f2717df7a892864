//! The main listener as RFC 9110 and RFC 9112 ask of a server.

use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;

use crate::harness::*;

const EVENT: &str = "ce-specversion: 1.0\r\nce-source: /s\r\nce-type: t\r\nce-id";

/// Sends a request, closes the sending half, and returns all that comes back.
pub async fn exchange(server: &Server, request: &[u8]) -> String {
    let mut stream = TcpStream::connect(server.address("events")).await.unwrap();
    stream.write_all(request).await.unwrap();
    stream.shutdown().await.unwrap();
    let mut response = String::new();
    stream.read_to_string(&mut response).await.unwrap();
    response
}

#[tokio::test]
async fn each_form_of_request_is_answered_after_the_client_has_closed_its_half() {
    let sink = Sink::accepting();
    let server = Server::start(&(broker("") + &trigger("t", &sink.url, ""))).await;
    let post = "POST /default/default HTTP/1.1\r\nhost: h\r\n";
    for (request, statuses) in [
        (format!("{post}{EVENT}: 1\r\ncontent-length: 2\r\n\r\nhi"), &[202][..]),
        (format!("\r\n{post}{EVENT}: 2\r\n\r\n").replace('\r', ""), &[202]),
        (
            format!("POST http://h/default/default HTTP/1.1\r\nhost: h\r\n{EVENT}: 3\r\n\r\n"),
            &[202],
        ),
        (format!("POST /default/default HTTP/1.0\r\n{EVENT}: 4\r\n\r\n"), &[202]),
        (
            format!(
                "{post}{EVENT}: 5\r\ntransfer-encoding: Chunked\r\n\r\n2;a=b\r\nhi\r\n0\r\nx: y\r\n\r\n"
            ),
            &[202],
        ),
        (format!("{post}{EVENT}: 6\r\n\r\n{post}{EVENT}: 7\r\n\r\n"), &[202, 202]),
        (
            format!("{post}{EVENT}: 8\r\nexpect: 100-continue\r\ncontent-length: 2\r\n\r\nhi"),
            &[100, 202],
        ),
        (format!("{post}{EVENT}: 20\r\ncontent-length: 9\r\n\r\ncut"), &[400]),
        (format!("POST /default/default HTTP/1.1\r\n{EVENT}: 21\r\n\r\n"), &[400]),
        (format!("{post}host: other\r\n{EVENT}: 22\r\n\r\n"), &[400]),
        (format!("{post}{EVENT}: 23\r\ncontent-length: 1\r\ncontent-length: 2\r\n\r\nhi"), &[400]),
    ] {
        let response = exchange(&server, request.as_bytes()).await;
        let answered = response
            .lines()
            .filter_map(|line| line.strip_prefix("HTTP/1.")?[2..5].parse::<u16>().ok());
        assert_eq!(Vec::from_iter(answered), statuses, "{request}\n{response}");
    }
    server.drained().await;
    assert_eq!(sink.numbers("/"), (1..=8).collect());
}

#[tokio::test]
async fn a_client_that_sends_everything_before_it_reads_gets_the_early_refusal() {
    let server = Server::start(&broker("")).await;
    let body = "x".repeat(8 << 20);
    for (path, more, status) in [
        ("/default/default", "", "413"),
        ("/default/nothing", "", "404"),
        ("/default/default", "content-encoding: br\r\n", "415"),
    ] {
        let request = format!(
            "POST {path} HTTP/1.1\r\nhost: h\r\n{more}content-length: {}\r\n\r\n{body}",
            body.len()
        );
        assert_has(&exchange(&server, request.as_bytes()).await, &[&format!("HTTP/1.1 {status}")]);
    }
}
