//! Leat's own settings. They are annotations, so a manifest stays valid on Knative. A backend
//! declares the settings that only it has in its own folder.
//!
//! A resource that consists of others passes its settings on to the parts that they apply to.

use std::time::Duration;

use jiff::Timestamp;
use leat_filter::DataExpression;

use crate::Role::{Channel, ChoosesBackend, Consumer, Flow, Forwards, Ingress, Subscriber};
use crate::fields::IsoDuration;
use crate::fields::names::is_subdomain;
use crate::setting::settings;
use crate::{Backend, InvalidValue, Setting};

pub const HIGHEST_CONCURRENCY: usize = 4096;
const LARGEST_BATCH: usize = 1000;
const MOST_BATCH_BYTES: u64 = 16 * 1024 * 1024;

const ON_STREAMS: &[&str] = &["Broker", "Channel", "NatsJetStreamChannel", "RabbitmqChannel"];

settings! {
    CHANNEL: &'static Backend = Setting {
        name: "leat.dev/channel",
        roles: &[ChoosesBackend],
        kinds: &[],
        parse: Backend::named,
    };
    MAX_CONCURRENCY: usize = Setting {
        name: "leat.dev/max-concurrency",
        roles: &[Subscriber, Flow, Consumer],
        kinds: &["JobSink"],
        parse: |text| number_up_to(HIGHEST_CONCURRENCY, text),
    };
    /// The time from which a new subscriber also receives events that are already stored.
    START: Timestamp = Setting {
        name: "leat.dev/start",
        roles: &[Subscriber],
        kinds: &[],
        parse: start,
    };
    ORDER: Order = Setting {
        name: "leat.dev/order",
        roles: &[Subscriber, Flow],
        kinds: &[],
        parse: order,
    };
    /// Whether delivery is ordered. This is Knative's annotation, which Leat honours on every
    /// backend unless [`ORDER`] is given.
    DELIVERY_ORDER: bool = Setting {
        name: "kafka.eventing.knative.dev/delivery.order",
        roles: &[Subscriber, Flow],
        kinds: &[],
        parse: is_ordered,
    };
    /// The value is the shortest time between two attempts.
    RATE_LIMIT: Duration = Setting {
        name: "leat.dev/rate-limit",
        roles: &[Subscriber, Flow, Consumer],
        kinds: &[],
        parse: interval,
    };
    PAUSED: bool = Setting {
        name: "leat.dev/paused",
        roles: &[Subscriber, Flow, Consumer],
        kinds: &[],
        parse: flag,
    };
    HOLD_WHEN_DOWN: bool = Setting {
        name: "leat.dev/hold-when-down",
        roles: &[Subscriber, Flow, Consumer],
        kinds: &[],
        parse: flag,
    };
    HEADERS_SECRET: String = Setting {
        name: "leat.dev/headers-secret",
        roles: &[Subscriber],
        kinds: &["EventTransform"],
        parse: secret_name,
    };
    SIGNING_SECRET: String = Setting {
        name: "leat.dev/signing-secret",
        roles: &[Subscriber],
        kinds: &["EventTransform"],
        parse: secret_name,
    };
    OAUTH2_SECRET: String = Setting {
        name: "leat.dev/oauth2-secret",
        roles: &[Subscriber],
        kinds: &["EventTransform"],
        parse: secret_name,
    };
    TLS_SECRET: String = Setting {
        name: "leat.dev/tls-secret",
        roles: &[Subscriber],
        kinds: &["EventTransform"],
        parse: secret_name,
    };
    /// On a Broker, it is the default for the Triggers.
    EXTERNAL: bool = Setting {
        name: "leat.dev/external",
        roles: &[Subscriber],
        kinds: &["Broker"],
        parse: flag,
    };
    /// Whether every attempt is recorded. An outside endpoint has this unless it says otherwise.
    HISTORY: bool = Setting { name: "leat.dev/history", roles: &[Subscriber, Flow], kinds: &["Broker"], parse: flag };
    DELAY: Duration = Setting {
        name: "leat.dev/delay",
        roles: &[Subscriber],
        kinds: &[],
        parse: duration,
    };
    /// The attribute that holds each event's own time.
    DELIVER_AT: String = Setting {
        name: "leat.dev/deliver-at",
        roles: &[Subscriber],
        kinds: &[],
        parse: attribute,
    };
    BATCH_SIZE: usize = Setting {
        name: "leat.dev/batch-size",
        roles: &[Subscriber],
        kinds: &[],
        parse: |text| number_up_to(LARGEST_BATCH, text),
    };
    BATCH_WAIT: Duration = Setting {
        name: "leat.dev/batch-wait",
        roles: &[Subscriber],
        kinds: &[],
        parse: duration,
    };
    BATCH_BYTES: usize = Setting {
        name: "leat.dev/batch-bytes",
        roles: &[Subscriber],
        kinds: &[],
        parse: batch_bytes,
    };
    /// The value says whether replies are routed.
    REPLIES: bool = Setting {
        name: "leat.dev/replies",
        roles: &[Subscriber],
        kinds: &[],
        parse: routes_replies,
    };
    DATA_FILTER: DataExpression = Setting {
        name: "leat.dev/data-filter",
        roles: &[],
        kinds: &["Trigger"],
        parse: |text| DataExpression::parse(text).map_err(|why| InvalidValue(why.to_string())),
    };
    /// A window of zero turns deduplication off.
    DEDUP_WINDOW: Duration = Setting {
        name: "leat.dev/dedup-window",
        roles: &[Channel],
        kinds: &["Broker", "WebhookSource"],
        parse: duration,
    };
    /// Sets a channel's streams on NATS or RabbitMQ apart from those of another installation.
    STREAM_PREFIX: String = Setting {
        name: "leat.dev/stream-prefix",
        roles: &[],
        kinds: ON_STREAMS,
        parse: |text| match is_subdomain(text) && !text.contains('.') {
            true => Ok(text.to_owned()),
            false => Err(InvalidValue::expected("a name of a-z, 0-9 and '-'", text)),
        },
    };
    STREAM_PARTITIONS: usize = Setting {
        name: "leat.dev/stream-partitions",
        roles: &[],
        kinds: ON_STREAMS,
        parse: |text| number_up_to(64, text),
    };
    STREAM_REPLICAS: usize = Setting {
        name: "leat.dev/stream-replicas",
        roles: &[],
        kinds: ON_STREAMS,
        parse: |text| number_up_to(5, text),
    };
    /// The longest that the server keeps an event, delivered or not.
    STREAM_RETENTION: Duration = Setting {
        name: "leat.dev/stream-retention",
        roles: &[],
        kinds: ON_STREAMS,
        parse: |text| match duration(text)? {
            time if time.as_secs() > 0 => Ok(time),
            _ => Err(InvalidValue::expected("at least PT1S", text)),
        },
    };
    TOKEN_SECRET: String = Setting {
        name: "leat.dev/token-secret",
        roles: &[Ingress, Forwards],
        kinds: &["PullSink"],
        parse: secret_name,
    };
    /// The other namespaces whose subscribers and sources need no token.
    TRUSTED_NAMESPACES: Vec<String> = Setting {
        name: "leat.dev/trusted-namespaces",
        roles: &[Ingress, Forwards],
        kinds: &[],
        parse: namespaces,
    };
    REVISION_HISTORY_LIMIT: usize = Setting {
        name: "leat.dev/revision-history-limit",
        roles: &[],
        kinds: &["Service", "Configuration"],
        parse: count,
    };
    /// The folder of a local program's code.
    SOURCE: String = Setting {
        name: "leat.dev/source",
        roles: &[],
        kinds: &["Service", "Configuration", "Revision"],
        parse: |text| match text {
            "" => Err(InvalidValue("expected a folder".into())),
            folder => Ok(folder.to_owned()),
        },
    };
    ROLLBACK_ERROR_RATE: f64 = Setting {
        name: "leat.dev/rollback-error-rate",
        roles: &[],
        kinds: &["Service", "Route"],
        parse: share,
    };
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Order {
    Key,
    Strict,
}

