//! The agent of each kind that has something in the data plane.

mod api_server_source;
mod backing_channel;
mod broker;
mod deployment;
mod event_policy;
mod event_transform;
mod flow;
mod kafka_source;
mod log_sink;
mod ping_source;
mod pull_sink;
mod request_reply;
mod revision;
mod route;
mod subscriber;
mod webhook_source;

pub(crate) use self::api_server_source::ApiServerSource;
pub(crate) use self::backing_channel::BackingChannel;
pub(crate) use self::broker::Broker;
pub(crate) use self::deployment::Deployment;
pub(crate) use self::event_policy::EventPolicy;
pub(crate) use self::event_transform::EventTransform;
pub(crate) use self::flow::Flow;
pub(crate) use self::kafka_source::KafkaSource;
pub(crate) use self::log_sink::LogSink;
pub(crate) use self::ping_source::PingSource;
pub(crate) use self::pull_sink::PullSink;
pub(crate) use self::request_reply::RequestReply;
pub(crate) use self::revision::Revision;
pub(crate) use self::route::Route;
pub(crate) use self::subscriber::Subscriber;
pub(crate) use self::webhook_source::WebhookSource;
