use std::sync::Arc;

use async_trait::async_trait;
use leat_broker::ingress::Wrapper;
use leat_resources::kinds::WEBHOOK_SOURCE;
use leat_resources::kinds::webhook::WebhookSpec;
use leat_resources::{ConditionState, Kind, Object, Status};
use serde_json::json;

use super::source::Sources;
use crate::plan::webhook_of;
use crate::reconcile::{Cluster, ReconcileContext, Reconciler};

pub(super) struct WebhookSource(pub Sources);

#[async_trait]
impl Reconciler for WebhookSource {
    fn kind(&self) -> &'static Kind {
        &WEBHOOK_SOURCE
    }

    async fn reconcile(&self, object: &Arc<Object>, context: &ReconcileContext) -> Status {
        let (runtime, mut webhook) = (&self.0.runtime, webhook_of(object, context));
        let (mut status, outbox) =
            self.0.connect(object, &object.spec::<WebhookSpec>().source, context).await;
        status.mark("SecretResolved", ConditionState::of(&webhook.verifier, "SecretUnusable"));
        let is_open = matches!(webhook.verifier, Ok(None));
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
                webhook.verifier = Err("its outbox is not ready".into());
            }
            let wrapper: Arc<dyn Wrapper> = Arc::new(webhook);
            channel.set_wrapper((!object.is_retiring()).then_some(wrapper));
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
