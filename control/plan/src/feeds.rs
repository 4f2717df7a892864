//! Plans the sources that take messages from a queue or a consumer.

use leat_channel::FeedSpec;
use leat_resources::Admitted;
use leat_resources::kinds::rabbitmq::RabbitmqSourceSpec;
use leat_resources::kinds::{NATS_SOURCE, RABBITMQ_SOURCE};
use leat_resources::settings::MAX_CONCURRENCY;

use crate::backends::{nats, rabbitmq};
use crate::{PlanError, Resolver};

/// Says what the source reads. It is `None` for a resource of another kind.
pub fn feed_of(source: &Admitted, resolver: Resolver<'_>) -> Option<Result<FeedSpec, PlanError>> {
    match source.kind {
        kind if kind == &NATS_SOURCE => Some(nats::feed(source, resolver)),
        kind if kind == &RABBITMQ_SOURCE => Some(rabbitmq::feed(source, resolver)),
        _ => None,
    }
}

/// How many deliveries such a source has at once. With one, they are in order.
pub fn feed_concurrency(source: &Admitted) -> usize {
    let parallelism = || {
        let spec: RabbitmqSourceSpec = (source.kind == &RABBITMQ_SOURCE).then(|| source.spec())?;
        spec.rabbitmq_resources_config.parallelism
    };
    source.setting(&MAX_CONCURRENCY).or_else(parallelism).unwrap_or(1)
}
