//! The cron syntax of PingSource.

use croner::Cron;
use croner::parser::{CronParser, Seconds, Year};
use jiff::Timestamp;
use jiff::tz::TimeZone;

const MAX_LENGTH: usize = 1024;

#[derive(Debug, Clone)]
pub struct Schedule {
    cron: Cron,
    zone: TimeZone,
}

impl Schedule {
    /// An error names the field at fault, and why.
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
        let parser = CronParser::builder().seconds(Seconds::Optional).year(Year::Disallowed);
        // Knative reads `?` as `*` in every field.
        let cron = parser.sloppy_ranges(true).build().parse(&pattern.replace('?', "*"));
        Ok(Self { cron: cron.map_err(|error| invalid(&error.to_string()))?, zone })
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
