//! The kinds of channel that hold events themselves.

use std::sync::Arc;

use async_trait::async_trait;
use leat_resources::fields::Backend;
use leat_resources::{Kind, Object, Status};

use super::{addressable, report_own_dead_letter_sink};
use crate::reconcile::{Pass, Reconciler, Runtime};

pub(super) struct BackingChannel {
    pub kind: &'static Kind,
    pub backend: Backend,
    pub runtime: Arc<Runtime>,
}

#[async_trait]
impl Reconciler for BackingChannel {
    fn kind(&self) -> &'static Kind {
        self.kind
    }

    async fn reconcile(&self, object: &Arc<Object>, pass: &Pass) -> Status {
        let channel = self.runtime.open_channel(object, Ok(self.backend), &*pass.cluster).await;
        let open = pass.verdict(&channel, "ChannelFailure");
        let mut status = addressable(object, &self.runtime, &open);
        for condition in ["ServiceReady", "EndpointsReady", "ChannelServiceReady"] {
            status.mark(condition, open.clone());
        }
        report_own_dead_letter_sink(&mut status, object, &self.runtime, pass);
        status
    }

    async fn clean_up(&self, deleted: &Object, _: &Pass) -> Result<(), String> {
        self.runtime.destroy_channel(&deleted.key()).await.map_err(|error| error.to_string())
    }
}
