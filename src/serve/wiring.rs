//! Joins the API server and the operations, which do not know each other.

use std::io;
use std::sync::Arc;

use async_trait::async_trait;
use axum::body::Bytes;
use leat_apiserver::api::{self, Undelivered};
use leat_apiserver::manifests::{Difference, Inputs};
use leat_apiserver::store::Store;
use leat_operations::{Declarations, Finding, Operations};
use leat_reconcile::Runtime;
use leat_resources::Object;
use tokio::sync::mpsc;
use tokio_util::sync::CancellationToken;

use crate::data_folder::RESOURCES;

pub struct ServedOperations {
    pub operations: Arc<Operations>,
    pub runtime: Arc<Runtime>,
}

#[async_trait]
impl api::Operations for ServedOperations {
    fn is_read_only(&self, name: &str) -> bool {
        Operations::READING.contains(&name)
    }

    fn spawn(
        &self,
        name: &str,
        request: Bytes,
        cancellation: CancellationToken,
    ) -> Option<mpsc::Receiver<Vec<u8>>> {
        self.operations.clone().spawn(name.to_owned(), request.into(), cancellation)
    }

    async fn backup(&self) -> io::Result<(u64, mpsc::Receiver<io::Result<Vec<u8>>>)> {
        self.operations.clone().backup(RESOURCES).await
    }

    fn channels_not_backed_up(&self) -> usize {
        self.operations.channels_not_backed_up()
    }

    fn may_have_other_replicas(&self) -> bool {
        self.operations.may_have_other_replicas()
    }

    async fn undelivered(&self, to_delete: &[Arc<Object>]) -> Undelivered {
        let backlog = self.runtime.undelivered(to_delete).await;
        Undelivered { events: backlog.events, is_estimate: backlog.is_estimate }
    }
}

/// The manifests that the server was given with `-f`.
pub struct Files {
    pub inputs: Inputs,
    pub store: Store,
}

#[async_trait]
impl Declarations for Files {
    async fn differences(&self, namespace: Option<&str>) -> Vec<Finding> {
        let is_in_scope = |difference: &Difference| {
            difference
                .key
                .as_ref()
                .zip(namespace)
                .is_none_or(|(key, wanted)| key.namespace == wanted)
        };
        let all = self.inputs.clone().compare(&self.store).await.into_iter().filter(is_in_scope);
        all.map(|Difference { key, cause, next }| Finding::files(key.as_ref(), cause, next))
            .collect()
    }
}
