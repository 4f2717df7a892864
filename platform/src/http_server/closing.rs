//! Ends a server's connection as RFC 9112, section 9.6 asks, which hyper does not do by itself.
//!
//! A client that has closed its half of the connection may still want its response. And a server
//! that closes while a request is still arriving makes the kernel send a reset, which can destroy
//! the response before the client has read it.

use std::io::{self, IoSlice};
use std::pin::Pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};
use std::task::{Context, Poll, ready};
use std::time::Duration;

use futures_util::task::AtomicWaker;
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};
use tokio::time::{Instant, Sleep, sleep};
use tokio_util::sync::CancellationToken;

/// How long a response may stay silent once its client has closed. Until something is written, a
/// client that has gone looks the same as one that has closed only its half.
const HALF_CLOSED_PATIENCE: Duration = Duration::from_secs(5);
/// Before closing, the server discards what arrives, until it pauses for this long.
const LINGER_PAUSE: Duration = Duration::from_millis(500);
const LONGEST_LINGER: Duration = Duration::from_secs(10);

/// Is cancelled once the client has closed the connection, or its half of it.
#[derive(Debug, Clone, Default)]
pub struct Hangup(pub CancellationToken);

/// Counts a connection's requests whose responses are not complete.
#[derive(Debug, Default)]
pub(super) struct OpenRequests {
    begun: AtomicUsize,
    ended: AtomicUsize,
    reader: AtomicWaker,
    is_upgraded: AtomicBool,
    pub hangup: Hangup,
}

/// A request counts as open until this is dropped.
#[derive(Debug)]
pub(super) struct OpenRequest(Arc<OpenRequests>);

impl OpenRequests {
    /// Returns how many requests there have been, unless one is open.
    pub fn idle_after(&self) -> Option<usize> {
        let ended = self.ended.load(Ordering::SeqCst);
        (self.begun.load(Ordering::SeqCst) == ended).then_some(ended)
    }

    pub fn open(self: &Arc<Self>) -> OpenRequest {
        self.begun.fetch_add(1, Ordering::SeqCst);
        OpenRequest(self.clone())
    }
}

impl OpenRequest {
    /// Another protocol takes the connection over. It may go on reading after it has closed its own
    /// half, so nothing is discarded then.
    pub fn note_upgrade(&self) {
        self.0.is_upgraded.store(true, Ordering::SeqCst);
    }
}

impl Drop for OpenRequest {
    fn drop(&mut self) {
        self.0.ended.fetch_add(1, Ordering::SeqCst);
        self.0.reader.wake();
    }
}

#[derive(Debug)]
pub(super) struct ServerStream<T> {
    stream: T,
    requests: Arc<OpenRequests>,
    has_written: bool,
    /// This timer runs while the end of the client's stream is kept from hyper.
    half_closed: Option<Pin<Box<Sleep>>>,
    /// Once the server's half is closed, this holds the timer for a pause, and the deadline.
    lingering: Option<(Pin<Box<Sleep>>, Instant)>,
}

impl<T> ServerStream<T> {
    pub fn new(stream: T, requests: Arc<OpenRequests>) -> Self {
        Self { stream, requests, has_written: false, half_closed: None, lingering: None }
    }

    fn note_write(&mut self) {
        self.has_written = true;
        if let Some(timer) = &mut self.half_closed {
            timer.as_mut().reset(Instant::now() + HALF_CLOSED_PATIENCE);
        }
    }
}

impl<T: AsyncRead + Unpin> AsyncRead for ServerStream<T> {
    fn poll_read(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        let room = buffer.remaining();
        ready!(Pin::new(&mut self.stream).poll_read(context, buffer))?;
        if room > 0 && buffer.remaining() == room {
            self.requests.hangup.0.cancel();
            self.requests.reader.register(context.waker());
            if self.requests.idle_after().is_none() {
                let timer =
                    self.half_closed.get_or_insert_with(|| Box::pin(sleep(HALF_CLOSED_PATIENCE)));
                ready!(timer.as_mut().poll(context));
            }
        }
        Poll::Ready(Ok(()))
    }
}

impl<T: AsyncRead + AsyncWrite + Unpin> AsyncWrite for ServerStream<T> {
    fn poll_write(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        bytes: &[u8],
    ) -> Poll<io::Result<usize>> {
        self.note_write();
        Pin::new(&mut self.stream).poll_write(context, bytes)
    }

    fn poll_write_vectored(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        slices: &[IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        self.note_write();
        Pin::new(&mut self.stream).poll_write_vectored(context, slices)
    }

    fn is_write_vectored(&self) -> bool {
        self.stream.is_write_vectored()
    }

    fn poll_flush(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_flush(context)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        let Self { stream, requests, has_written, lingering, .. } = &mut *self;
        if lingering.is_none() {
            ready!(Pin::new(&mut *stream).poll_shutdown(context))?;
        }
        if !*has_written || requests.is_upgraded.load(Ordering::SeqCst) {
            return Poll::Ready(Ok(()));
        }
        let (pause, deadline) = lingering.get_or_insert_with(|| {
            (Box::pin(sleep(LINGER_PAUSE)), Instant::now() + LONGEST_LINGER)
        });
        let mut bytes = [0; 16 * 1024];
        while Instant::now() < *deadline {
            let mut buffer = ReadBuf::new(&mut bytes);
            match Pin::new(&mut *stream).poll_read(context, &mut buffer) {
                Poll::Pending => return pause.as_mut().poll(context).map(Ok),
                Poll::Ready(Ok(())) if !buffer.filled().is_empty() => {
                    pause.as_mut().reset(Instant::now() + LINGER_PAUSE);
                }
                Poll::Ready(_) => break,
            }
        }
        Poll::Ready(Ok(()))
    }
}