fn start(text: &str) -> Result<Timestamp, InvalidValue> {
    match text.trim() {
        "earliest" => Ok(Timestamp::UNIX_EPOCH),
        time => time.parse().map_err(|_| {
            InvalidValue::expected("earliest, or a time such as 2030-01-31T12:00:00Z", text)
        }),
    }
}

/// Parses a rate such as `100/s`, and returns the interval between two events at that rate.
fn interval(text: &str) -> Result<Duration, InvalidValue> {
    let parse = || {
        let (count, unit) = text.split_once('/')?;
        let (_, seconds) = [("s", 1.0), ("m", 60.0), ("h", 3600.0)]
            .into_iter()
            .find(|(name, _)| *name == unit.trim())?;
        let count: f64 = count.trim().parse().ok().filter(|count| (0.001..=1e9).contains(count))?;
        Some(Duration::from_secs_f64(seconds / count))
    };
    parse().ok_or_else(|| InvalidValue::expected("a rate such as 100/s, 30/m or 1000/h", text))
}

fn order(text: &str) -> Result<Order, InvalidValue> {
    match text.trim() {
        "key" => Ok(Order::Key),
        "strict" => Ok(Order::Strict),
        _ => Err(InvalidValue::expected("key or strict", text)),
    }
}

fn is_ordered(text: &str) -> Result<bool, InvalidValue> {
    match text.trim().to_ascii_lowercase().as_str() {
        "ordered" => Ok(true),
        "unordered" => Ok(false),
        _ => Err(InvalidValue("expected \"ordered\" or \"unordered\"".into())),
    }
}

