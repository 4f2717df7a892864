//! The controller of each kind that has children, or whose status follows from other resources.

mod backing_channel;
mod channel;
mod configuration;
mod container_source;
mod event_type;
mod event_types;
mod flow;
mod jobs;
mod service;
mod sink_binding;
mod subscriber;
mod workload;

pub(crate) use self::backing_channel::BackingChannel;
pub(crate) use self::channel::Channel;
pub(crate) use self::configuration::Configuration;
pub(crate) use self::container_source::ContainerSource;
pub(crate) use self::event_type::EventType;
pub(crate) use self::event_types::EventTypes;
pub(crate) use self::flow::Flow;
pub(crate) use self::jobs::{Job, JobSink};
pub(crate) use self::service::Service;
pub(crate) use self::sink_binding::SinkBinding;
pub(crate) use self::subscriber::Subscriber;
pub(crate) use self::workload::Workload;
