//! `leat serve`: starts the parts in order, and stops them in order.

mod admin;
mod cluster_names;
mod control_plane;
mod front;
mod kubernetes;
mod listeners;
mod options;
mod reload;
mod standalone;
mod wiring;

use std::sync::Arc;
use std::time::Duration;

use anyhow::Context;
use leat_apiserver::manifests::Inputs;
use leat_broker::DataPlane;
use leat_broker::access::Issuers;
use leat_broker::ingress::Ingress;
use leat_operations::Operations;
use leat_plan::Addresses;
use leat_platform::http_server::serve;
use leat_platform::{Folder, heap, memory, telemetry};
use leat_reconcile::{Reconcilers, Runtime, Settings};
use leat_serving::Serving;
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use tokio::signal::unix::{SignalKind, signal};
use tokio::task::JoinSet;
use tokio::time::{Instant, timeout, timeout_at};
use tokio_util::sync::CancellationToken;

use self::cluster_names::ClusterNames;
use self::control_plane::ControlPlane;
use self::front::Front;
use self::kubernetes::Kubernetes;
use self::listeners::Listeners;
pub use self::options::{AddressOptions, DEFAULT_DATA_DIR, Options, namespace};
use self::reload::Watched;
use self::standalone::Standalone;
use self::wiring::ServedOperations;
use crate::data_folder::FORMAT_VERSION;
use crate::signals::StopSignals;
use crate::{logging, validate};

/// How long deliveries in flight may take at shutdown. Requests in flight get the first part of
/// this time.
const GRACE: Duration = Duration::from_secs(20);
const REQUEST_GRACE: Duration = Duration::from_secs(5);
/// How long programs may take to stop, once the deliveries have ended.
const PROGRAM_GRACE: Duration = Duration::from_secs(5);

