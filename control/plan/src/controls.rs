//! Turns the annotations that control delivery into the dispatcher's settings.

use std::time::Duration;

use leat_dispatcher::{BatchLimits, Controls, Schedule};
use leat_resources::Admitted;
use leat_resources::settings::{
    BATCH_BYTES, BATCH_SIZE, BATCH_WAIT, DELAY, DELIVER_AT, HOLD_WHEN_DOWN, PAUSED, RATE_LIMIT,
    REPLIES, SIGNING_SECRET,
};

const USUAL_BATCH_WAIT: Duration = Duration::from_millis(100);
const USUAL_BATCH_BYTES: usize = 1024 * 1024;

/// Returns the delivery controls that follow from the subscriber's own annotations.
pub fn controls(subscriber: &Admitted) -> Controls {
    let schedule = Schedule {
        delay: subscriber.setting(&DELAY).unwrap_or_default(),
        attribute: subscriber.setting(&DELIVER_AT).map(Into::into),
    };
    Controls {
        is_paused: subscriber.setting(&PAUSED).unwrap_or(false),
        interval: subscriber.setting(&RATE_LIMIT).unwrap_or_default(),
        holds_when_down: subscriber.setting(&HOLD_WHEN_DOWN).unwrap_or(false),
        schedule: Some(schedule)
            .filter(|schedule| !schedule.delay.is_zero() || schedule.attribute.is_some()),
        batch: subscriber.setting(&BATCH_SIZE).map(|events| BatchLimits {
            events,
            bytes: subscriber.setting(&BATCH_BYTES).unwrap_or(USUAL_BATCH_BYTES),
            wait: subscriber.setting(&BATCH_WAIT).unwrap_or(USUAL_BATCH_WAIT),
        }),
        is_draining: subscriber.is_draining(),
        ..Controls::default()
    }
}

/// Whether the subscriber's replies are routed onward. A subscriber that gets signed events is a
/// third party's endpoint, so it may publish replies only if its annotation allows that.
pub(super) fn routes_replies(subscriber: &Admitted) -> bool {
    subscriber.setting(&REPLIES).unwrap_or(subscriber.setting(&SIGNING_SECRET).is_none())
}
