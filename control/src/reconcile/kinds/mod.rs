mod api_server_source;
mod backing_channel;
mod broker;
mod channel;
mod event_type;
mod flow;
mod log_sink;
mod ping_source;
mod source;
mod subscriber;

use std::sync::Arc;

use leat_broker::Channel;
use leat_channel::SubscriberId;
use leat_dispatcher::Reachability;
use leat_resources::kinds::messaging::{BACKING_KINDS, BackingSpec};
use leat_resources::kinds::{PARALLEL, SEQUENCE, SUBSCRIPTION, TRIGGER};
use leat_resources::{Object, Status, Truth, Verdict};
use serde_json::json;

use super::{Pass, Reconciler, Runtime};
use crate::plan::{Resolved, entry_of};

const DEAD_LETTER_SINK_RESOLVED: &str = "DeadLetterSinkResolved";

/// Every reconciler, in the stages in which they start.
pub(super) fn stages(runtime: &Arc<Runtime>) -> Vec<Vec<Arc<dyn Reconciler>>> {
    let runtime = || runtime.clone();
    let mut endpoints: Vec<Arc<dyn Reconciler>> =
        vec![Arc::new(broker::Broker(runtime())), Arc::new(log_sink::LogSink(runtime()))];
    for &(kind, backend) in &BACKING_KINDS {
        endpoints.push(Arc::new(backing_channel::BackingChannel {
            kind,
            backend,
            runtime: runtime(),
        }));
    }
    vec![
        endpoints,
        vec![Arc::new(channel::Channel(runtime()))],
        vec![
            Arc::new(subscriber::Subscriber { kind: &TRIGGER, runtime: runtime() }),
            Arc::new(subscriber::Subscriber { kind: &SUBSCRIPTION, runtime: runtime() }),
        ],
        vec![
            Arc::new(flow::Flow { kind: &SEQUENCE, runtime: runtime() }),
            Arc::new(flow::Flow { kind: &PARALLEL, runtime: runtime() }),
            Arc::new(event_type::EventType),
        ],
        vec![
            Arc::new(ping_source::PingSource(source::Sources::new(runtime()))),
            Arc::new(api_server_source::ApiServerSource::new(runtime())),
        ],
    ]
}

/// The status that everything with an address starts from. `open` says whether it takes events.
fn addressable(object: &Object, runtime: &Runtime, open: &Verdict) -> Status {
    let mut status = Status::default();
    if let Some(entry) = entry_of(object) {
        let url = runtime.settings.addresses.url_of(&entry);
        let address = json!({"name": url.split(':').next(), "url": url});
        status.set("addresses", json!([address]));
        status.set("address", address);
    }
    status.mark("Addressable", open.clone());
    status.mark("EventPoliciesReady", without_oidc());
    status
}

fn reachability(channel: Option<&Channel>, subscriber: &SubscriberId) -> Verdict {
    match channel.map(|channel| channel.reachability(subscriber)).unwrap_or_default() {
        Reachability::Untried => {
            Verdict::unknown("NoDeliveryYet", "nothing has been sent to it yet")
        }
        Reachability::Reachable => Verdict::TRUE,
        Reachability::Failing(why) => Verdict::failed("DeliveryFailed", why),
    }
}

fn without_oidc() -> Verdict {
    Verdict::new(Truth::True, "OIDCDisabled", "")
}

/// Reports the dead-letter sink in a Broker's or a channel's own `delivery`.
fn report_own_dead_letter_sink(
    status: &mut Status,
    object: &Object,
    runtime: &Runtime,
    pass: &Pass,
) {
    let sink = object.spec::<BackingSpec>().delivery.and_then(|delivery| delivery.dead_letter_sink);
    report_dead_letter_sink(
        status,
        sink.map(|sink| runtime.resolver(pass).resolve(&sink, object)).as_ref(),
    );
}

fn report_dead_letter_sink(status: &mut Status, sink: Option<&Resolved>) {
    let Some(sink) = sink else {
        let verdict = Verdict::new(
            Truth::True,
            "DeadLetterSinkNotConfigured",
            "dead letters go to the built-in queue",
        );
        return status.mark(DEAD_LETTER_SINK_RESOLVED, verdict);
    };
    status.mark(
        DEAD_LETTER_SINK_RESOLVED,
        Verdict::of(sink, "Unable to get the dead letter sink's URI"),
    );
    if let Ok(address) = sink {
        status.set("deadLetterSinkUri", address.shown());
    }
}
