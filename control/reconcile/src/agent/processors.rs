//! What the agents of all processors share.

use leat_broker::processors::{Processor, Work};
use leat_plan::{PlanError, guard, identity_of, path_of};
use leat_resources::{Admitted, ConditionState, Status};

use super::Runtime;
use super::runtime::namespace_header;
use crate::conditions::{addressable, report_tokens};
use crate::context::Context;

impl Runtime {
    /// Puts a processor in place, or closes its address while it cannot be planned. Returns the status
    /// that all processors have.
    pub(super) fn run_processor(
        &self,
        object: &Admitted,
        work: Result<Work, PlanError>,
        context: &Context,
    ) -> Status {
        let key = object.key();
        let (path, open) = (path_of(&key), ConditionState::of(&work, "NotPlanned"));
        let (earlier, guard) = (self.plane.processor(&path), guard(object, context.resolver()));
        match work {
            Err(why) => self.plane.add_broken(&path, why.to_string()),
            Ok(work) => {
                let was_open = earlier.as_ref().is_some_and(|earlier| earlier.guard.is_none());
                if guard.is_none() && !was_open && !matches!(work, Work::Pull(..)) {
                    self.warn_of_open_access(&key);
                }
                let processor = Processor {
                    work,
                    guard,
                    url: context.addresses.url_of(&key),
                    identity: identity_of(&key),
                    namespace: namespace_header(&key),
                    counts: earlier.map(|earlier| earlier.counts.clone()).unwrap_or_default(),
                };
                self.plane.add_processor(&path, processor);
            }
        }
        let mut status = addressable(object, &open, context);
        report_tokens(&mut status, object, context);
        status
    }
}
