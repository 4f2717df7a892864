//! A Channel creates one backing channel from its template, and reports that channel's state.

use async_trait::async_trait;
use leat_cluster::Writer;
use leat_resources::{Admitted, Status};

use crate::conditions::{addressable, report_own_dead_letter_sink};
use crate::context::Context;
use crate::controller::children::{Part, make_parts};
use crate::reconciler::Controller;

pub(crate) struct Channel;

#[async_trait]
impl Controller for Channel {
    type Report = ();

    async fn reconcile(
        &self,
        channel: &Admitted,
        (): (),
        context: &Context,
        writer: &dyn Writer,
    ) -> Status {
        let parts = make_parts(channel, context, writer).await;
        let ready = Part::all_ready(parts.iter(), "ChannelFailure");
        let mut status = addressable(channel, &ready, context);
        status.mark("BackingChannelReady", ready);
        status.set("channel", parts.first().map(Part::reference));
        report_own_dead_letter_sink(&mut status, channel, context);
        status
    }
}