/// Runs the server. This runs on the main thread, apart from the runtime's workers, so it may
/// block.
pub async fn run(options: Options) -> anyhow::Result<()> {
    heap::begin();
    memory::set_budget(options.memory_budget);
    let inputs = Inputs::new(&options.filename, &options.data_dir);
    let fingerprint = options.watch.then(|| inputs.fingerprint());
    let mut manifests = inputs.load();
    manifests.check(&options.addresses.at(options.addresses.listen));
    if manifests.diagnostics.has_errors() {
        return validate::report(&manifests.diagnostics);
    }
    let _log = logging::start(options.log_format, &options.log_level);
    reload::log(&manifests.diagnostics);
    let (mut signals, hangup) = (StopSignals::catch()?, signal(SignalKind::hangup())?);
    raise_open_file_limit();
    let _spans = leat_platform::unblock(telemetry::start)
        .await?
        .map_err(|why| anyhow::anyhow!("cannot use the OTEL_* variables: {why}"))?;

    let Listeners { events, admin, api, tls, certificates } = Listeners::bind(&options)?;
    let [events_at, admin_at, api_at] =
        [events.local_addr()?, admin.local_addr()?, api.local_addr()?];
    let plain_listen = tls.as_ref().map(|(_, plain)| plain.local_addr()).transpose()?;
    let own = [events_at, admin_at, api_at].into_iter().chain(plain_listen).collect();
    let (addresses, api_at) = (
        Addresses {
            plain_listen,
            cluster: options.in_cluster(),
            ..options.addresses.at(events_at)
        },
        Addresses::reachable(api_at),
    );
    let folder = Folder::open(&options.data_dir, FORMAT_VERSION)?;
    folder.upgrade(FORMAT_VERSION)?;
    if folder.is_exposed() {
        tracing::warn!(
            folder = %folder.path().display(),
            "other users can look into the data folder; chmod it 700"
        );
    }

    let (ready, readiness) = tokio::sync::watch::channel(None);
    tokio::spawn(serve(admin, admin::router(readiness), None, CancellationToken::new()));

    let mut settings =
        Settings { certificates, ..options.settings(addresses.clone(), api_at, own) };
    let for_serving = options.serving(&folder)?;
    let mut control: Box<dyn ControlPlane> = match addresses.cluster.clone() {
        None => {
            let files = Watched { inputs, hangup, fingerprint };
            Box::new(
                Standalone::start(
                    &settings,
                    (files, manifests),
                    [api_at, Addresses::reachable(admin_at)],
                )
                .await?,
            )
        }
        // Without a copy on disk, this waits for as long as the API server is away.
        Some(cluster) => tokio::select! {
            started = Kubernetes::start(&options, cluster, &mut settings, &for_serving.server_id) => Box::new(started?),
            () = signals.next() => return Ok(()),
        },
    };
    let plane = DataPlane::new(Issuers::start(&addresses.oidc_issuers, control.keys()));
    let serving = Serving::start(for_serving).await;
    let cluster = control.cluster();
    let runtime = Runtime::new(&cluster, plane.clone(), serving.clone(), settings);
    let reconcilers = Reconcilers::start(cluster, runtime.clone()).await;
    heap::settle();

    // The listeners are served only now, so that no event is accepted before the Triggers that
    // should get it exist.
    let (stop, mut servers) = (CancellationToken::new(), JoinSet::new());
    let front = Front {
        ingress: Ingress::new(plane.clone(), options.max_body_size).into(),
        serving: serving.clone(),
        channels: addresses.cluster.is_some().then(|| runtime.clone()),
    };
    serving
        .set_directory(Arc::new(ClusterNames { runtime: runtime.clone(), front: front.clone() }));
    let (tls, plain) = tls.unzip();
    plain.map(|plain| servers.spawn(serve(plain, front.clone(), None, stop.clone())));
    servers.spawn(serve(events, front, tls, stop.clone()));
    let operations = Operations::start(runtime.clone(), control.declarations(), stop.clone());
    let offered = control.offer(
        ServedOperations { operations: operations.clone(), runtime: runtime.clone() },
        stop.clone(),
    );
    offered.api.map(|(router, tls)| servers.spawn(serve(api, router, Some(tls), stop.clone())));
    ready.send_replace(Some((offered.console, operations)));
    tracing::info!(events = %events_at, admin = %admin_at, api = %api_at, "ready");

    tokio::select! {
        () = control.run() => {}
        () = signals.next() => {}
    }
    ready.send_replace(None);
    if !options.shutdown_delay.is_zero() {
        tracing::info!("stopping in {:?}, or at a second signal", options.shutdown_delay);
        let _ = timeout(options.shutdown_delay, signals.next()).await;
    }
    tracing::info!("stopping; deliveries under way get {GRACE:?}, or until a second signal");
    let deadline = Instant::now() + GRACE;
    stop.cancel();
    let _ = timeout(REQUEST_GRACE, servers.join_all()).await;
    reconcilers.stop().await;
    let hurried = CancellationToken::new();
    let give_up = async |deadline| drop(timeout_at(deadline, hurried.cancelled()).await);
    let wind_down = async {
        let (saved, ()) = tokio::join!(plane.shut_down(give_up(deadline)), control.resign());
        // Programs are stopped only now, since deliveries in flight may have been addressed to
        // them.
        serving.shut_down(give_up(Instant::now() + PROGRAM_GRACE)).await;
        saved
    };
    let second_signal = async {
        signals.next().await;
        hurried.cancel();
        std::future::pending().await
    };
    let saved = tokio::select! {
        saved = wind_down => saved,
        never = second_signal => never,
    };
    runtime.providers.disk.close().await;
    control.close().await;
    saved.context("cannot save progress, so some events will be delivered again")
}

/// Raises the soft limit on open files to the hard limit. Just sixteen subscribers at full
/// concurrency would use up the usual 1,024.
fn raise_open_file_limit() {
    let maximum = getrlimit(Resource::Nofile).maximum;
    if let Err(error) = setrlimit(Resource::Nofile, Rlimit { current: maximum, maximum }) {
        tracing::debug!(%error, "cannot raise the limit on open files");
    }
}
