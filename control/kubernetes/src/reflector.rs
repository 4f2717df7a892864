//! Lists and watches the resources of one kind, for the mirror.

use std::collections::HashSet;
use std::time::{Duration, Instant};

use futures_util::StreamExt;
use leat_resources::kinds::jobs::SINK_LABEL;
use leat_resources::kinds::{DEPLOYMENT, JOB};
use tokio::sync::watch;

use crate::api::{Api, ApiError, Observed, Retries};
use crate::collection::{Collection, meta};
use crate::mirror::{Mirror, key_of};
use crate::tracking::Scope;

/// Each child has this label, so that a watch can leave out all others of its kind.
pub(crate) const MANAGED: (&str, &str) = ("app.kubernetes.io/managed-by", "leat");
const BATCH: usize = 64;
/// A server that is shutting down ends each watch at once.
const SHORTEST_WATCH: Duration = Duration::from_millis(200);

#[derive(Debug, Clone, PartialEq)]
pub(crate) enum Health {
    Starting,
    Watching,
    /// The cluster has no definition of the kind, so there is nothing to watch.
    Undefined,
    Failing(ApiError),
}

pub(crate) struct Reflector {
    pub api: Api,
    pub mirror: Mirror,
    pub scope: Scope,
    pub health: watch::Sender<Health>,
}

impl Reflector {
    pub async fn run(self) {
        let (mut version, mut retries) = (None, Retries::default());
        loop {
            let began = Instant::now();
            let Err(error) = self.follow(&mut version).await else {
                retries = Retries::default();
                tokio::time::sleep(SHORTEST_WATCH.saturating_sub(began.elapsed())).await;
                continue;
            };
            if *self.health.borrow() == Health::Watching && began.elapsed() > SHORTEST_WATCH {
                retries = Retries::default();
            }
            match &error {
                ApiError::Expired(_) => version = None,
                // A definition that is deleted takes its resources with it, and the watch has shown that.
                error if error.code() == 404 => {
                    version = None;
                    let scope = self.scope.clone();
                    self.mirror.apply(move |state| state.note_undefined(&scope)).await;
                    self.health.send_replace(Health::Undefined);
                }
                error => drop(self.health.send_replace(Health::Failing(error.clone()))),
            }
            retries.wait_after(&error).await;
        }
    }

    fn collection(&self) -> Collection {
        let selector = match self.scope.kind {
            kind if kind == &JOB => SINK_LABEL.to_owned(),
            kind if kind == &DEPLOYMENT => format!("{}={}", MANAGED.0, MANAGED.1),
            _ => String::new(),
        };
        Collection {
            selector,
            ..self.api.collection(self.scope.kind, self.scope.namespace.as_deref())
        }
    }

    async fn follow(&self, version: &mut Option<String>) -> Result<(), ApiError> {
        let version = match version {
            Some(version) => version,
            None => version.insert(self.list_in_any_version().await?),
        };
        let mut batches = self.api.watch(&self.collection(), version).await?.ready_chunks(BATCH);
        self.health.send_replace(Health::Watching);
        while let Some(batch) = batches.next().await {
            let error = batch.iter().find_map(|observed| observed.as_ref().err().cloned());
            let changes = Vec::from_iter(batch.into_iter().map_while(Result::ok));
            if let Some(last) = changes.last() {
                last.version().clone_into(version);
            }
            let (scope, reached) = (self.scope.clone(), version.parse().unwrap_or(0));
            let apply = self.mirror.apply(move |state| {
                let has_changes = changes.iter().any(|observed| observed.document().is_some());
                for observed in changes {
                    match observed {
                        Observed::Added(document) | Observed::Modified(document) => {
                            state.store(scope.kind, document, None)
                        }
                        Observed::Deleted(document) => {
                            state.remove(&key_of(scope.kind, &document), meta(&document, "uid"))
                        }
                        Observed::Nothing(_) => {}
                    }
                }
                state.advance(&scope, reached, has_changes);
            });
            apply.await;
            error.map_or(Ok(()), Err)?;
        }
        Ok(())
    }

    /// An older release of Knative may lack the version that Leat prefers.
    async fn list_in_any_version(&self) -> Result<String, ApiError> {
        let (kind, mut listed) = (self.scope.kind, self.list().await);
        for version in kind.versions.iter().filter(|_| kind.versions.len() > 1) {
            if listed.as_ref().is_err_and(|error| error.code() == 404) {
                self.api.use_version(kind, version);
                listed = self.list().await;
            }
        }
        listed
    }

    async fn list(&self) -> Result<String, ApiError> {
        let (collection, kind, began) = (self.collection(), self.scope.kind, Instant::now());
        let (mut pages, mut uids) = (self.api.pages(&collection), HashSet::new());
        while let Some(page) = pages.next().await? {
            uids.extend(page.iter().map(|document| meta(document, "uid").to_owned()));
            self.mirror
                .apply(move |state| {
                    page.into_iter().for_each(|document| state.store(kind, document, Some(began)))
                })
                .await;
        }
        let (scope, version) = (self.scope.clone(), pages.version.parse().unwrap_or(0));
        let finish = self.mirror.apply(move |state| {
            state.remove_unlisted(&scope, &uids, began);
            state.advance(&scope, version, true);
        });
        finish.await;
        Ok(pages.version)
    }
}
