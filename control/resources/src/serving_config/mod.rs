//! Knative Serving's ConfigMaps, and the annotations that override them.

mod autoscaling;
mod knobs;

use std::collections::BTreeMap;
use std::time::Duration;

use serde::Deserialize;

pub use self::autoscaling::{AUTOSCALING, Autoscaling};
use self::knobs::Knobs;
pub use self::knobs::parse_duration;
use crate::fields::pod::Quantity;
use crate::{FieldPath, InvalidValue, Key, Lookup, Object, Report};

const NAMESPACE: &str = "knative-serving";
pub const AUTOSCALER: &str = "config-autoscaler";
pub const DEFAULTS: &str = "config-defaults";
pub const DOMAINS: &str = "config-domain";
pub const GC: &str = "config-gc";
const FEATURES: &str = "config-features";

const USUAL_DOMAIN: &str = "localhost";
const HOUR: Duration = Duration::from_secs(3600);

pub fn key(name: &str) -> Key {
    Key::config_map(NAMESPACE, name)
}

/// Checks one of these ConfigMaps, and says whether it is one.
pub(crate) fn check(config_map: &Object, report: &mut Report) -> bool {
    let mut knobs = Knobs::of(Some(config_map));
    match config_map.metadata.name.as_str() {
        _ if config_map.metadata.namespace != NAMESPACE => return false,
        AUTOSCALER => drop(Autoscaling::from(&mut knobs, 0)),
        DEFAULTS => drop(RevisionDefaults::from(&mut knobs)),
        GC => drop(Collection::from(&mut knobs)),
        FEATURES => drop(read_features(&mut knobs)),
        DOMAINS => {
            for (path, domain) in domains(config_map) {
                domain.err().into_iter().for_each(|why| report.error(path.clone(), why));
            }
            return true;
        }
        _ => return false,
    }
    knobs.report_config(report);
    true
}

/// Whether it is one of the ConfigMaps that every installation of Knative Serving has.
pub fn is_installed(config_map: &Key) -> bool {
    let unread = ["config-deployment", "config-network", "config-logging", "config-observability"];
    [AUTOSCALER, DEFAULTS, DOMAINS, GC, FEATURES]
        .iter()
        .chain(&unread)
        .any(|name| key(name) == *config_map)
}

/// Whether a request can choose a traffic tag by a header.
pub fn routes_by_tag_header(lookup: &dyn Lookup) -> bool {
    read_features(&mut Knobs::of(lookup.get(&key(FEATURES)).as_deref()))
}

fn read_features(knobs: &mut Knobs<'_>) -> bool {
    let parse = |text: &str| match &*text.to_ascii_lowercase() {
        "enabled" => Some(true),
        "allowed" | "disabled" => Some(false),
        _ => None,
    };
    knobs.read(&[], "tag-header-based-routing", "enabled or disabled", parse).unwrap_or(false)
}

/// The settings in `config-defaults`.
pub(crate) struct RevisionDefaults {
    pub timeout_seconds: u32,
    pub max_timeout_seconds: u32,
    pub response_start_timeout_seconds: u32,
    pub idle_timeout_seconds: u32,
    pub concurrency: u32,
    pub max_concurrency: u32,
    pub allows_no_concurrency_limit: bool,
    pub container_name: String,
    pub limits: Vec<(&'static str, String)>,
}

impl RevisionDefaults {
    pub fn of(config_map: Option<&Object>) -> Self {
        Self::from(&mut Knobs::of(config_map))
    }

    fn from(knobs: &mut Knobs<'_>) -> Self {
        let mut number =
            |key, usual, least| knobs.number(&[], key, least..=i32::MAX as u32).unwrap_or(usual);
        let mut defaults = Self {
            timeout_seconds: number("revision-timeout-seconds", 300, 1),
            max_timeout_seconds: number("max-revision-timeout-seconds", 600, 1),
            response_start_timeout_seconds: number("revision-response-start-timeout-seconds", 0, 0),
            idle_timeout_seconds: number("revision-idle-timeout-seconds", 0, 0),
            concurrency: number("container-concurrency", 0, 0),
            max_concurrency: number("container-concurrency-max-limit", 1000, 1),
            allows_no_concurrency_limit: knobs
                .switch("allow-container-concurrency-zero")
                .unwrap_or(true),
            container_name: (knobs
                .read(&[], "container-name-template", "a name", |text| Some(text.to_owned())))
            .unwrap_or("user-container".into()),
            limits: Vec::new(),
        };
        for (name, key) in [("cpu", "revision-cpu-limit"), ("memory", "revision-memory-limit")] {
            let quantity =
                |text: &str| Quantity(text.to_owned()).get().map(|_| (name, text.to_owned()));
            defaults.limits.extend(knobs.read(
                &[],
                key,
                "a quantity such as 500m or 128Mi",
                quantity,
            ));
        }
        defaults
    }
}

/// The settings in `config-gc`, for the garbage collection of Revisions. `None` stands for
/// `disabled`.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Collection {
    pub since_creation: Option<Duration>,
    pub since_last_routed: Option<Duration>,
    pub fewest: usize,
    pub most: Option<usize>,
}

impl Collection {
    pub fn of(config_map: Option<&Object>) -> Self {
        Self::from(&mut Knobs::of(config_map))
    }

    fn from(knobs: &mut Knobs<'_>) -> Self {
        let mut time = |key, usual| {
            let parse = |text: &str| {
                if text == "disabled" { Some(None) } else { parse_duration(text).map(Some) }
            };
            knobs
                .read(&[], key, "a duration such as 48h, or disabled", parse)
                .unwrap_or(Some(usual))
        };
        let count =
            |text: &str| if text == "disabled" { Some(None) } else { text.parse().ok().map(Some) };
        Self {
            since_creation: time("retain-since-create-time", 48 * HOUR),
            since_last_routed: time("retain-since-last-active-time", 15 * HOUR),
            fewest: knobs.number(&[], "min-non-active-revisions", 0..=100_000).unwrap_or(20),
            most: knobs
                .read(&[], "max-non-active-revisions", "a number, or disabled", count)
                .unwrap_or(Some(1000)),
        }
    }
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct DomainRule {
    selector: BTreeMap<String, String>,
}

/// Returns the domain of a Route with these labels: the entry of `config-domain` with the most
/// specific selector that matches.
pub fn domain_of(labels: &BTreeMap<String, String>, config_map: Option<&Object>) -> String {
    let rules = config_map.into_iter().flat_map(domains).filter_map(|(_, rule)| rule.ok());
    let fitting = rules.filter(|(_, rule)| {
        rule.selector.iter().all(|(name, value)| labels.get(name) == Some(value))
    });
    let best = fitting.min_by_key(|(_, rule)| std::cmp::Reverse(rule.selector.len()));
    best.map_or(USUAL_DOMAIN.into(), |(domain, _)| domain)
}

fn domains(
    config_map: &Object,
) -> impl Iterator<Item = (FieldPath, Result<(String, DomainRule), InvalidValue>)> {
    config_map.entries().filter(|(name, _)| !name.starts_with('_')).map(|(name, text)| {
        let rule = match text.trim() {
            "" => Ok(DomainRule::default()),
            yaml => serde_saphyr::from_str(yaml)
                .map_err(|_| InvalidValue("expected nothing, or YAML with a selector".into())),
        };
        (FieldPath::from("data").field(name), rule.map(|rule| (name.to_lowercase(), rule)))
    })
}
