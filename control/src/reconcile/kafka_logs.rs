//! The logs on Kafka. A log stays open while Kafka is unavailable, and is reopened when its
//! settings change.

use std::sync::Arc;

use leat_channel::kafka::{self, Decoder, Spec};
use leat_channel::{Health, Log};
use leat_resources::{ConditionState, Key, Object};

use super::{ReconcileContext, Runtime};
use crate::plan::{KafkaPlan, path_of};

/// A log on Kafka. It is kept while Kafka is unavailable, so that it goes on trying to connect.
#[derive(Debug, Clone)]
pub(super) struct KafkaLog {
    plan: KafkaPlan,
    log: Arc<dyn Log>,
}

impl Runtime {
    /// Returns the log of `owner`, or an error while Kafka is unavailable. A change of settings,
    /// such as a new password, opens a new log.
    pub(super) async fn kafka_log(
        &self,
        owner: &Object,
        context: &ReconcileContext,
    ) -> Result<Arc<dyn Log>, String> {
        let (endpoint, plan) = (owner.key(), KafkaPlan::of(owner, self.resolver(context))?);
        let open = self.kafka.lock().get(&endpoint).cloned();
        let why = match open.as_ref().map(|open| (open, open.log.health())) {
            Some((_, Health::NeedsReopen(why))) => why.to_string(),
            Some((open, _)) if open.plan == plan => return if_healthy(&open.log),
            _ => "its settings have changed".to_owned(),
        };
        if open.is_some() {
            tracing::info!(resource = %endpoint, why, "connecting to Kafka anew");
            self.close_kafka(&endpoint, &format!("it is connecting anew, since {why}")).await;
        }
        let decoder: Decoder = match plan.reading.clone() {
            Some(reading) => Arc::new(move |record| reading.event(record)),
            None => Arc::new(|record| record.event().map(|event| record.locate(event))),
        };
        let owner = format!("{}/{}/{}", endpoint.kind.plural, endpoint.namespace, endpoint.name);
        let spec =
            Spec { owner, max_event_bytes: self.settings.max_body_bytes, ..plan.spec.clone() };
        let log = kafka::open(spec, decoder).await.map_err(|error| error.to_string())?;
        self.kafka.lock().insert(endpoint, KafkaLog { plan, log: log.clone() });
        if_healthy(&log)
    }

    /// Whether the health of `object`'s log on Kafka differs from what `condition` in its status
    /// says.
    pub(super) fn kafka_health_changed(&self, object: &Object, condition: &str) -> bool {
        let Some(health) = self.kafka.lock().get(&object.key()).map(|open| open.log.health())
        else {
            return false;
        };
        let was_good =
            object.status.condition_state(condition).is_some_and(ConditionState::is_true);
        match health {
            Health::Good => !was_good,
            Health::Unavailable(_) => was_good,
            Health::NeedsReopen(_) => true,
        }
    }

    /// Stops using Kafka for `endpoint`. Its topics and groups stay as they are.
    pub(super) async fn close_kafka(&self, endpoint: &Key, why: &str) {
        let Some(open) = self.kafka.lock().get(endpoint).cloned() else { return };
        if let Err(error) = self.plane.close(&path_of(endpoint), why.to_owned()).await {
            tracing::warn!(resource = %endpoint, %error, "cannot save progress");
        }
        open.log.close().await;
        self.kafka.lock().remove(endpoint);
    }
}

fn if_healthy(log: &Arc<dyn Log>) -> Result<Arc<dyn Log>, String> {
    log.health().into_result().map(|()| log.clone()).map_err(|why| why.to_string())
}
