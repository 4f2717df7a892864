//! `leat.dev`: the kinds that Knative does not have.

use schemars::JsonSchema;
use serde::Deserialize;

use super::messaging::{BackingSpec, admit_channel};
use crate::Kind;
use crate::fields::settings::{DEDUP_WINDOW, TOKEN_SECRET};
use crate::kind::spec_schema;

pub(super) const GROUP: &str = "leat.dev";

pub static LOG_SINK: Kind = Kind {
    group: GROUP,
    name: "LogSink",
    plural: "logsinks",
    content_schema: spec_schema::<LogSinkSpec>,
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

pub static SLED_CHANNEL: Kind = Kind {
    group: GROUP,
    name: "SledChannel",
    plural: "sledchannels",
    settings: &[DEDUP_WINDOW, TOKEN_SECRET],
    content_schema: spec_schema::<BackingSpec>,
    admit: admit_channel,
    ..Kind::USUAL
};
