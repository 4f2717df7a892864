use async_trait::async_trait;
use leat_channel::LogError;
use leat_plan::ping_lease;
use leat_resources::fields::Schedule;
use leat_resources::kinds::sources::{PingSpec, SHARED};
use leat_resources::{Admitted, ConditionState, Object, Status};
use leat_sources::ping::{EVENT_TYPE, Ping, Ticks};
use serde_json::json;

use crate::agent::Sources;
use crate::context::Context;
use crate::reconciler::Agent;

pub(crate) struct PingSource(pub Sources);

#[async_trait]
impl Agent for PingSource {
    type Report = Status;

    async fn apply(&self, object: &Admitted, context: &Context) -> Status {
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
        let lease = ping_lease(object, &spec.source.sink, installation, context.resolver());
        let unshared = lease.clone().err().filter(|_| installation.is_some());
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
        let (ping, lease) =
            if object.is_draining() { (Ping::default(), Ok(None)) } else { (ping, lease) };
        if self.0.keep_pinging(&object.key(), ticks, ping, lease) {
            status.inform(SHARED, ConditionState::TRUE);
        } else if let Some(why) = unshared {
            status.inform(SHARED, ConditionState::failed("NoSharedBackend", why.to_string()));
        }
        status
    }

    async fn clean_up(&self, deleted: &Object, _: &Context) -> Result<(), LogError> {
        self.0.remove(deleted).await
    }
}

fn ticks(schedule: &str) -> Option<Ticks> {
    let schedule = Schedule::parse(schedule, "").ok()?;
    Some(Box::new(move |time| schedule.after(time)))
}
