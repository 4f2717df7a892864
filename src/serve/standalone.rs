//! A server with its own store, manifests and API.

use std::net::SocketAddr;
use std::path::PathBuf;

use anyhow::Context;
use async_trait::async_trait;
use leat_apiserver::api::{Api, Credentials, KUBECONFIG};
use leat_apiserver::manifests::{Manifests, SyncError};
use leat_apiserver::store::Store;
use leat_cluster::Cluster;
use leat_operations::Declarations;
use leat_plan::Addresses;
use leat_reconcile::Settings;
use leat_resources::kinds::{BROKER, KNATIVE_SERVICE};
use tokio_util::sync::CancellationToken;

use super::control_plane::{ControlPlane, Offered};
use super::reload::{Reloader, Watched};
use super::wiring::{Files, ServedOperations};
use crate::data_folder::RESOURCES;
use crate::validate;

const ANNOUNCED: usize = 10;

pub struct Standalone {
    reloader: Reloader,
    credentials: Option<Credentials>,
    kubeconfig: PathBuf,
    console_url: String,
}

impl Standalone {
    /// `listeners` are the addresses of the API and of the admin pages.
    pub async fn start(
        settings: &Settings,
        (files, manifests): (Watched, Manifests),
        [api, admin]: [SocketAddr; 2],
    ) -> anyhow::Result<Self> {
        let folder = &settings.storage.data_dir;
        let credentials = Credentials::prepare(folder, api).with_context(|| {
            format!("cannot prepare the API's credentials in {}", folder.display())
        })?;
        let store = open_store(settings, (!files.inputs.is_empty()).then_some(manifests)).await?;
        let kubeconfig = folder.join(KUBECONFIG);
        Ok(Self {
            reloader: Reloader { files, addresses: settings.addresses.clone(), store },
            credentials: Some(credentials),
            kubeconfig: std::path::absolute(&kubeconfig).unwrap_or(kubeconfig),
            console_url: format!("http://{admin}"),
        })
    }
}

#[async_trait(?Send)]
impl ControlPlane for Standalone {
    fn cluster(&self) -> Cluster {
        self.reloader.store.cluster()
    }

    fn declarations(&self) -> Box<dyn Declarations> {
        Box::new(Files {
            inputs: self.reloader.files.inputs.clone(),
            store: self.reloader.store.clone(),
        })
    }

    fn offer(&mut self, operations: ServedOperations, stop: CancellationToken) -> Offered {
        let Some(credentials) = self.credentials.take() else { return Offered::default() };
        let (store, serving, tls) =
            (&self.reloader.store, operations.runtime.serving.clone(), credentials.tls.clone());
        store.keep_history(true);
        tracing::info!("for kubectl: export KUBECONFIG={:?}", self.kubeconfig);
        announce(store, &self.reloader.addresses);
        let api = Api::new(
            store.clone(),
            serving,
            Box::new(operations),
            credentials,
            self.console_url.clone(),
            stop,
        );
        Offered { api: Some((api.clone().router(), tls)), console: Some(api) }
    }

    async fn run(&mut self) {
        self.reloader.run().await;
    }

    async fn close(&self) {
        self.reloader.store.close().await;
    }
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

fn announce(store: &Store, addresses: &Addresses) {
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
