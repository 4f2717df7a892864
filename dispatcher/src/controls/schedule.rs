//! When an event is due. One that is not yet due is parked like a retry.

use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use jiff::{SignedDuration, Timestamp};
use leat_event::Event;
use tokio::time::Instant;

/// An event keeps its room in the channel until it is due, so its producer may not name any time.
const FURTHEST: SignedDuration = SignedDuration::from_hours(365 * 24);
const CLOCK_INTERVAL: Duration = Duration::from_secs(60);
const CLOCK_TOLERANCE: Duration = Duration::from_secs(5);

/// An event is due once both parts allow it.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Schedule {
    /// This counts from the event's arrival.
    pub delay: Duration,
    /// The attribute that may hold the event's own time.
    pub attribute: Option<Arc<str>>,
}

impl Schedule {
    /// The error says why the event's own time cannot be used.
    pub fn due(&self, event: &Event, arrived: Timestamp) -> Result<Timestamp, String> {
        let delayed = arrived.checked_add(self.delay).unwrap_or(Timestamp::MAX);
        let Some((name, text)) =
            self.attribute.as_ref().and_then(|name| Some((name, event.text(name)?)))
        else {
            return Ok(delayed);
        };
        match text.trim().parse::<Timestamp>() {
            Ok(time) if time.duration_since(arrived) <= FURTHEST => Ok(time.max(delayed)),
            Ok(time) => {
                Err(format!("its {name} is {time}, which is over 365 days after its arrival"))
            }
            Err(_) => Err(format!(
                "its {name} is \"{text:.60}\", and not a time such as 2030-01-31T12:00:00Z"
            )),
        }
    }
}

/// This text is stored with each delayed delivery, so that a change is noticed after a restart.
impl fmt::Display for Schedule {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let delay = SignedDuration::try_from(self.delay).unwrap_or(SignedDuration::MAX);
        match &self.attribute {
            None => write!(f, "delayed by {delay:#}"),
            Some(name) if delay.is_zero() => write!(f, "due at its {name}"),
            Some(name) => write!(f, "delayed by {delay:#}, and until its {name}"),
        }
    }
}

/// Notices when the time of day runs ahead of the timers, as it does while a laptop sleeps.
pub(crate) struct ClockWatch(Instant, Timestamp);

impl ClockWatch {
    pub fn start() -> Self {
        Self(Instant::now(), Timestamp::now())
    }

    pub fn next_look(&self) -> Instant {
        self.0 + CLOCK_INTERVAL
    }

    pub fn has_jumped(&mut self) -> bool {
        let Self(instant, time) = std::mem::replace(self, Self::start());
        let passed = Duration::try_from(self.1.duration_since(time));
        passed.is_ok_and(|passed| passed > self.0 - instant + CLOCK_TOLERANCE)
    }
}
