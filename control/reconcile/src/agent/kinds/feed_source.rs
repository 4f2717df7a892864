//! A NatsSource or a RabbitmqSource pumps messages into its outbox, whose one subscriber is its sink.

use std::collections::HashMap;
use std::sync::Arc;

use async_trait::async_trait;
use leat_channel::{FeedSpec, LogError};
use leat_dispatcher::{Order, Route};
use leat_plan::identity_of;
use leat_plan::{controls, feed_concurrency, feed_of, policy};
use leat_resources::fields::Delivery;
use leat_resources::kinds::sources::SourceSpec;
use leat_resources::{Admitted, ConditionState, Key, Object, Status, Truth};
use leat_sources::Pump;
use parking_lot::Mutex;
use serde::Deserialize;
use serde_json::json;

use crate::agent::{Runtime, Sources};
use crate::conditions::report_dead_letter_sink;
use crate::context::Context;
use crate::reconciler::Agent;

const READING: &str = "Reading";

pub(crate) struct FeedSource {
    sources: Sources,
    pumps: Mutex<HashMap<Key, Pump>>,
    /// What each source last read, even if it is paused or draining.
    feeds: Mutex<HashMap<Key, FeedSpec>>,
}

/// What the specs of both kinds have.
#[derive(Default, Deserialize)]
#[serde(default)]
struct Spec {
    delivery: Option<Delivery>,
    #[serde(flatten)]
    source: SourceSpec,
}

impl FeedSource {
    pub fn new(runtime: Arc<Runtime>) -> Self {
        Self { sources: Sources::new(runtime), pumps: Mutex::default(), feeds: Mutex::default() }
    }
}

#[async_trait]
impl Agent for FeedSource {
    type Report = Status;

    async fn apply(&self, object: &Admitted, context: &Context) -> Status {
        let (runtime, key, spec): (_, _, Spec) =
            (&self.sources.runtime, object.key(), object.spec());
        let dead_letter_sink =
            spec.delivery.as_ref().and_then(|delivery| delivery.dead_letter_sink.as_ref());
        let dead_letter_sink =
            dead_letter_sink.map(|sink| context.resolver().resolve(sink, object));
        let concurrency = feed_concurrency(object);
        let adjust = |route| Route {
            dead_letter_sink: dead_letter_sink
                .as_ref()
                .map(|sink| runtime.target(sink, &identity_of(&key))),
            has_no_path: spec.source.sink.has_no_path(),
            policy: policy(spec.delivery.as_ref()),
            concurrency,
            order: if concurrency == 1 { Order::Strict } else { Order::Unordered },
            controls: controls(object),
            ..route
        };
        let (mut status, outbox) =
            self.sources.connect_with(object, &spec.source, context, adjust).await;
        report_dead_letter_sink(&mut status, dead_letter_sink.as_ref());
        let Some(feed) = feed_of(object, context.resolver()) else { return status };
        status.mark("SecretReady", ConditionState::of(&feed, "InvalidConfiguration"));
        if let Ok(feed) = &feed {
            let mapping = feed.mapping();
            self.feeds.lock().insert(key.clone(), feed.clone());
            status.set("ceAttributes", json!([{"type": mapping.kind, "source": mapping.source}]));
        }
        let (mut pumps, is_paused) = (self.pumps.lock(), controls(object).is_paused);
        let stopped = || ConditionState::new(Truth::True, "Stopped", "it reads nothing");
        if object.is_draining() {
            pumps.remove(&key);
            status.mark(READING, stopped());
            return status;
        }
        // While the settings are wrong or the outbox is away, a pump goes on with the last good ones.
        if let (Ok(feed), Some(outbox)) = (feed, outbox)
            && pumps.get(&key).is_none_or(|pump| {
                pump.spec != feed
                    || pump.is_paused != is_paused
                    || !Arc::ptr_eq(&pump.outbox, &outbox)
            })
        {
            let pump =
                Pump::start(feed, is_paused, outbox, runtime.providers.clone(), pumps.remove(&key));
            pumps.insert(key.clone(), pump);
        }
        let state = pumps.get(&key).map(|pump| pump.state.clone());
        drop(pumps);
        let reading = match context.observe(move || state.as_ref()?.borrow().clone()) {
            Some(Ok(())) if is_paused => stopped(),
            Some(result) => ConditionState::of(&result, "CannotRead"),
            None => ConditionState::unknown("Connecting", "it has not connected yet"),
        };
        status.mark(READING, reading);
        status
    }

    async fn clean_up(&self, deleted: &Object, _: &Context) -> Result<(), LogError> {
        let (pump, feed) =
            (self.pumps.lock().remove(&deleted.key()), self.feeds.lock().remove(&deleted.key()));
        if let Some(pump) = pump {
            pump.stop().await;
        }
        if let Some(feed) = feed
            && let Err(error) = self.sources.runtime.providers.forget_feed(&feed).await
        {
            tracing::warn!(resource = %deleted.key(), %error, "cannot release its consumer; delete that on the server");
        }
        self.sources.remove(deleted).await
    }
}
