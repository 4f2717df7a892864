//! Leat's own settings. They are annotations, so a manifest stays valid on Knative.

use std::fmt;
use std::str::FromStr;
use std::time::Duration;

use jiff::Timestamp;
use leat_filter::DataExpression;

use super::IsoDuration;
use super::names::is_subdomain;
use crate::report::nearest;
use crate::{FieldPath, Kind, Object, Report, did_you_mean, kafka_names};

const PREFIX: &str = "leat.dev/";
pub const CHANNEL: &str = "leat.dev/channel";
pub const KAFKA_TOPIC: &str = "leat.dev/kafka-topic";
pub const KAFKA_GROUP: &str = "leat.dev/kafka-group";
pub const MAX_CONCURRENCY: &str = "leat.dev/max-concurrency";
pub const REVISION_HISTORY_LIMIT: &str = "leat.dev/revision-history-limit";
pub const ROLLBACK_ERROR_RATE: &str = "leat.dev/rollback-error-rate";

pub const START: &str = "leat.dev/start";
pub const ORDER: &str = "leat.dev/order";
pub const RATE_LIMIT: &str = "leat.dev/rate-limit";
pub const PAUSED: &str = "leat.dev/paused";
pub const HOLD_WHEN_DOWN: &str = "leat.dev/hold-when-down";
pub const DATA_FILTER: &str = "leat.dev/data-filter";
pub const DEDUP_WINDOW: &str = "leat.dev/dedup-window";
pub const HEADERS_SECRET: &str = "leat.dev/headers-secret";
pub const TOKEN_SECRET: &str = "leat.dev/token-secret";
pub const SIGNING_SECRET: &str = "leat.dev/signing-secret";
pub const REPLIES: &str = "leat.dev/replies";

/// The settings that a Sequence or a Parallel passes on to all its Subscriptions.
pub const DELIVERY_CONTROLS: [&str; 4] = [ORDER, PAUSED, RATE_LIMIT, HOLD_WHEN_DOWN];

pub const HIGHEST_CONCURRENCY: usize = 4096;

type Check = fn(&str) -> Result<(), String>;

const SETTINGS: &[(&str, Check)] = &[
    (START, |text| parse_start(text).map(drop)),
    (ORDER, |text| parse_order(text).map(drop)),
    (RATE_LIMIT, |text| parse_rate(text).map(drop)),
    (PAUSED, |text| parse_flag(text).map(drop)),
    (HOLD_WHEN_DOWN, |text| parse_flag(text).map(drop)),
    (DATA_FILTER, |text| DataExpression::parse(text).map(drop)),
    (DEDUP_WINDOW, |text| parse_window(text).map(drop)),
    (HEADERS_SECRET, check_secret_name),
    (TOKEN_SECRET, check_secret_name),
    (SIGNING_SECRET, check_secret_name),
    (REPLIES, |text| parse_replies(text).map(drop)),
    (REVISION_HISTORY_LIMIT, |text| parse_count(text).map(drop)),
    (ROLLBACK_ERROR_RATE, |text| parse_share(text).map(drop)),
    (KAFKA_TOPIC, kafka_names::check_topic_name),
    (KAFKA_GROUP, kafka_names::check_group),
    (CHANNEL, |text| text.parse::<Backend>().map(drop)),
    (MAX_CONCURRENCY, |text| parse_concurrency(text).map(drop)),
];

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Order {
    Key,
    Strict,
}

/// Where a channel keeps its events.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub enum Backend {
    Memory,
    #[default]
    Sled,
    Kafka,
}

const BACKENDS: [(&str, Backend); 3] =
    [("memory", Backend::Memory), ("sled", Backend::Sled), ("kafka", Backend::Kafka)];

impl FromStr for Backend {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let found = BACKENDS.iter().find(|(name, _)| *name == text).map(|(_, backend)| *backend);
        let names = BACKENDS.map(|(name, _)| name);
        found.ok_or_else(|| format!("unknown channel {text:?}; {}", did_you_mean(text, names)))
    }
}

impl fmt::Display for Backend {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(
            BACKENDS.iter().find(|(_, backend)| backend == self).map_or("", |(name, _)| name),
        )
    }
}

impl Object {
    /// The backend that the resource's `leat.dev/channel` annotation asks for.
    pub fn chosen_backend(&self) -> Option<Backend> {
        self.annotation(CHANNEL)?.parse().ok()
    }

    /// The backend that holds the resource's events, once its status records one.
    pub fn backend_in_use(&self) -> Option<Backend> {
        self.status.annotation(CHANNEL)?.parse().ok()
    }

    pub fn revision_history_limit(&self) -> Option<usize> {
        parse_count(self.annotation(REVISION_HISTORY_LIMIT)?).ok()
    }

    pub fn rollback_error_rate(&self) -> Option<f64> {
        parse_share(self.annotation(ROLLBACK_ERROR_RATE)?).ok()
    }

    /// Returns the resource's annotations, without the `leat.dev/` settings that do not apply to
    /// `kind`.
    pub fn annotations_for(&self, kind: &Kind) -> impl Iterator<Item = (String, String)> {
        let applies = |name: &str| !name.starts_with(PREFIX) || kind.settings.contains(&name);
        self.metadata.annotations.clone().into_iter().filter(move |(name, _)| applies(name))
    }

    /// The time from which a new subscriber also receives events that are already stored.
    pub fn start(&self) -> Option<Timestamp> {
        parse_start(self.annotation(START)?).ok()
    }