fn routes_replies(text: &str) -> Result<bool, InvalidValue> {
    match text.trim() {
        "route" => Ok(true),
        "ignore" => Ok(false),
        _ => Err(InvalidValue::expected("route or ignore", text)),
    }
}

pub(crate) fn flag(text: &str) -> Result<bool, InvalidValue> {
    let flag = text.trim().to_lowercase().parse();
    flag.map_err(|_| InvalidValue::expected("\"true\" or \"false\"", text))
}

fn duration(text: &str) -> Result<Duration, InvalidValue> {
    let duration = IsoDuration(text.trim().to_owned()).get();
    duration.ok_or_else(|| InvalidValue::expected("an ISO 8601 duration such as PT5M", text))
}

/// The error does not quote the text, in case someone put the secret itself here.
pub(crate) fn secret_name(text: &str) -> Result<String, InvalidValue> {
    let expected = || InvalidValue("expected the name of a Secret in the same namespace".into());
    is_subdomain(text).then(|| text.to_owned()).ok_or_else(expected)
}

fn namespaces(text: &str) -> Result<Vec<String>, InvalidValue> {
    let names = text.split(',').map(str::trim).filter(|name| !name.is_empty());
    let all = names.map(|name| is_subdomain(name).then(|| name.to_owned())).collect::<Option<_>>();
    all.ok_or_else(|| InvalidValue::expected("namespaces with commas between them", text))
}

fn count(text: &str) -> Result<usize, InvalidValue> {
    text.trim().parse().map_err(|_| InvalidValue::expected("a whole number", text))
}

fn share(text: &str) -> Result<f64, InvalidValue> {
    let (digits, whole) =
        text.trim().strip_suffix('%').map_or((text, 1.0), |digits| (digits, 100.0));
    let share = digits.trim().parse::<f64>().ok().map(|part| part / whole);
    share
        .filter(|share| (0.0..1.0).contains(share))
        .ok_or_else(|| InvalidValue::expected("a share below the whole, such as 5% or 0.05", text))
}

pub(crate) fn number_up_to(most: usize, text: &str) -> Result<usize, InvalidValue> {
    let number = text.trim().parse().ok().filter(|number| (1..=most).contains(number));
    number.ok_or_else(|| InvalidValue::expected(&format!("a whole number from 1 to {most}"), text))
}

fn batch_bytes(text: &str) -> Result<usize, InvalidValue> {
    let bytes = parse_size::parse_size(text.trim())
        .ok()
        .filter(|bytes| (1024..=MOST_BATCH_BYTES).contains(bytes));
    bytes
        .map(|bytes| bytes as usize)
        .ok_or_else(|| InvalidValue::expected("a size from 1KiB to 16MiB", text))
}

fn attribute(text: &str) -> Result<String, InvalidValue> {
    let name = text.trim();
    let is_valid = name == "time" || leat_event::check_extension_name(name).is_ok();
    is_valid.then(|| name.to_owned()).ok_or_else(|| {
        InvalidValue::expected("time, or an extension's name of a-z and 0-9, without \"ce-\"", text)
    })
}
