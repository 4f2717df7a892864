//! The columns that several kinds have in a listing.

use jiff::Timestamp;

use crate::{Column, Object};

impl Column {
    pub(crate) const AGE: Self =
        Self::new("Age", |o| age(o.metadata.creation_timestamp)).at(".metadata.creationTimestamp");
    pub(crate) const URL: Self =
        Self::new("URL", |o| o.status.text("address.url").into()).at(".status.address.url");
    pub(crate) const SINK: Self =
        Self::new("Sink", |o| o.status.text("sinkUri").into()).at(".status.sinkUri");
    pub(crate) const READY: Self = Self::new("Ready", |o| {
        o.status.ready().map(|ready| format!("{:?}", ready.status)).unwrap_or_default()
    })
    .at(r#".status.conditions[?(@.type=="Ready")].status"#);
    pub(crate) const REASON: Self = Self::new("Reason", |o| {
        o.status.ready().map(|ready| ready.reason.clone()).unwrap_or_default()
    })
    .at(r#".status.conditions[?(@.type=="Ready")].reason"#);

    pub(crate) const fn new(name: &'static str, cell: fn(&Object) -> String) -> Self {
        Self { name, wide: false, cell, path: "" }
    }

    pub(crate) const fn at(self, path: &'static str) -> Self {
        Self { path, ..self }
    }
}

/// Formats the time since `since` in a single unit, such as `5m` or `3d`.
pub fn age(since: Option<Timestamp>) -> String {
    let seconds = since.map_or(0, |since| Timestamp::now().duration_since(since).as_secs().max(0));
    let units = [(86_400, "d"), (3600, "h"), (60, "m")];
    let (size, unit) = units.into_iter().find(|(size, _)| seconds >= 2 * size).unwrap_or((1, "s"));
    format!("{}{unit}", seconds / size)
}
