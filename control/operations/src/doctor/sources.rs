//! Checks that the sources produce their events and can store them.

use jiff::{SignedDuration, Timestamp};
use leat_channel::Loss;
use leat_resources::ConditionState;
use leat_resources::Lookup;
use leat_resources::fields::Schedule;
use leat_resources::kinds::PING_SOURCE;
use leat_resources::kinds::sources::{PingSpec, SHARED};

use super::{Finding, Operations, command};
use crate::open_channels::OpenChannel;

const LATE_PING: SignedDuration = SignedDuration::from_secs(10);

impl Operations {
    pub(super) fn examine_source(&self, open_channel: &OpenChannel) -> Vec<Finding> {
        let key = &open_channel.key;
        let Some(outbox) = self.runtime.outbox(key) else { return Vec::new() };
        let state = outbox.state();
        let held_up = outbox.blocked_reason().map(|why| {
            let cause = format!("{} event(s) wait to enter its outbox: {why}", state.waiting());
            let next =
                "mend its sink or its storage, or raise --disk-quota; they go on by themselves";
            Finding::data(key, "source", cause, next)
        });
        let lost = state.loss.map(|Loss { noticed_at, cause, records }| {
            let cause =
                format!("it has lost {records} event(s), the last at {noticed_at:.0}: {cause}");
            let acknowledge = command("doctor", "--acknowledge", &key.namespace);
            let next = format!("make up for them at its sink; {acknowledge} ends this report");
            Finding::data(key, "loss", cause, next)
        });
        held_up.or_else(|| self.missed_ping(open_channel)).into_iter().chain(lost).collect()
    }

    /// Reports a PingSource that is overdue. One that replicas share is skipped, since another
    /// replica may be the one that fires it.
    fn missed_ping(&self, OpenChannel { key, channel }: &OpenChannel) -> Option<Finding> {
        let source = self.cache.get(key).filter(|source| {
            let is_shared =
                source.status.condition_state(SHARED).is_some_and(ConditionState::is_true);
            source.kind == &PING_SOURCE && !source.is_draining() && !is_shared
        })?;
        let spec: PingSpec = source.spec();
        let due = Schedule::parse(&spec.schedule, &spec.timezone)
            .ok()?
            .after(channel.ingress_stats.quiet_since())?;
        let cause = format!("it was due at {due}, and has stored no event since");
        (Timestamp::now().duration_since(due) > LATE_PING)
            .then(|| Finding::data(key, "source", cause, "see the server's log"))
    }
}
