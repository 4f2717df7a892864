//! What Leat's HTTP/1.1 clients share: the one that delivers events, and the proxy to instances.

use std::io::{self, ErrorKind, IoSlice};
use std::pin::Pin;
use std::task::{Context, Poll};

use hyper::client::conn::http1::Builder;
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};
use tokio::net::TcpStream;

use crate::http_server::MAX_HEADERS;

pub const USER_AGENT: &str = concat!("leat/", env!("CARGO_PKG_VERSION"));

/// Returns a builder that takes folded lines and a space before a colon, as RFC 9112 asks of a
/// response's recipient.
pub fn builder() -> Builder {
    let mut builder = Builder::new();
    builder
        .max_headers(MAX_HEADERS)
        .allow_obsolete_multiline_headers_in_responses(true)
        .allow_spaces_after_header_name_in_responses(true);
    builder
}

/// A stream on which an early response can still be read. A server may answer and close before it
/// has read the whole request, and hyper would then report only that it could not write the rest.
#[derive(Debug)]
pub struct ClientStream {
    stream: TcpStream,
    /// Whether reading has come to the end, so that no response is left to be read.
    has_ended: bool,
}

impl ClientStream {
    pub fn new(stream: TcpStream) -> io::Result<Self> {
        stream.set_nodelay(true)?;
        Ok(Self { stream, has_ended: false })
    }

    /// Counts the bytes as written if the server has closed. The next read then finds its response,
    /// or the end of the stream.
    fn unless_closed(
        &self,
        written: Poll<io::Result<usize>>,
        len: impl Fn() -> usize,
    ) -> Poll<io::Result<usize>> {
        written.map(|written| match written.as_ref().map_err(io::Error::kind) {
            Err(ErrorKind::BrokenPipe | ErrorKind::ConnectionReset) if !self.has_ended => Ok(len()),
            _ => written,
        })
    }
}

impl AsyncRead for ClientStream {
    fn poll_read(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        let room = buffer.remaining();
        let read = Pin::new(&mut self.stream).poll_read(context, buffer);
        self.has_ended |= read.is_ready() && room > 0 && buffer.remaining() == room;
        read
    }
}

impl AsyncWrite for ClientStream {
    fn poll_write(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        bytes: &[u8],
    ) -> Poll<io::Result<usize>> {
        let written = Pin::new(&mut self.stream).poll_write(context, bytes);
        self.unless_closed(written, || bytes.len())
    }

    fn poll_write_vectored(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        slices: &[IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        let written = Pin::new(&mut self.stream).poll_write_vectored(context, slices);
        self.unless_closed(written, || slices.iter().map(|slice| slice.len()).sum())
    }

    fn is_write_vectored(&self) -> bool {
        true
    }

    fn poll_flush(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_flush(context)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_shutdown(context)
    }
}
