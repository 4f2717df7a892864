//! `leat.dev`: the kinds that Knative does not have.

use schemars::JsonSchema;
use serde::Deserialize;

use super::messaging::{BackingSpec, admit_channel};
use crate::schema::Content;
use crate::{Backend, Kind, Role};

pub(super) const GROUP: &str = "leat.dev";

pub static LOG_SINK: Kind = Kind {
    group: GROUP,
    name: "LogSink",
    plural: "logsinks",
    roles: &[Role::Addressable, Role::Endpoint, Role::Processor],
    content: Content::spec::<LogSinkSpec>(),
    ..Kind::USUAL
};

/// Prints the events that it is sent to the server's standard output.
#[derive(Debug, Default, Deserialize, JsonSchema)]
#[serde(default)]
pub struct LogSinkSpec {
    /// text (the default) for people, or json for one event on each line.
    pub format: LogFormat,
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum LogFormat {
    #[default]
    Text,
    Json,
}

pub static PULL_SINK: Kind = Kind {
    group: GROUP,
    name: "PullSink",
    plural: "pullsinks",
    roles: &[Role::Addressable, Role::Endpoint, Role::Processor],
    content: Content::spec::<PullSinkSpec>(),
    ..Kind::USUAL
};

/// A subscriber with an address, at which consumers fetch its events under a lease.
#[derive(Debug, Deserialize, JsonSchema)]
struct PullSinkSpec {}

pub static SLED: Backend = Backend { name: "sled", ..Backend::LOCAL };

pub static SLED_CHANNEL: Kind = Kind {
    group: GROUP,
    name: "SledChannel",
    plural: "sledchannels",
    roles: &[Role::Addressable, Role::Endpoint, Role::Ingress, Role::HoldsEvents, Role::Channel],
    backend: Some(&SLED),
    content: Content::spec::<BackingSpec>(),
    admit: admit_channel,
    ..Kind::USUAL
};
