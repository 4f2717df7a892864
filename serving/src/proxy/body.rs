//! A response body that is streamed back to the caller. It holds its permit on the instance until it
//! ends.

use std::io;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use bytes::Bytes;
use hyper::body::{Body, Frame, Incoming, SizeHint};
use tokio::time::{Instant, Sleep};

use super::{Connection, Endpoint};
use crate::workload::Permit;

pub(super) struct Relayed {
    pub body: Incoming,
    /// The permit and the connection, which are released when the body ends.
    pub held: Option<(Permit, Arc<Endpoint>, Connection)>,
    pub deadline: Instant,
    pub idle: Option<Duration>,
    /// The timer for the deadline or the idle timeout, which runs while the next frame is awaited.
    pub timer: Option<Pin<Box<Sleep>>>,
}

impl Relayed {
    pub fn release(&mut self) {
        if let Some((_lease, endpoint, connection)) = self.held.take() {
            endpoint.keep(connection);
        }
    }
}

impl Body for Relayed {
    type Data = Bytes;
    type Error = io::Error;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
    ) -> Poll<Option<io::Result<Frame<Bytes>>>> {
        let late = || Poll::Ready(Some(Err(io::ErrorKind::TimedOut.into())));
        let Poll::Ready(frame) = Pin::new(&mut self.body).poll_frame(context) else {
            let due =
                self.idle.map_or(self.deadline, |idle| self.deadline.min(Instant::now() + idle));
            ready!(
                self.timer
                    .get_or_insert_with(|| Box::pin(tokio::time::sleep_until(due)))
                    .as_mut()
                    .poll(context)
            );
            return late();
        };
        if frame.is_none() || self.body.is_end_stream() {
            self.release();
        } else if Instant::now() >= self.deadline {
            return late();
        } else if self.idle.is_some() {
            self.timer = None;
        }
        Poll::Ready(frame.map(|frame| frame.map_err(io::Error::other)))
    }

    fn is_end_stream(&self) -> bool {
        self.body.is_end_stream()
    }

    fn size_hint(&self) -> SizeHint {
        self.body.size_hint()
    }
}
