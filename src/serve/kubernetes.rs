//! A server whose resources are those of a Kubernetes cluster.

use std::sync::Arc;

use anyhow::{anyhow, ensure};
use async_trait::async_trait;
use leat_broker::access::KeySource;
use leat_cluster::Cluster;
use leat_kubernetes::{Api, Store, operations_group, operations_router};
use leat_operations::{Declarations, Finding};
use leat_plan::InCluster;
use leat_reconcile::Settings;
use rustls::ServerConfig;
use serde_json::Value;
use tokio_util::sync::CancellationToken;

use super::control_plane::{ControlPlane, Offered};
use super::options::Options;
use super::wiring::ServedOperations;
use crate::data_folder::CLUSTER;

#[derive(Debug, Clone)]
pub struct Kubernetes {
    store: Arc<Store>,
    group: String,
    tls: Option<Arc<ServerConfig>>,
}

impl Kubernetes {
    /// `id` tells this replica from the others.
    pub async fn start(
        options: &Options,
        cluster: InCluster,
        settings: &mut Settings,
        id: &str,
    ) -> anyhow::Result<Self> {
        ensure!(
            settings.addresses.external_url.is_some()
                || !settings.addresses.listen.ip().is_unspecified(),
            "no address in a status would work from another pod; pass --external-url with the URL of Leat's Service"
        );
        let identity = options.cluster.api_identity().map(|files| {
            let identity =
                Arc::new(files.load().map_err(|why| {
                    anyhow!("cannot use --api-tls-cert and --api-tls-key: {why}")
                })?);
            tokio::spawn(files.follow(identity.clone()));
            anyhow::Ok(identity)
        });
        let (identity, api) =
            (identity.transpose()?, Api::infer().await.map_err(|why| anyhow!(why))?);
        tracing::info!(server = api.url, leases = api.namespace(), "connecting to the cluster");
        settings.api_url.clone_from(&api.url);
        if cluster.is_replicated {
            settings.installation.get_or_insert_with(|| api.namespace().to_owned());
        }
        let mut namespaces = options.cluster.namespace.clone();
        namespaces.sort();
        namespaces.dedup();
        let group = operations_group((!namespaces.is_empty()).then(|| api.namespace()));
        let (default_backend, folder) =
            (settings.default_backend, settings.storage.data_dir.join(CLUSTER));
        let store = Store::start(
            api,
            leat_kubernetes::Options {
                cluster,
                namespaces,
                default_backend,
                folder,
                id: id.into(),
            },
        )
        .await?;
        Ok(Self {
            tls: identity.map(|identity| store.front_proxy(identity)).transpose()?,
            store,
            group,
        })
    }
}

#[async_trait(?Send)]
impl ControlPlane for Kubernetes {
    fn keys(&self) -> Option<Arc<dyn KeySource>> {
        Some(Arc::new(self.clone()))
    }

    fn cluster(&self) -> Cluster {
        self.store.cluster()
    }

    fn declarations(&self) -> Box<dyn Declarations> {
        Box::new(self.clone())
    }

    fn offer(&mut self, operations: ServedOperations, stop: CancellationToken) -> Offered {
        let router = operations_router(self.group.clone(), Box::new(operations), stop);
        Offered { api: self.tls.clone().map(|tls| (router, tls)), console: None }
    }

    async fn resign(&self) {
        self.store.resign().await;
    }

    async fn close(&self) {
        self.store.stop().await;
    }
}

#[async_trait]
impl KeySource for Kubernetes {
    /// A cluster can have several names as an issuer, all with the same keys.
    fn may_have_issued(&self, _: &str) -> bool {
        true
    }

    async fn key_set(&self) -> Result<Value, String> {
        self.store.signing_keys().await
    }
}

#[async_trait]
impl Declarations for Kubernetes {
    async fn differences(&self, namespace: Option<&str>) -> Vec<Finding> {
        self.store.troubles(namespace).into_iter().map(Finding::cluster).collect()
    }
}
