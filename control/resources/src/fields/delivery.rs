use schemars::JsonSchema;
use serde::Deserialize;

use super::{Destination, IsoDuration};
use crate::{FieldPath, Report};

/// Retries and dead letters. It replaces that of the Broker or Channel, whose deadLetterSink still
/// applies unless this names one.
#[derive(Debug, Clone, Default, PartialEq, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
pub struct Delivery {
    /// How many attempts follow the first. Unless given, none beside a deadLetterSink, and
    /// otherwise as many as without this delivery.
    pub retry: Option<u32>,
    /// Retry n waits backoffDelay x n (linear) or backoffDelay x 2^(n-1) (exponential, the default).
    pub backoff_policy: Option<BackoffPolicy>,
    /// The wait before the first retry, as an ISO 8601 duration; PT0.2S unless given.
    pub backoff_delay: Option<IsoDuration>,
    /// The longest wait between attempts; PT1H unless given.
    pub backoff_max: Option<IsoDuration>,
    /// How long one attempt may take; PT10M unless given.
    pub timeout: Option<IsoDuration>,
    /// The longest Retry-After to honour on 429 and 503; PT1H unless given. PT0S ignores it.
    pub retry_after_max: Option<IsoDuration>,
    /// How events are sent: binary (the default), or json for structured mode.
    pub format: Option<Format>,
    /// Where an event goes when it is out of attempts. Without one it goes to the built-in queue.
    pub dead_letter_sink: Option<Destination>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum BackoffPolicy {
    Linear,
    Exponential,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum Format {
    Binary,
    Json,
}

impl Delivery {
    /// Checks the `delivery` field of whatever is at `parent`.
    pub(crate) fn check(delivery: Option<&Self>, parent: &FieldPath, report: &mut Report) {
        let Some(delivery) = delivery else { return };
        let path = parent.field("delivery");
        for (name, duration) in [
            ("backoffDelay", &delivery.backoff_delay),
            ("backoffMax", &delivery.backoff_max),
            ("timeout", &delivery.timeout),
            ("retryAfterMax", &delivery.retry_after_max),
        ] {
            duration.iter().for_each(|duration| duration.check(path.field(name), report));
        }
        if delivery.timeout.as_ref().and_then(IsoDuration::get).is_some_and(|time| time.is_zero()) {
            report.error(path.field("timeout"), "must be longer than zero");
        }
        if let Some(sink) = &delivery.dead_letter_sink {
            sink.check(path.field("deadLetterSink"), report);
        }
    }
}
