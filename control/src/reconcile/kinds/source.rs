//! What the reconcilers of all sources share.

use std::collections::HashMap;
use std::sync::Arc;

use leat_broker::Channel;
use leat_dispatcher::{Order, Route};
use leat_filter::Filter;
use leat_resources::fields::Backend;
use leat_resources::kinds::API_SERVER_SOURCE;
use leat_resources::kinds::sources::SourceSpec;
use leat_resources::{ConditionState, Key, Object, Status};
use leat_sources::ping::{Parser, Ping, Pinger};
use leat_sources::{ElectionSpec, Outbox, SINK};
use parking_lot::Mutex;
use tokio_util::task::AbortOnDropHandle;

use super::{reachability, without_oidc};
use crate::plan::Resolved;
use crate::reconcile::{ReconcileContext, Runtime, SINK_PROVIDED};

const REACHABLE: &str = "SinkReachable";
const STORING: &str = "OutboxAccepting";
const COMPLETE: &str = "NoEventLost";

/// The running sources of one kind. They outlive a panic of its reconciler.
pub(super) struct Sources {
    pub runtime: Arc<Runtime>,
    running: Mutex<HashMap<Key, Running>>,
}

/// The running parts of a source that has a spool. They are kept when the source is edited.
struct Running {
    channel: Arc<Channel>,
    outbox: Arc<Outbox>,
    pinger: Option<Pinger>,
    _filling: AbortOnDropHandle<()>,
}

impl Sources {
    pub fn new(runtime: Arc<Runtime>) -> Self {
        Self { runtime, running: Mutex::default() }
    }

    /// Opens the source's outbox and subscribes its sink. The outbox is open even while the sink is
    /// missing, so that events wait there.
    pub async fn connect(
        &self,
        object: &Object,
        spec: &SourceSpec,
        context: &ReconcileContext,
    ) -> (Status, Option<Arc<Channel>>) {
        let (runtime, key) = (&self.runtime, object.key());
        let sink = runtime.resolver(context).resolve(&spec.sink, object);
        let is_volatile =
            runtime.settings.default_backend == Backend::Memory && !runtime.has_folder(&key).await;
        let backend = if is_volatile { Backend::Memory } else { Backend::Sled };
        let connected = async {
            let outbox = runtime.open_channel(object, Ok(backend), context).await?;
            // An ApiServerSource is strictly ordered, since a change must not overtake an earlier
            // one that is being retried.
            let order = if key.kind == &API_SERVER_SOURCE { Order::Strict } else { Order::Key };
            let route = Route { concurrency: 1, order, ..runtime.route(&sink, &key.namespace) };
            let subscribed = outbox.subscribe(&SINK.into(), Filter::EVERYTHING, route).await;
            subscribed.map(|()| outbox).map_err(|error| error.to_string())
        };
        let outbox = connected.await;
        let mut status = delivery_status(object, &sink, runtime);
        status.mark("Deployed", context.condition_or_retry(&outbox, "DeploymentUnavailable"));
        (status, outbox.ok())
    }

    /// Works like `connect`, for a source whose events come through its spool.
    pub async fn connect_spool(
        &self,
        object: &Arc<Object>,
        spec: &SourceSpec,
        context: &ReconcileContext,
    ) -> Status {
        let ((mut status, channel), key) =
            (self.connect(object, spec, context).await, object.key());
        let mut running = self.running.lock();
        let is_new = |channel: &Arc<Channel>| {
            running.get(&key).is_none_or(|source| !Arc::ptr_eq(&source.channel, channel))
        };
        if let Some(channel) = channel.filter(is_new) {
            let outbox =
                Arc::new(Outbox::new(channel.clone(), context.cluster.spool(object.clone())));
            let to_fill = outbox.clone();
            let _filling =
                AbortOnDropHandle::new(tokio::spawn(async move { to_fill.fill().await }));
            self.runtime.outboxes.lock().insert(key.clone(), outbox.clone());
            running.insert(key.clone(), Running { channel, outbox, pinger: None, _filling });
        }
        for (name, state) in
            running.get(&key).into_iter().flat_map(|source| outbox_conditions(&source.outbox))
        {
            status.inform(name, state);
        }
        status
    }

    /// Starts or updates a PingSource whose outbox is open, and returns whether replicas share it.
    /// While `lead` is an error, the source keeps its current election group.
    pub fn keep_pinging(
        &self,
        source: &Key,
        parse: Parser,
        ping: Ping,
        lead: Result<Option<ElectionSpec>, String>,
    ) -> bool {
        let mut running = self.running.lock();
        let Some(Running { outbox, pinger, .. }) = running.get_mut(source) else { return false };
        let lead = lead.unwrap_or_else(|_| pinger.as_ref().and_then(Pinger::lead));
        let is_shared = lead.is_some();
        match pinger {
            Some(pinger) => pinger.edit(ping, lead),
            None => *pinger = Some(Pinger::start(outbox.clone(), parse, ping, lead)),
        }
        is_shared
    }

    pub fn is_stale(&self, object: &Object) -> bool {
        let outbox = self.runtime.outbox(&object.key());
        let mut conditions = outbox.into_iter().flat_map(|outbox| outbox_conditions(&outbox));
        conditions.any(|(name, state)| object.status.condition_state(name) != Some(&state))
            || is_stale(object, &self.runtime)
    }

    pub async fn remove(&self, deleted: &Object) -> Result<(), String> {
        self.running.lock().remove(&deleted.key());
        self.runtime.outboxes.lock().remove(&deleted.key());
        self.runtime.destroy_channel(&deleted.key()).await.map_err(|error| error.to_string())
    }
}

/// The conditions about the outbox. Their messages hold no counts or times, because an
/// ApiServerSource may watch itself, and each change of its status would then make another event.
fn outbox_conditions(outbox: &Outbox) -> [(&'static str, ConditionState); 2] {
    let waiting = outbox.blocked_reason().map(|why| {
        ConditionState::failed(
            "EventsWaiting",
            format!("new events wait: {why}; see `leat doctor`"),
        )
    });
    let lost = outbox
        .state()
        .loss
        .map(|_| ConditionState::failed("EventsLost", "it has lost events; see `leat doctor`"));
    [
        (STORING, waiting.unwrap_or(ConditionState::TRUE)),
        (COMPLETE, lost.unwrap_or(ConditionState::TRUE)),
    ]
}

/// The part of the status that every source has, which is about its sink.
pub(super) fn sink_status(sink: &Resolved) -> Status {
    let mut status = Status::default();
    status.mark(SINK_PROVIDED, ConditionState::of(sink, "NotFound"));
    status.mark("OIDCIdentityCreated", without_oidc());

    if let Ok(address) = sink {
        status.set("sinkUri", address.shown());
    }
    status
}

/// Like `sink_status`, with the sink's reachability added, for a source whose events Leat delivers.
pub(super) fn delivery_status(source: &Object, sink: &Resolved, runtime: &Runtime) -> Status {
    let mut status = sink_status(sink);
    status.inform(REACHABLE, sink_reachability(source, runtime));
    status
}

pub(super) fn is_stale(source: &Object, runtime: &Runtime) -> bool {
    source.status.condition_state(REACHABLE) != Some(&sink_reachability(source, runtime))
}

fn sink_reachability(source: &Object, runtime: &Runtime) -> ConditionState {
    reachability(runtime.channel(&source.key()).as_deref(), &SINK.into())
}
