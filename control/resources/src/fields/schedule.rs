//! The cron syntax of PingSource.
//!
//! Knative reads it with robfig/cron, and croner reads steps, stars and names differently. So each
//! field that Knative would take is spelled out as plain numbers before croner sees it.

use std::collections::BTreeSet;

use croner::Cron;
use croner::parser::{CronParser, Seconds, Year};
use jiff::Timestamp;
use jiff::tz::TimeZone;

const MAX_LENGTH: usize = 1024;

/// The values that a cron field can have. The first of `names` stands for `min`.
struct Field {
    min: usize,
    max: usize,
    names: &'static [&'static str],
}

/// The cron fields in order, from seconds to weekdays.
const FIELDS: [Field; 6] = [
    Field { min: 0, max: 59, names: &[] },
    Field { min: 0, max: 59, names: &[] },
    Field { min: 0, max: 23, names: &[] },
    Field { min: 1, max: 31, names: &[] },
    Field {
        min: 1,
        max: 12,
        names: &[
            "jan", "feb", "mar", "apr", "may", "jun", "jul", "aug", "sep", "oct", "nov", "dec",
        ],
    },
    Field { min: 0, max: 6, names: &["sun", "mon", "tue", "wed", "thu", "fri", "sat"] },
];

#[derive(Debug, Clone)]
pub struct Schedule {
    cron: Cron,
    zone: TimeZone,
    /// The first field that Knative would refuse, such as `7` for Sunday or `L` for the last day.
    pub(crate) extension: Option<String>,
}

impl Schedule {
    /// Parses a schedule. An error gives the name of the spec's field that is at fault, and the
    /// reason.
    pub fn parse(schedule: &str, timezone: &str) -> Result<Self, (&'static str, String)> {
        let schedule = schedule.trim();
        let zoned = schedule.strip_prefix("CRON_TZ=").or(schedule.strip_prefix("TZ="));
        let (zone_field, zone, pattern) = match zoned.and_then(|rest| rest.split_once(' ')) {
            Some(_) if !timezone.is_empty() => {
                return Err(("timezone", "repeats the zone in the schedule; remove one".into()));
            }
            Some((zone, pattern)) => ("schedule", zone, pattern),
            None => ("timezone", timezone, schedule),
        };
        let zone = match zone {
            "" => TimeZone::UTC,
            "Local" => TimeZone::system(),
            name => TimeZone::get(name).map_err(|_| {
                (
                    zone_field,
                    format!("expected an IANA time zone such as Europe/Oslo, found {name:?}"),
                )
            })?,
        };
        let invalid = |cause: &str| {
            let expected = "five cron fields, six with seconds first, or a name such as @hourly";
            ("schedule", format!("expected {expected}: {cause}"))
        };
        if pattern.contains("@every") {
            return Err(invalid("@every is not supported; for ten seconds write */10 * * * * *"));
        }
        if pattern.len() > MAX_LENGTH {
            return Err(invalid("it is too long"));
        }
        let mut texts: Vec<_> = pattern.split_whitespace().map(str::to_owned).collect();
        let mut extension = None;
        if let count @ (5 | 6) = texts.len() {
            for (text, field) in texts.iter_mut().zip(&FIELDS[FIELDS.len() - count..]) {
                *text = field.spell_out(text).unwrap_or_else(|| {
                    extension.get_or_insert_with(|| text.clone());
                    text.replace('?', "*")
                });
            }
        }
        let parser = CronParser::builder().seconds(Seconds::Optional).year(Year::Disallowed);
        let cron = parser.sloppy_ranges(true).build().parse(&texts.join(" "));
        Ok(Self { cron: cron.map_err(|error| invalid(&error.to_string()))?, zone, extension })
    }

    /// The first tick after `time`; `None` if there is never one, as on 30 February.
    pub fn after(&self, time: Timestamp) -> Option<Timestamp> {
        let whole_second = Timestamp::from_second(time.as_second()).ok()?;
        let next = self
            .cron
            .find_next_occurrence(&whole_second.to_zoned_datetime(self.zone.clone()), false);
        Some(next.ok()?.timestamp())
    }
}

