use async_trait::async_trait;
use jiff::Timestamp;
use leat_cluster::{Write, Writer};
use leat_plan::serving::{collectable, new_revision, revisions_of};
use leat_resources::kinds::REVISION;
use leat_resources::kinds::serving::revision_name;
use leat_resources::serving_config::AUTOSCALING;
use leat_resources::{Admitted, ConditionState, Key, Lookup, Object, Status, Truth};

use crate::context::Context;
use crate::reconciler::Controller;

const LATEST_READY: &str = "latestReadyRevisionName";

pub(crate) struct Configuration;

#[async_trait]
impl Controller for Configuration {
    type Report = ();

    async fn reconcile(
        &self,
        configuration: &Admitted,
        (): (),
        context: &Context,
        writer: &dyn Writer,
    ) -> Status {
        let name = revision_name(configuration, configuration.metadata.generation.unwrap_or(1));
        let key = Key::new(&REVISION, &configuration.metadata.namespace, &name);
        let mut status = Status::default();
        let (created, state) = match create(configuration, &key, context, writer).await {
            Ok(()) => (&*name, context.readiness(&key, "RevisionFailed")),
            Err(refusal) => (configuration.status.text("latestCreatedRevisionName"), refusal),
        };
        let is_failure = state.status == Truth::False && created == name;
        let reason = if is_failure { "RevisionFailed".into() } else { state.reason };
        status.mark("Ready", ConditionState { reason, ..state });

        let mut revisions = revisions_of(configuration, context);
        let ready = latest_ready(configuration, &revisions, created).to_owned();
        for (field, name) in [("latestCreatedRevisionName", created), (LATEST_READY, &ready)] {
            status.fields.extend((!name.is_empty()).then(|| (field.to_owned(), name.into())));
        }
        // The previous latest ready Revision is kept too, since a Route may still be acting on the
        // old status.
        let in_use = [created, &ready, configuration.status.text(LATEST_READY)];
        revisions.retain(|revision| !in_use.contains(&revision.metadata.name.as_str()));
        let (old, more_later) = collectable(configuration, revisions, context, Timestamp::now());
        let deletions = old.iter().map(|revision| Write::Delete(revision.object().clone()));
        let deleted = writer.write(deletions.collect()).await;
        if deleted.is_err() || more_later || in_use[1] != in_use[2] {
            context.retry();
        }
        status
    }
}

async fn create(
    configuration: &Admitted,
    key: &Key,
    context: &Context,
    writer: &dyn Writer,
) -> Result<(), ConditionState> {
    let wanted = new_revision(configuration, &key.name);
    let has_all = |present: &Object| {
        let (actual, wanted) = (&present.metadata.annotations, &wanted.metadata.annotations);
        let scaling = actual.keys().filter(|name| name.starts_with(AUTOSCALING));
        configuration.text("spec.template.metadata.name").is_empty()
            || wanted.keys().chain(scaling).all(|name| actual.get(name) == wanted.get(name))
    };
    match context.get(key) {
        Some(present)
            if present.is_owned_by(configuration)
                && present.content == wanted.content
                && has_all(&present) =>
        {
            Ok(())
        }
        Some(_) => Err(ConditionState::failed(
            "RevisionNameTaken",
            format!("{key} exists, and is another one; choose a new name"),
        )),
        None => {
            let create =
                Write::CreateChild { owner: configuration.object().clone(), child: wanted };
            let created =
                context.condition_or_retry(&writer.write(vec![create]).await, "RevisionFailed");
            if created.is_true() { Ok(()) } else { Err(created) }
        }
    }
}

/// Returns the name of the latest ready Revision. The previous one keeps that role until the newest
/// is ready.
fn latest_ready<'a>(
    configuration: &Object,
    oldest_first: &'a [Admitted],
    created: &str,
) -> &'a str {
    let is_ready = |revision: &Object| revision.status.ready().is_some_and(ConditionState::is_true);
    let named = |name: &str| oldest_first.iter().find(|revision| revision.metadata.name == name);
    let last = configuration.status.text(LATEST_READY);
    let newest = || oldest_first.iter().rfind(|revision| is_ready(revision));
    let created = named(created).filter(|created| is_ready(created));
    created.or(named(last)).or_else(newest).map_or("", |revision| &revision.metadata.name)
}
