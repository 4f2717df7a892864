//! A Channel creates one backing channel from its template, and reports that channel's state.

use std::sync::Arc;

use async_trait::async_trait;
use leat_resources::kinds::CHANNEL;
use leat_resources::{Kind, Object, Status};

use super::flow::{Part, make_parts};
use super::{addressable, report_own_dead_letter_sink};
use crate::reconcile::{ReconcileContext, Reconciler, Runtime};

pub(super) struct Channel(pub Arc<Runtime>);

#[async_trait]
impl Reconciler for Channel {
    fn kind(&self) -> &'static Kind {
        &CHANNEL
    }

    async fn reconcile(&self, channel: &Arc<Object>, context: &ReconcileContext) -> Status {
        let parts = make_parts(channel, context).await;
        let ready = Part::all_ready(parts.iter(), "ChannelFailure");
        let mut status = addressable(channel, &self.0, &ready);
        status.mark("BackingChannelReady", ready);
        status.set("channel", parts.first().map(Part::reference));
        report_own_dead_letter_sink(&mut status, channel, &self.0, context);
        status
    }
}
