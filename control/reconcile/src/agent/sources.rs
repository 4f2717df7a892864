//! What the agents of all sources share.

use std::collections::HashMap;
use std::sync::Arc;

use leat_broker::Channel;
use leat_channel::{LeaseSpec, LogError, SubscriberSpec};
use leat_dispatcher::{Order, Route};
use leat_filter::Filter;
use leat_plan::identity_of;
use leat_plan::{PlanError, Resolved, SharedOutbox};
use leat_platform::vital;
use leat_resources::kinds::sources::SourceSpec;
use leat_resources::{Admitted, Backend, ConditionState, Key, Object, Role, Status};
use leat_sources::ping::{Parser, Ping, Pinger};
use leat_sources::{Outbox, SINK};
use parking_lot::Mutex;
use tokio_util::task::AbortOnDropHandle;

use super::Runtime;
use super::error::ApplyError;
use crate::conditions::sink_status;
use crate::context::Context;

const REACHABLE: &str = "SinkReachable";
const STORING: &str = "OutboxAccepting";
const COMPLETE: &str = "NoEventLost";

/// The running sources of one kind. They outlive a panic of its reconciler.
pub(crate) struct Sources {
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
        object: &Admitted,
        spec: &SourceSpec,
        context: &Context,
    ) -> (Status, Option<Arc<Channel>>) {
        let order =
            if object.kind.has(Role::OrderedByDefault) { Order::Strict } else { Order::Key };
        self.connect_with(object, spec, context, |route| Route { concurrency: 1, order, ..route })
            .await
    }

    /// Works like `connect`, with a route that `adjust` makes of the default one.
    pub async fn connect_with(
        &self,
        object: &Admitted,
        spec: &SourceSpec,
        context: &Context,
        adjust: impl FnOnce(Route) -> Route + Send,
    ) -> (Status, Option<Arc<Channel>>) {
        let (runtime, key) = (&self.runtime, object.key());
        let sink = context.resolver().resolve(&spec.sink, object);
        let is_on_disk = runtime.is_on_disk(&key).await;
        let shared = (!is_on_disk).then(|| runtime.shared_outbox(object, context)).flatten();
        // The sink decides where a new outbox goes, and these messages can wait on their server for it.
        let is_undecided =
            !is_on_disk && shared.is_none() && runtime.settings.default_backend.is_shared;
        if is_undecided && key.kind.has(Role::Consumer) && sink.is_err() {
            return (sink_status(&sink), None);
        }
        let (backend, subscriber) = match &shared {
            Some(SharedOutbox { backend, name }) => {
                (*backend, SubscriberSpec::in_group(SINK, name.clone()))
            }
            // What another server has given up must not lie only in memory.
            None if key.kind.has(Role::Consumer) => (Backend::usual(), SINK.into()),
            None => (runtime.private_backend(&key).await, SINK.into()),
        };
        let connected = async {
            let outbox = runtime.open_channel(object, Ok(backend), context).await?;
            let route = adjust(runtime.route(runtime.target(&sink, &identity_of(&key)), &key));
            outbox.subscribe(&subscriber, Filter::EVERYTHING, route).await?;
            Ok::<_, ApplyError>(outbox)
        };
        let outbox = connected.await;
        let mut status = delivery_status(object, &sink, runtime, context);
        status.mark("Deployed", context.condition_or_retry(&outbox, "DeploymentUnavailable"));
        if let Some(shared) = shared {
            runtime.report_outbox(&mut status, (&key, shared), outbox.is_ok(), context);
        }
        (status, outbox.ok())
    }

    /// Works like `connect`, for a source whose events come through its spool.
    pub async fn connect_spool(
        &self,
        object: &Admitted,
        spec: &SourceSpec,
        context: &Context,
    ) -> Status {
        let ((mut status, channel), key) =
            (self.connect(object, spec, context).await, object.key());
        let mut running = self.running.lock();
        let is_new = |channel: &Arc<Channel>| {
            running.get(&key).is_none_or(|source| !Arc::ptr_eq(&source.channel, channel))
        };
        if let Some(channel) = channel.filter(is_new) {
            let outbox =
                Arc::new(Outbox::new(channel.clone(), self.runtime.local.spool(object.object())));
            let to_fill = outbox.clone();
            let _filling =
                AbortOnDropHandle::new(vital::spawn(async move { to_fill.fill().await }));
            self.runtime.outboxes.lock().insert(key.clone(), outbox.clone());
            running.insert(key.clone(), Running { channel, outbox, pinger: None, _filling });
        }
        let outbox = running.get(&key).map(|source| Arc::downgrade(&source.outbox));
        drop(running);
        let conditions = move || outbox.as_ref()?.upgrade().as_deref().map(outbox_conditions);
        for (name, state) in context.observe(conditions).into_iter().flatten() {
            status.inform(name, state);
        }
        status
    }

    /// Starts or updates a PingSource whose outbox is open, and returns whether replicas share it.
    /// While `lease` is an error, the source keeps its current one.
    pub fn keep_pinging(
        &self,
        source: &Key,
        parse: Parser,
        ping: Ping,
        lease: Result<Option<LeaseSpec>, PlanError>,
    ) -> bool {
        let mut running = self.running.lock();
        let Some(Running { outbox, pinger, .. }) = running.get_mut(source) else { return false };
        let lease = lease.unwrap_or_else(|_| pinger.as_ref().and_then(Pinger::lease));
        let is_shared = lease.is_some();
        match pinger {
            Some(pinger) => pinger.edit(ping, lease),
            None => {
                let providers = self.runtime.providers.clone();
                *pinger = Some(Pinger::start(outbox.clone(), parse, ping, (lease, providers)));
            }
        }
        is_shared
    }

    pub async fn remove(&self, deleted: &Object) -> Result<(), LogError> {
        self.running.lock().remove(&deleted.key());
        self.runtime.outboxes.lock().remove(&deleted.key());
        self.runtime.delete_departed(&deleted.key()).await;
        self.runtime.destroy_channel(&deleted.key()).await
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

/// Like `sink_status`, with the sink's reachability added, for a source whose events Leat delivers.
pub(super) fn delivery_status(
    source: &Object,
    sink: &Resolved,
    runtime: &Arc<Runtime>,
    context: &Context,
) -> Status {
    let mut status = sink_status(sink);
    runtime
        .observe_subscriber(Some(source.key()), SINK.into(), context)
        .report(&mut status, REACHABLE);
    status
}