    pub fn order(&self) -> Option<Order> {
        parse_order(self.annotation(ORDER)?).ok()
    }

    /// Whether the subscriber's replies are routed onward. A subscriber that gets signed events is
    /// a third party's endpoint, so it may publish replies only if the annotation allows that.
    pub fn routes_replies(&self) -> bool {
        let asked = self.annotation(REPLIES).and_then(|text| parse_replies(text).ok());
        asked.unwrap_or(self.annotation(SIGNING_SECRET).is_none())
    }

    /// The shortest time between two delivery attempts that the rate limit allows.
    pub fn attempt_interval(&self) -> Option<Duration> {
        parse_rate(self.annotation(RATE_LIMIT)?).ok()
    }

    /// Whether a boolean setting is present and true.
    pub fn is_set(&self, setting: &str) -> bool {
        self.annotation(setting).is_some_and(|text| parse_flag(text) == Ok(true))
    }

    pub fn dedup_window(&self) -> Option<Duration> {
        parse_window(self.annotation(DEDUP_WINDOW)?).ok().filter(|window| !window.is_zero())
    }

    pub fn max_concurrency(&self) -> Option<usize> {
        parse_concurrency(self.annotation(MAX_CONCURRENCY)?).ok()
    }
}

fn parse_start(text: &str) -> Result<Timestamp, String> {
    match text.trim() {
        "earliest" => Ok(Timestamp::UNIX_EPOCH),
        time => time.parse().map_err(|_| {
            format!("expected earliest, or a time such as 2030-01-31T12:00:00Z, found {text:?}")
        }),
    }
}

/// Parses a rate such as `100/s`, and returns the interval between two events at that rate.
pub fn parse_rate(text: &str) -> Result<Duration, String> {
    let parse = || {
        let (count, unit) = text.split_once('/')?;
        let (_, seconds) = [("s", 1.0), ("m", 60.0), ("h", 3600.0)]
            .into_iter()
            .find(|(name, _)| *name == unit.trim())?;
        let count: f64 = count.trim().parse().ok().filter(|count| (0.001..=1e9).contains(count))?;
        Some(Duration::from_secs_f64(seconds / count))
    };
    parse().ok_or_else(|| format!("expected a rate such as 100/s, 30/m or 1000/h, found {text:?}"))
}

fn parse_order(text: &str) -> Result<Order, String> {
    match text.trim() {
        "key" => Ok(Order::Key),
        "strict" => Ok(Order::Strict),
        _ => Err(format!("expected key or strict, found {text:?}")),
    }
}

/// Parses `leat.dev/replies`, and returns whether replies are routed.
fn parse_replies(text: &str) -> Result<bool, String> {
    match text.trim() {
        "route" => Ok(true),
        "ignore" => Ok(false),
        _ => Err(format!("expected route or ignore, found {text:?}")),
    }
}

fn parse_flag(text: &str) -> Result<bool, String> {
    text.trim()
        .to_lowercase()
        .parse()
        .map_err(|_| format!("expected \"true\" or \"false\", found {text:?}"))
}

fn parse_window(text: &str) -> Result<Duration, String> {
    IsoDuration(text.trim().to_owned())
        .get()
        .ok_or_else(|| format!("expected an ISO 8601 duration such as PT5M, found {text:?}"))
}

/// Checks the name of a Secret. The error does not quote the text, in case someone put the secret
/// itself here.
pub(crate) fn check_secret_name(text: &str) -> Result<(), String> {
    is_subdomain(text)
        .then_some(())
        .ok_or("expected the name of a Secret in the same namespace".into())
}

fn parse_count(text: &str) -> Result<usize, String> {
    text.trim().parse().map_err(|_| format!("expected a whole number, found {text:?}"))
}

fn parse_share(text: &str) -> Result<f64, String> {
    let (digits, whole) =
        text.trim().strip_suffix('%').map_or((text, 1.0), |digits| (digits, 100.0));
    let share = digits
        .trim()
        .parse::<f64>()
        .ok()
        .map(|part| part / whole)
        .filter(|share| (0.0..1.0).contains(share));
    share.ok_or_else(|| {
        format!("expected a share below the whole, such as 5% or 0.05, found {text:?}")
    })
}

fn parse_concurrency(text: &str) -> Result<usize, String> {
    let number =
        text.trim().parse().ok().filter(|number| (1..=HIGHEST_CONCURRENCY).contains(number));
    number.ok_or_else(|| {
        format!("expected a whole number from 1 to {HIGHEST_CONCURRENCY}, found {text:?}")
    })
}

pub(crate) fn check(object: &Object, report: &mut Report) {
    let kind = object.kind;
    for (name, value) in &object.metadata.annotations {
        let Some(word) = name.strip_prefix(PREFIX) else { continue };
        let problem = match SETTINGS.iter().find(|(known, _)| known == name) {
            Some((_, check)) if kind.settings.contains(&name.as_str()) => check(value).err(),
            Some(_) => Some(format!("does not apply to a {}; remove it", kind.name)),
            None => Some(
                match nearest(word, SETTINGS.iter().map(|(known, _)| &known[PREFIX.len()..])) {
                    Some(meant) => format!("unknown setting; did you mean \"{PREFIX}{meant}\"?"),
                    None if kind.settings.is_empty() => {
                        format!("unknown setting; a {} has none", kind.name)
                    }
                    None => {
                        format!("unknown setting; expected one of: {}", kind.settings.join(", "))
                    }
                },
            ),
        };
        if let Some(message) = problem {
            report.error(FieldPath::annotation(name), message);
        }
    }
}
