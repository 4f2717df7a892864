//! The two halves of a kind's reconciler.
//!
//! Calls for one resource never overlap, and each must be safe to repeat. Both halves are called
//! again whenever something that either has read through the [`Context`] changes.

use std::sync::Arc;

use async_trait::async_trait;
use leat_channel::LogError;
use leat_cluster::Writer;
use leat_resources::{Admitted, Kind, Object, Status};
use tokio::sync::watch;

use crate::context::Context;

/// Applies the resources of one kind to this replica's data plane.
#[async_trait]
pub(crate) trait Agent: Send + Sync + 'static {
    /// What the agent has seen. For most kinds that is simply the status.
    type Report: Send;

    async fn apply(&self, object: &Admitted, context: &Context) -> Self::Report;

    /// Undoes what was applied for a deleted resource. It is called until it succeeds, also after a
    /// restart, and before a new resource of the same name is applied.
    async fn clean_up(&self, _deleted: &Object, _context: &Context) -> Result<(), LogError> {
        Ok(())
    }

    /// Returns a signal that has the [probes](Context::recheck_when) run at once, without waiting
    /// for the next poll.
    fn signal(&self) -> Option<watch::Receiver<()>> {
        None
    }
}

/// Writes the children of the resources of one kind, and decides their status.
#[async_trait]
pub(crate) trait Controller: Send + Sync + 'static {
    type Report: Send;

    /// Returns the status without Ready, which is derived from the other conditions.
    async fn reconcile(
        &self,
        object: &Admitted,
        report: Self::Report,
        context: &Context,
        writer: &dyn Writer,
    ) -> Status;
}

/// The agent of a kind that has nothing in the data plane.
pub(crate) struct NoAgent;

#[async_trait]
impl Agent for NoAgent {
    type Report = ();

    async fn apply(&self, _: &Admitted, _: &Context) {}
}

/// The controller of a kind without children, whose status is what the agent reports.
pub(crate) struct AsReported;

#[async_trait]
impl Controller for AsReported {
    type Report = Status;

    async fn reconcile(&self, _: &Admitted, status: Status, _: &Context, _: &dyn Writer) -> Status {
        status
    }
}

/// An agent with its controller, whatever the type of their report.
#[async_trait]
pub(crate) trait Reconciler: Send + Sync {
    fn kind(&self) -> &'static Kind;

    /// Runs the agent. With a writer it also runs the controller, and returns the status.
    async fn reconcile(
        &self,
        object: &Admitted,
        context: &Context,
        writer: Option<&dyn Writer>,
    ) -> Option<Status>;

    async fn clean_up(&self, deleted: &Object, context: &Context) -> Result<(), LogError>;

    fn signal(&self) -> Option<watch::Receiver<()>>;
}

pub(crate) fn reconciler<A: Agent, C: Controller<Report = A::Report>>(
    kind: &'static Kind,
    agent: A,
    controller: C,
) -> Arc<dyn Reconciler> {
    Arc::new(Pair { kind, agent, controller })
}

struct Pair<A, C> {
    kind: &'static Kind,
    agent: A,
    controller: C,
}

#[async_trait]
impl<A: Agent, C: Controller<Report = A::Report>> Reconciler for Pair<A, C> {
    fn kind(&self) -> &'static Kind {
        self.kind
    }

    async fn reconcile(
        &self,
        object: &Admitted,
        context: &Context,
        writer: Option<&dyn Writer>,
    ) -> Option<Status> {
        let report = self.agent.apply(object, context).await;
        Some(self.controller.reconcile(object, report, context, writer?).await)
    }

    async fn clean_up(&self, deleted: &Object, context: &Context) -> Result<(), LogError> {
        self.agent.clean_up(deleted, context).await
    }

    fn signal(&self) -> Option<watch::Receiver<()>> {
        self.agent.signal()
    }
}
