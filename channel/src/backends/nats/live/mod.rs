//! The only user of async-nats. It calls JetStream's API by plain requests, since the client's own
//! consumers take tens of seconds to notice that their server has gone.

mod feed;
mod pull;
mod server;
mod stream;

pub(super) use self::feed::NatsFeed;
pub(super) use self::server::Server;
pub(super) use self::stream::NatsStreams;
