use std::sync::Arc;

use async_trait::async_trait;
use leat_channel::LogError;
use leat_channel::SubscriberSpec;
use leat_dispatcher::Route;
use leat_filter::Filter;
use leat_plan::SharedOutbox;
use leat_resources::settings::MAX_CONCURRENCY;
use leat_resources::{Admitted, Object};
use leat_sources::SINK;
use tokio::sync::watch;

use crate::agent::Runtime;
use crate::agent::error::ApplyError;
use crate::agent::jobs::JobTarget;
use crate::conditions::{addressable, report_tokens};
use crate::context::Context;
use crate::reconciler::Agent;
use crate::reports::JobSinkReport;

const USUAL_CONCURRENCY: usize = 8;

pub(crate) struct JobSink(pub Arc<Runtime>);

#[async_trait]
impl Agent for JobSink {
    type Report = JobSinkReport;

    async fn apply(&self, sink: &Admitted, context: &Context) -> JobSinkReport {
        let (runtime, key, requests) = (&self.0, sink.key(), self.0.job_requests.clone());
        let url = context.addresses.url_of(&key);
        let target = Arc::new(JobTarget {
            sink: key.clone(),
            url,
            cache: runtime.cache.clone(),
            requests: requests.clone(),
            host: context.host.clone(),
        });
        // In a cluster any replica can start a Job, so the events need not stay on one's disk.
        let shared = context.host.as_ref().and_then(|_| runtime.shared_outbox(sink, context));
        let (backend, subscriber) = match &shared {
            Some(SharedOutbox { backend, name }) => {
                (*backend, SubscriberSpec::in_group(SINK, name.clone()))
            }
            None => (runtime.private_backend(&key).await, SINK.into()),
        };
        let open = async {
            let channel = runtime.open_channel(sink, Ok(backend), context).await?;
            channel.set_job_tracker(target.clone());
            let concurrency = sink.setting(&MAX_CONCURRENCY).unwrap_or(USUAL_CONCURRENCY);
            channel
                .subscribe(
                    &subscriber,
                    Filter::EVERYTHING,
                    Route { concurrency, ..runtime.route(target, &key) },
                )
                .await?;
            Ok::<_, ApplyError>(())
        };
        let open = context.condition_or_retry(&open.await, "ChannelFailure");
        let mut status = addressable(sink, &open, context);
        if let Some(shared) = shared {
            runtime.report_outbox(&mut status, (&key, shared), open.is_true(), context);
        }
        report_tokens(&mut status, sink, context);
        JobSinkReport {
            status,
            awaited: requests.jobs(),
            wanted: if context.host.is_some() {
                Vec::new()
            } else {
                context.observe(move || requests.of(&key))
            },
        }
    }

    async fn clean_up(&self, deleted: &Object, _: &Context) -> Result<(), LogError> {
        self.0.destroy_channel(&deleted.key()).await
    }

    fn signal(&self) -> Option<watch::Receiver<()>> {
        Some(self.0.job_requests.changed.subscribe())
    }
}
