use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpListener, TcpStream};

use super::*;

/// Reads a little of each request, and then misbehaves as its path says.
async fn misbehave(mut stream: TcpStream) -> std::io::Result<()> {
    let mut head = [0; 4096];
    let length = stream.read(&mut head).await?;
    let path =
        String::from_utf8_lossy(&head[..length]).split(' ').nth(1).unwrap_or_default().to_owned();
    let (start, again): (&[u8], &[u8]) = match &*path {
        "/reset" => return stream.set_zero_linger(),
        "/garbage" => return stream.write_all(b"\x00\xffSSH-2.0\r\n\r\n").await,
        "/hang" => return std::future::pending().await,
        "/drip" => (b"HTTP/1.1 200 OK\r\nx: ", b"x"),
        "/headers" => (b"HTTP/1.1 200 OK\r\n", &[b'x'; 8192]),
        "/refusal" => (b"HTTP/1.1 500 No\r\n\r\n", &[b'x'; 8192]),
        _ => (
            b"HTTP/1.1 200 OK\r\ncontent-type: application/cloudevents+json\r\n\r\n",
            &[b' '; 8192],
        ),
    };
    stream.write_all(start).await?;
    loop {
        stream.write_all(again).await?;
        if again.len() == 1 {
            tokio::time::sleep(Duration::from_millis(20)).await;
        }
    }
}

#[tokio::test]
async fn sinks_that_misbehave_cost_only_their_own_attempts() {
    let (listener, checker) = (TcpListener::bind("127.0.0.1:0").await.unwrap(), Checker::default());
    let (address, sink) = (listener.local_addr().unwrap(), checker.sink());
    tokio::spawn(async move {
        while let Ok((stream, _)) = listener.accept().await {
            tokio::spawn(misbehave(stream));
        }
    });
    let kinds = ["reset", "garbage", "hang", "drip", "headers", "refusal", "reply"];
    let bad = kinds.map(|name| {
        trigger(name, &format!("http://{address}/{name}"), "delivery: {retry: 1, timeout: PT1S}")
    });
    let server = Server::start(&(checked(&sink, "") + &bad.concat())).await;
    checker.post_some(&server, 5).await;
    server.drained().await;
    assert_eq!(
        (checker.lost(&server).await, server.dead_letters().await.len()),
        (0, 5 * kinds.len())
    );
    assert!(server.process.memory("VmHWM") < 300 << 10);
}

#[tokio::test]
async fn producers_that_stall_or_break_off_store_nothing_and_hold_up_nobody() {
    let checker = Checker::default();
    let sink = checker.sink();
    let server = Server::start(&checked(&sink, "")).await;
    let request = "POST /default/default HTTP/1.1\r\nhost: x\r\nce-specversion: 1.0\r\nce-id: 999999\r\nce-source: /\r\nce-type: t\r\ncontent-length: 4000000\r\n\r\nstart";
    let (before, mut stalled) = (server.process.descriptors(), Vec::new());
    for length in (0..=request.len()).chain([request.len(); 200]) {
        let mut stream = TcpStream::connect(server.address("events")).await.unwrap();
        stream.write_all(&request.as_bytes()[..length]).await.unwrap();
        stalled.push(stream);
    }
    checker.post_some(&server, 20).await;
    drop(stalled);
    until("their sockets to go", async || {
        (server.process.descriptors() < before + 30).then_some(())
    })
    .await;
    assert_eq!(
        (checker.lost(&server).await, server.metric("events_stored_total", &[]).await),
        (0, 20.0)
    );
}
