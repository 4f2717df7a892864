use std::sync::Arc;

use async_trait::async_trait;
use leat_filter::Filter;
use leat_resources::fields::{Backend, Schedule};
use leat_resources::kinds::sources::PingSpec;
use leat_resources::kinds::{BROKER, KAFKA_SINK, KAFKA_SOURCE, PING_SOURCE};
use leat_resources::{Kind, Object, Status, Verdict};
use leat_sources::ping::{EVENT_TYPE, Ping};
use leat_sources::{Lead, Outbox};
use serde_json::json;

use super::source::Sources;
use crate::plan::{Lookup, leader_topic};
use crate::reconcile::{Cluster, Pass, Reconciler};

pub(super) struct PingSource(pub Sources);

#[async_trait]
impl Reconciler for PingSource {
    fn kind(&self) -> &'static Kind {
        &PING_SOURCE
    }

    async fn reconcile(&self, object: &Arc<Object>, pass: &Pass) -> Status {
        let spec: PingSpec = object.spec();
        let (mut status, channel) = self.0.connect(object, &spec.source, pass).await;
        let source = Ping::source_of(&object.metadata.namespace, &object.metadata.name);
        status.set("ceAttributes", json!([{"type": EVENT_TYPE, "source": source}]));
        let lead = self.lead(object, pass);
        match (Schedule::parse(&spec.schedule, &spec.timezone), channel) {
            (Ok(schedule), Some(channel)) => self.0.keep_running(object, lead.clone(), || {
                let ping =
                    Ping { source, data: spec.data().into(), content_type: spec.content_type };
                let outbox =
                    Outbox::new(channel, spec.source.ce_overrides.extensions, Filter::EVERYTHING);
                ping.run(move |time| schedule.after(time), outbox, lead)
            }),
            (Ok(_), None) => {}
            // Admission passed it, but a time zone can leave the machine's database.
            (Err((_, why)), _) => status.mark("Deployed", Verdict::failed("InvalidSchedule", why)),
        }
        status
    }

    fn is_stale(&self, object: &Object, _: &dyn Cluster) -> bool {
        self.0.is_stale(object)
    }

    async fn clean_up(&self, deleted: &Object, _: &Pass) -> Result<(), String> {
        self.0.remove(deleted).await
    }
}

impl PingSource {
    /// A server that uses no Kafka has no replicas.
    fn lead(&self, source: &Object, pass: &Pass) -> Option<Lead> {
        let others = [&BROKER, &KAFKA_SINK, &KAFKA_SOURCE]
            .into_iter()
            .flat_map(|kind| pass.list(kind, None));
        let on_kafka = others.filter(|other| {
            other.kind != &BROKER || other.backend_in_use() == Some(Backend::Kafka)
        });
        let topic = leader_topic(self.0.runtime.resolver(pass), on_kafka)?;
        let group = format!("leat-ping.{}.{}", source.metadata.namespace, source.metadata.name);
        Some(Lead { topic, group })
    }
}
