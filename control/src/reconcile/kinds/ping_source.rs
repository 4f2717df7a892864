use std::sync::Arc;

use async_trait::async_trait;
use leat_resources::fields::Schedule;
use leat_resources::kinds::PING_SOURCE;
use leat_resources::kinds::sources::{PingSpec, SHARED};
use leat_resources::{ConditionState, Kind, Object, Status};
use leat_sources::ping::{EVENT_TYPE, Ping, Ticks};
use serde_json::json;

use super::source::Sources;
use crate::plan::lead_of;
use crate::reconcile::{Cluster, ReconcileContext, Reconciler};

pub(super) struct PingSource(pub Sources);

#[async_trait]
impl Reconciler for PingSource {
    fn kind(&self) -> &'static Kind {
        &PING_SOURCE
    }

    async fn reconcile(&self, object: &Arc<Object>, context: &ReconcileContext) -> Status {
        let (spec, runtime): (PingSpec, _) = (object.spec(), &self.0.runtime);
        let mut status = self.0.connect_spool(object, &spec.source, context).await;
        let source = Ping::source_of(&object.metadata.namespace, &object.metadata.name);
        status.set("ceAttributes", json!([{"type": EVENT_TYPE, "source": source}]));
        // The schedule passed admission, but its time zone may since have left the machine's
        // database.
        if let Err((_, why)) = Schedule::parse(&spec.schedule, &spec.timezone) {
            status.mark("Deployed", ConditionState::failed("InvalidSchedule", why));
            return status;
        }
        let installation = runtime.settings.installation.as_deref();
        let lead = lead_of(object, &spec.source.sink, installation, runtime.resolver(context));
        let unshared = lead.clone().err().filter(|_| installation.is_some());
        let ping = Ping {
            schedule: match spec.timezone.as_str() {
                "" => spec.schedule.clone(),
                zone => format!("CRON_TZ={zone} {}", spec.schedule),
            },
            source,
            data: spec.data().into(),
            content_type: spec.content_type,
            extensions: spec.source.ce_overrides.extensions,
        };
        let (ping, lead) =
            if object.is_retiring() { (Ping::default(), Ok(None)) } else { (ping, lead) };
        if self.0.keep_pinging(&object.key(), ticks, ping, lead) {
            status.inform(SHARED, ConditionState::TRUE);
        } else if let Some(why) = unshared {
            status.inform(SHARED, ConditionState::failed("NoKafka", why));
        }
        status
    }

    fn is_stale(&self, object: &Object, _: &dyn Cluster) -> bool {
        self.0.is_stale(object)
    }

    async fn clean_up(&self, deleted: &Object, _: &ReconcileContext) -> Result<(), String> {
        self.0.remove(deleted).await
    }
}

fn ticks(schedule: &str) -> Option<Ticks> {
    let schedule = Schedule::parse(schedule, "").ok()?;
    Some(Box::new(move |time| schedule.after(time)))
}
