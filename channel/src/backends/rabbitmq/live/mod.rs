//! The only user of RabbitMQ's client libraries. Channels use the stream protocol, and sources AMQP.

mod cluster;
mod connection;
mod feed;
mod frames;
mod stream;

pub(super) use self::cluster::Cluster;
pub(super) use self::feed::QueueFeed;
pub(super) use self::stream::RabbitStreams;
