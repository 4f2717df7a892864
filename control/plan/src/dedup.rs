//! Reads a channel's dedup window from its resource.

use std::time::Duration;

use leat_resources::Admitted;
use leat_resources::settings::DEDUP_WINDOW;

/// How long the channel of `owner` remembers events to drop their repeats. A window of zero is none.
pub fn dedup_window(owner: &Admitted) -> Option<Duration> {
    owner.setting(&DEDUP_WINDOW).filter(|window| !window.is_zero())
}
