//! Describes a subscriber's delivery controls, in a few words each. They are read from the data
//! plane, so they are the ones in force.

use std::time::Duration;

use leat_broker::Channel;
use leat_channel::SubscriberId;
use leat_dispatcher::{Controls, Order, Route};
use leat_filter::Filter;
use leat_sources::SINK;

pub(crate) fn in_force(channel: &Channel, id: &SubscriberId) -> Vec<String> {
    let Some(subscriber) = channel.subscriber(id) else { return Vec::new() };
    let Route { subscriber: target, controls, order, .. } = subscriber.route();
    let shaping = shaping(&controls);
    let judges_data = |filter: &Filter| matches!(filter, Filter::All(parts) if matches!(parts.last(), Some(Filter::Data(_))));
    let errors = channel.filter(id).map_or(0, |filter| filter.evaluation_errors());
    let credentials = controls.credentials.as_deref();
    let predecessor = channel.predecessor(id).unwrap_or_default();
    let all = [
        (
            channel.filter(id).is_some_and(|filter| *filter == Filter::NOTHING),
            "draining".to_owned(),
        ),
        (!predecessor.is_empty(), format!("follows {predecessor}")),
        (controls.is_paused, "paused".into()),
        (subscriber.is_holding(), "held while its sink is down".into()),
        (controls.holds_when_down && !subscriber.is_holding(), "holds when down".into()),
        (order == Order::Key && **id != *SINK, "ordered by key".into()),
        (order == Order::Strict, "strictly ordered".into()),
        (!controls.interval.is_zero(), format!("at most {}", rate(controls.interval))),
        (channel.filter(id).is_some_and(|filter| judges_data(&filter)), "filters data".into()),
        (errors > 0, format!("its filter failed on {errors} event(s)")),
        (
            credentials.is_some_and(|credentials| !credentials.headers().is_empty()),
            "adds headers".into(),
        ),
        (credentials.is_some_and(|credentials| credentials.signs()), "signed".into()),
        (controls.ignores_replies, "ignores replies".into()),
        (target.has_oauth(), "gets a token by OAuth2".into()),
    ];
    all.into_iter().filter_map(|(is_set, words)| is_set.then_some(words)).chain(shaping).collect()
}

/// Describes the controls that decide when and in which form an event goes out.
pub(crate) fn shaping(controls: &Controls) -> impl Iterator<Item = String> + use<> {
    let all = [
        controls.schedule.as_ref().map(ToString::to_string),
        controls.batch.map(|limits| format!("in batches of up to {}", limits.events)),
        controls.is_external.then(|| "to an outside endpoint".into()),
    ];
    all.into_iter().flatten()
}

/// Formats a rate per second, minute or hour, using the first of these that gives a whole number.
fn rate(interval: Duration) -> String {
    let counts = [(1.0, "s"), (60.0, "m"), (3600.0, "h")]
        .map(|(seconds, unit)| (seconds / interval.as_secs_f64(), unit));
    let whole = counts.into_iter().find(|(count, _)| (count - count.round()).abs() < count * 1e-3);
    whole.map_or(format!("{:.3}/h", counts[2].0), |(count, unit)| format!("{count:.0}/{unit}"))
}
