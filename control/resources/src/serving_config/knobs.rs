//! Reads settings that are text: each from an annotation, or else from a key of a ConfigMap.

use std::collections::BTreeMap;
use std::fmt::Display;
use std::ops::RangeInclusive;
use std::str::FromStr;
use std::time::Duration;

use jiff::SignedDuration;

use crate::{FieldPath, Object, Report};

/// The settings that have not been read yet. Reading one removes it, so those left at the end are
/// unknown.
pub(super) struct Knobs<'a> {
    /// The annotations, keyed by their names without the prefix.
    pub annotations: BTreeMap<&'a str, &'a str>,
    config: BTreeMap<&'a str, String>,
    pub bad_annotations: Vec<(&'a str, String)>,
    bad_keys: Vec<(&'a str, String)>,
}

impl<'a> Knobs<'a> {
    pub fn of(config_map: Option<&'a Object>) -> Self {
        let config = config_map.into_iter().flat_map(Object::entries).collect();
        Self {
            annotations: BTreeMap::new(),
            config,
            bad_annotations: Vec::new(),
            bad_keys: Vec::new(),
        }
    }

    /// Reads one setting from an annotation, or else from the ConfigMap's `key`. `names` are the
    /// annotation's spellings. An invalid value is recorded and treated as absent.
    pub fn read<T>(
        &mut self,
        names: &[&str],
        key: &str,
        expected: &str,
        parse: impl Fn(&str) -> Option<T>,
    ) -> Option<T> {
        let read = |text: &str| {
            parse(text.trim()).ok_or_else(|| format!("expected {expected}, found {text:?}"))
        };
        let mut value = None;
        if let Some((key, text)) = self.config.remove_entry(key) {
            value = read(&text).map_err(|why| self.bad_keys.push((key, why))).ok();
        }
        for (name, text) in
            names.iter().rev().filter_map(|name| self.annotations.remove_entry(*name))
        {
            value = read(text).map_err(|why| self.bad_annotations.push((name, why))).ok().or(value);
        }
        value
    }

    pub fn number<T>(&mut self, names: &[&str], key: &str, range: RangeInclusive<T>) -> Option<T>
    where
        T: FromStr + PartialOrd + Display,
    {
        let expected = format!("a number from {} to {}", range.start(), range.end());
        self.read(names, key, &expected, |text| {
            text.parse().ok().filter(|number| range.contains(number))
        })
    }

    pub fn seconds(
        &mut self,
        names: &[&str],
        key: &str,
        range: RangeInclusive<u64>,
    ) -> Option<u64> {
        let expected = format!("a duration from {}s to {}s", range.start(), range.end());
        let parse = |text: &str| {
            parse_duration(text).map(|time| time.as_secs()).filter(|time| range.contains(time))
        };
        self.read(names, key, &expected, parse)
    }

    pub fn switch(&mut self, key: &str) -> Option<bool> {
        self.read(&[], key, "true or false", |text| text.to_lowercase().parse().ok())
    }

    /// Reports the ConfigMap's invalid and unknown keys. Call it after every setting has been read.
    pub fn report_config(self, report: &mut Report) {
        let path = |key: &str| FieldPath::from("data").field(key);
        self.bad_keys.into_iter().for_each(|(key, why)| report.error(path(key), why));
        for key in self.config.into_keys().filter(|key| !key.starts_with('_')) {
            report.warn(path(key), "Leat ignores this key");
        }
    }
}

/// Parses a duration in Go's syntax, such as `1m30s`. It must be under a hundred years.
pub fn parse_duration(text: &str) -> Option<Duration> {
    let signed = if text == "0" { SignedDuration::ZERO } else { text.parse().ok()? };
    Duration::try_from(signed).ok().filter(|time| time.as_secs() < 100 * 365 * 86_400)
}
