//! `leat serve`: starts the parts in order, and stops them in order.

mod admin;
mod cluster_names;
mod front;
mod listeners;
mod options;
mod reload;
mod wiring;

use std::sync::Arc;
use std::time::Duration;

use anyhow::Context;
use leat_apiserver::api::{Api, Credentials, KUBECONFIG};
use leat_apiserver::manifests::{Inputs, Manifests, SyncError};
use leat_apiserver::store::Store;
use leat_broker::DataPlane;
use leat_broker::access::Issuers;
use leat_broker::ingress::Ingress;
use leat_operations::Operations;
use leat_plan::Addresses;
use leat_platform::http_server::serve;
use leat_platform::{Folder, heap, memory, telemetry};
use leat_reconcile::{Reconcilers, Runtime, Settings};
use leat_resources::kinds::{BROKER, KNATIVE_SERVICE};
use leat_serving::Serving;
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use tokio::signal::unix::{SignalKind, signal};
use tokio::task::JoinSet;
use tokio::time::{Instant, timeout, timeout_at};
use tokio_util::sync::CancellationToken;

use self::cluster_names::ClusterNames;
use self::front::Front;
use self::listeners::Listeners;
pub use self::options::{AddressOptions, DEFAULT_DATA_DIR, Options};
use self::reload::Reloader;
use self::wiring::{Files, ServedOperations};
use crate::data_folder::{FORMAT_VERSION, RESOURCES};
use crate::signals::StopSignals;
use crate::{logging, validate};

/// How long deliveries in flight may take at shutdown. Requests in flight get the first part of
/// this time.
const GRACE: Duration = Duration::from_secs(20);
const REQUEST_GRACE: Duration = Duration::from_secs(5);
/// How long programs may take to stop, once the deliveries have ended.
const PROGRAM_GRACE: Duration = Duration::from_secs(5);
const ANNOUNCED: usize = 10;

/// Runs the server. This runs on the main thread, apart from the runtime's workers, so it may
/// block.
pub async fn run(options: Options) -> anyhow::Result<()> {
    heap::begin();
    memory::set_budget(options.memory_budget);
    let inputs = Inputs::new(&options.filename, &options.data_dir);
    let watched = options.watch.then(|| inputs.fingerprint());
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
        Addresses { plain_listen, ..options.addresses.at(events_at) },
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
    let credentials = Credentials::prepare(folder.path(), api_at).with_context(|| {
        format!("cannot prepare the API's credentials in {}", folder.path().display())
    })?;
    let (ready, readiness) = tokio::sync::watch::channel(None);
    tokio::spawn(serve(admin, admin::router(readiness), None, CancellationToken::new()));

    let settings = Settings { certificates, ..options.settings(addresses.clone(), api_at, own) };
    let store = open_store(&settings, (!inputs.is_empty()).then_some(manifests)).await?;
    let plane = DataPlane::new(Issuers::start(&addresses.oidc_issuers));
    let serving = Serving::start(options.serving(&folder)?).await;
    let cluster = store.cluster();
    let runtime = Runtime::new(&cluster, plane.clone(), serving.clone(), settings);
    let reconcilers = Reconcilers::start(cluster, runtime.clone()).await;
    store.keep_history(true);
    heap::settle();

    // The listeners are served only now, so that no event is accepted before the Triggers that
    // should get it exist.
    let (stop, mut servers) = (CancellationToken::new(), JoinSet::new());
    let front = Front {
        ingress: Ingress::new(plane.clone(), options.max_body_size).into(),
        serving: serving.clone(),
    };
    serving
        .set_directory(Arc::new(ClusterNames { runtime: runtime.clone(), front: front.clone() }));
    let (tls, plain) = tls.unzip();
    plain.map(|plain| servers.spawn(serve(plain, front.clone(), None, stop.clone())));
    servers.spawn(serve(events, front, tls, stop.clone()));
    let files = Files { inputs: inputs.clone(), store: store.clone() };
    let operations = Operations::start(runtime.clone(), Box::new(files), stop.clone());
    let (tls, console_url) =
        (credentials.tls.clone(), format!("http://{}", Addresses::reachable(admin_at)));
    let offered =
        Box::new(ServedOperations { operations: operations.clone(), runtime: runtime.clone() });
    let served =
        Api::new(store.clone(), serving.clone(), offered, credentials, console_url, stop.clone());
    servers.spawn(serve(api, served.clone().router(), Some(tls), stop.clone()));
    ready.send_replace(Some((served, operations)));
    announce(&store, &addresses, &options);
    tracing::info!(events = %events_at, admin = %admin_at, api = %api_at, "ready");

    tokio::select! {
        () = Reloader { inputs, addresses, store: store.clone(), hangup, watched }.run() => {}
        () = signals.next() => {}
    }
    tracing::info!("stopping; deliveries under way get {GRACE:?}, or until a second signal");
    let deadline = Instant::now() + GRACE;
    ready.send_replace(None);
    stop.cancel();
    let _ = timeout(REQUEST_GRACE, servers.join_all()).await;
    reconcilers.stop().await;
    let hurried = CancellationToken::new();
    let give_up = async |deadline| drop(timeout_at(deadline, hurried.cancelled()).await);
    let wind_down = async {
        let saved = plane.shut_down(give_up(deadline)).await;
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
    store.close().await;
    saved.context("cannot save progress, so some events will be delivered again")
}

/// Opens the resource store and applies the manifests. Without manifests, the resources that
/// earlier ones declared stay as they are.
async fn open_store(settings: &Settings, manifests: Option<Manifests>) -> anyhow::Result<Store> {
    let store =
        Store::open(&settings.storage.data_dir.join(RESOURCES), settings.default_backend).await?;
    // No client can watch yet, and a history would hold earlier copies of every resource.
    store.keep_history(false);
    let api_url = settings.api_url.clone();
    let begun = store.write(|transaction| {
        transaction.begin_notices(api_url);
        transaction.ensure_namespace("default")
    });
    begun.await?;
    if let Some(manifests) = manifests {
        match manifests.sync(&store).await {
            Err(SyncError::Invalid(diagnostics)) => validate::report(&diagnostics)?,
            other => other?,
        }
    }
    Ok(store)
}

/// Raises the soft limit on open files to the hard limit. Just sixteen subscribers at full
/// concurrency would use up the usual 1,024.
fn raise_open_file_limit() {
    let maximum = getrlimit(Resource::Nofile).maximum;
    if let Err(error) = setrlimit(Resource::Nofile, Rlimit { current: maximum, maximum }) {
        tracing::debug!(%error, "cannot raise the limit on open files");
    }
}

fn announce(store: &Store, addresses: &Addresses, options: &Options) {
    let kubeconfig = options.data_dir.join(KUBECONFIG);
    let kubeconfig = std::path::absolute(&kubeconfig).unwrap_or(kubeconfig);
    tracing::info!("for kubectl: export KUBECONFIG={kubeconfig:?}");
    let mut brokers = store.list(&BROKER, None).0;
    brokers.retain(|broker| !broker.is_draining());
    for broker in brokers.iter().take(ANNOUNCED) {
        tracing::info!("post events for {} to {}", broker.key(), addresses.url_of(&broker.key()));
    }
    let services = store.list(&KNATIVE_SERVICE, None).0;
    for service in services.iter().take(ANNOUNCED) {
        tracing::info!("{} is at {}", service.key(), service.status.text("url"));
    }
    if brokers.is_empty() && services.is_empty() {
        tracing::info!("there is no Broker yet; declare one with -f, `leat apply` or kubectl");
    }
}
