//! The settings of a JetStream stream as Knative writes them, and the rules for NATS's names.

use std::time::Duration;

use jiff::SignedDuration;
use schemars::JsonSchema;
use serde::Deserialize;
use serde_json::{Map, Value, json};

use crate::{FieldPath, InvalidValue, Report};

/// The settings of each stream of events. Zero means no limit.
#[derive(Debug, Clone, Default, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
pub struct StreamSettings {
    /// More subjects, whose messages the channel takes as CloudEvents.
    additional_subjects: Vec<String>,
    /// Other streams, whose messages the channel takes as CloudEvents.
    sources: Vec<StreamSource>,
    max_msgs: i64,
    max_bytes: i64,
    max_msg_size: i32,
    /// How long an event is kept, delivered or not, such as 72h.
    max_age: Option<String>,
    /// What a full stream does: New (the default) refuses events, and Old drops the oldest.
    discard: Option<Discard>,
    /// File (the default) or Memory.
    storage: Option<Storage>,
    /// 3 on a cluster and otherwise 1, unless given.
    #[schemars(range(max = 5))]
    replicas: u32,
    placement: Option<Placement>,
    /// Ignored: Leat deletes events itself once they are delivered.
    retention: Option<String>,
    /// Ignored: see leat.dev/dedup-window.
    duplicate_window: Option<String>,
    /// Ignored: Leat needs a few consumers, however many subscribers there are.
    max_consumers: i64,
    /// Ignored: Leat needs acknowledgements.
    no_ack: bool,
    /// Not supported, since a mirror takes no events.
    mirror: Option<StreamSource>,
}

#[derive(Debug, Clone, Copy, Deserialize, JsonSchema)]
enum Discard {
    Old,
    New,
}

#[derive(Debug, Clone, Copy, Deserialize, JsonSchema)]
enum Storage {
    File,
    Memory,
}

#[derive(Debug, Clone, Default, Deserialize, JsonSchema)]
#[serde(default)]
struct Placement {
    cluster: String,
    tags: Vec<String>,
}

#[derive(Debug, Clone, Default, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
struct StreamSource {
    name: String,
    opt_start_seq: Option<u64>,
    opt_start_time: Option<String>,
    filter_subject: Option<String>,
}

impl StreamSettings {
    /// Returns the settings that are given, by their names in JetStream's API.
    pub fn to_api(&self) -> Map<String, Value> {
        let limit = |number: i64| (number > 0).then(|| json!(number));
        let word = |choice: &dyn std::fmt::Debug| json!(format!("{choice:?}").to_lowercase());
        let source = |source: &StreamSource| {
            let StreamSource { name, opt_start_seq, opt_start_time, filter_subject } = source;
            json!({"name": name, "opt_start_seq": opt_start_seq, "opt_start_time": opt_start_time, "filter_subject": filter_subject})
        };
        let age = self.max_age.as_deref().and_then(|text| go_duration(text).ok());
        let all = [
            (
                "subjects",
                (!self.additional_subjects.is_empty()).then(|| json!(self.additional_subjects)),
            ),
            (
                "sources",
                (!self.sources.is_empty()).then(|| self.sources.iter().map(source).collect()),
            ),
            ("max_msgs", limit(self.max_msgs)),
            ("max_bytes", limit(self.max_bytes)),
            ("max_msg_size", limit(self.max_msg_size.into())),
            ("max_age", age.and_then(|age| limit(age.as_nanos().try_into().ok()?))),
            ("discard", self.discard.map(|choice| word(&choice))),
            ("storage", self.storage.map(|choice| word(&choice))),
            ("num_replicas", limit(self.replicas.into())),
            (
                "placement",
                self.placement
                    .as_ref()
                    .map(|place| json!({"cluster": place.cluster, "tags": place.tags})),
            ),
        ];
        all.into_iter().filter_map(|(name, value)| Some((name.to_owned(), value?))).collect()
    }

    pub(super) fn check(&self, path: &FieldPath, report: &mut Report) {
        if let Some(Err(why)) = self.max_age.as_deref().map(go_duration) {
            report.error(path.field("maxAge"), why);
        }
        if self.mirror.is_some() {
            report.error(
                path.field("mirror"),
                "is not supported, since a mirror takes no events; use sources",
            );
        }
        for (index, subject) in self.additional_subjects.iter().enumerate() {
            check_subject(subject, path.field("additionalSubjects").index(index), report);
        }
        for (index, source) in self.sources.iter().enumerate() {
            check_stream(&source.name, path.field("sources").index(index).field("name"), report);
        }
        if self
            .duplicate_window
            .as_deref()
            .is_some_and(|text| go_duration(text) != Ok(Duration::ZERO))
        {
            report.warn(
                path.field("duplicateWindow"),
                "is ignored; leat.dev/dedup-window drops repeats",
            );
        }
    }
}

fn go_duration(text: &str) -> Result<Duration, InvalidValue> {
    let duration = if text == "0" { Ok(SignedDuration::ZERO) } else { text.parse() };
    duration
        .ok()
        .and_then(|time| time.try_into().ok())
        .ok_or_else(|| InvalidValue::expected("a duration such as 72h", text))
}

/// Checks the name of a stream or a consumer, which becomes part of a subject.
pub(super) fn check_name(name: &str, path: FieldPath, report: &mut Report) {
    let is_legal = |c: char| c.is_ascii_graphic() && !".*>/\\".contains(c);
    if !(1..=200).contains(&name.len()) || !name.chars().all(is_legal) {
        report
            .error(path, "expected up to 200 characters, without spaces, '.', '*', '>' or slashes");
    }
}

pub(super) fn check_stream(name: &str, path: FieldPath, report: &mut Report) {
    match name.starts_with("LEAT_") {
        true => {
            report.error(path, "the streams that start with LEAT_ are Leat's own; choose another")
        }
        false => check_name(name, path, report),
    }
}

pub(super) fn check_subject(subject: &str, path: FieldPath, report: &mut Report) {
    let is_token = |token: &str| {
        !token.is_empty() && !token.contains(|c: char| c.is_whitespace() || c.is_control())
    };
    if subject.len() > 1000 || !subject.split('.').all(is_token) {
        report.error(path, "expected a subject such as orders.created or orders.>");
    } else if matches!(subject.split('.').next(), Some("_leat" | "_INBOX" | "*" | ">"))
        || subject.starts_with('$')
    {
        report.error(path, "it would take in the subjects of Leat or of NATS itself; start it with a word of your own");
    }
}