impl Field {
    /// Gives `*` or a list of numbers, or `None` if Knative would refuse the text. The star matters:
    /// only when neither of the two day fields has one does a day that matches either of them count.
    fn spell_out(&self, text: &str) -> Option<String> {
        let (mut values, mut has_star) = (BTreeSet::new(), false);
        for item in text.split(',').filter(|item| !item.is_empty()) {
            let (range, step) = match item.split_once('/') {
                Some((range, step)) => (range, Some(step.parse().ok().filter(|step| *step > 0)?)),
                None => (item, None),
            };
            let (low, high) = range.split_once('-').map_or((range, None), |(a, b)| (a, Some(b)));
            let (first, last) = match (low, high) {
                ("*" | "?", _) => {
                    has_star |= step.is_none_or(|step| step == 1);
                    (self.min, self.max)
                }
                (_, Some(high)) => (self.value(low)?, self.value(high)?),
                (_, None) if step.is_some() => (self.value(low)?, self.max),
                (_, None) => (self.value(low)?, self.value(low)?),
            };
            if first > last {
                return None;
            }
            values.extend((first..=last).step_by(step.unwrap_or(1)));
        }
        let numbers: Vec<_> = values.iter().map(usize::to_string).collect();
        (!numbers.is_empty()).then(|| if has_star { "*".into() } else { numbers.join(",") })
    }

    fn value(&self, text: &str) -> Option<usize> {
        let named = self.names.iter().position(|name| name.eq_ignore_ascii_case(text));
        let value = named.map(|index| index + self.min).or_else(|| text.parse().ok());
        value.filter(|value| (self.min..=self.max).contains(value))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Returns the next four ticks, as wall-clock times of the zone in the given format.
    fn ticks(schedule: &str, zone: &str, from: &str, format: &str) -> String {
        let schedule = Schedule::parse(schedule, zone).unwrap();
        let all = std::iter::successors(from.parse().ok(), |time| schedule.after(*time));
        let show = |tick: Timestamp| {
            tick.to_zoned_datetime(schedule.zone.clone()).strftime(format).to_string()
        };
        all.skip(1).take(4).map(show).collect::<Vec<_>>().join(" ")
    }

    #[test]
    fn steps_stars_and_names_mean_what_they_do_in_knative() {
        for (schedule, days) in [
            ("0 9 */1 * 1", "Mon06 Mon13 Mon20 Mon27"),
            ("0 9 ?/1 * mon", "Mon06 Mon13 Mon20 Mon27"),
            ("0 9 5,* * 1", "Mon06 Mon13 Mon20 Mon27"),
            ("0 9 15 * */1", "Wed15 Sat15 Tue15 Thu15"),
            ("0 9 * * 1/2", "Fri03 Mon06 Wed08 Fri10"),
            ("0 9 * * FRI/1", "Fri03 Sat04 Fri10 Sat11"),
            ("0 9 * * sun-sun", "Sun05 Sun12 Sun19 Sun26"),
            ("0 9 */10 * 1", "Mon06 Sat11 Mon13 Mon20"),
            ("0 9 1-31 * 1", "Thu02 Fri03 Sat04 Sun05"),
            ("0 9 +2,,3, * *", "Thu02 Fri03 Sun02 Mon03"),
            ("0 9 2/400 * *", "Thu02 Sun02 Wed02 Fri02"),
        ] {
            assert_eq!(ticks(schedule, "", "2026-07-01T10:00:00Z", "%a%d"), days, "{schedule}");
            assert_eq!(Schedule::parse(schedule, "").unwrap().extension, None);
        }
    }

    #[test]
    fn what_knative_refuses_is_taken_only_if_it_has_a_usual_meaning() {
        for (schedule, field, days) in [
            ("0 9 * * 6-7", "6-7", "Sat04 Sun05 Sat11 Sun12"),
            ("0 9 L * ?", "L", "Fri31 Mon31 Wed30 Sat31"),
        ] {
            assert_eq!(ticks(schedule, "", "2026-07-01T10:00:00Z", "%a%d"), days);
            assert_eq!(Schedule::parse(schedule, "").unwrap().extension.unwrap(), field);
        }
        for schedule in ["60 * * * *", "*/0 * * * *", "* * 0 * *", "1/2/3 * * * *", ", * * * *"] {
            assert!(Schedule::parse(schedule, "").is_err(), "{schedule}");
        }
    }

    #[test]
    fn a_daily_time_comes_once_on_the_days_when_the_clocks_change() {
        let around = |from| ticks("30 2 * * *", "Europe/Oslo", from, "%d@%R");
        assert_eq!(around("2026-03-27T12:00:00Z"), "28@02:30 29@03:00 30@02:30 31@02:30");
        assert_eq!(around("2026-10-23T12:00:00Z"), "24@02:30 25@02:30 26@02:30 27@02:30");
    }
}
