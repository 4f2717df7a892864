use std::sync::Arc;

use async_trait::async_trait;
use leat_broker::ingress::Wrapper;
use leat_channel::LogError;
use leat_plan::webhook_of;
use leat_resources::kinds::webhook::WebhookSpec;
use leat_resources::{Admitted, ConditionState, Object, Status};
use leat_sources::webhook::Verification;
use serde_json::json;

use crate::agent::Sources;
use crate::context::Context;
use crate::reconciler::Agent;

pub(crate) struct WebhookSource(pub Sources);

#[async_trait]
impl Agent for WebhookSource {
    type Report = Status;

    async fn apply(&self, object: &Admitted, context: &Context) -> Status {
        let (runtime, (mut webhook, secret)) = (&self.0.runtime, webhook_of(object, context));
        let (mut status, outbox) =
            self.0.connect(object, &object.spec::<WebhookSpec>().source, context).await;
        status.mark("SecretResolved", ConditionState::of(&secret, "SecretUnusable"));
        let is_open = matches!(webhook.verification, Verification::Unsigned);
        status.inform(
            "SignatureChecked",
            if is_open {
                ConditionState::unknown("Unsigned", "it takes any request; see spec.signature")
            } else {
                ConditionState::TRUE
            },
        );
        status.set("address", json!({"url": runtime.settings.addresses.url_of(&object.key())}));
        if let Some(channel) = runtime.channel(&object.key()) {
            // The wrapper stays set and answers 503, after which a sender retries. Without a
            // wrapper the answer would be 404, and the sender would give up.
            if outbox.is_none() {
                webhook.verification = Verification::NotReady;
            }
            let wrapper: Arc<dyn Wrapper> = Arc::new(webhook);
            channel.set_wrapper((!object.is_draining()).then_some(wrapper));
        }
        status
    }

    async fn clean_up(&self, deleted: &Object, _: &Context) -> Result<(), LogError> {
        self.0.remove(deleted).await
    }
}
