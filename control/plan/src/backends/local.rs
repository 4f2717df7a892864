//! The backends that live in the process. The server's flags say all there is to say about them.

use leat_channel::ChannelSpec;
use leat_resources::kinds::{MEMORY, SLED};
use leat_resources::{Admitted, Backend};

use super::BackendPlan;
use crate::{PlanError, Resolver};

pub(super) struct Memory;

impl BackendPlan for Memory {
    fn backend(&self) -> &'static Backend {
        &MEMORY
    }

    fn channel(&self, _: &Admitted, _: Resolver<'_>) -> Result<ChannelSpec, PlanError> {
        Ok(ChannelSpec::Memory)
    }
}

pub(super) struct Sled;

impl BackendPlan for Sled {
    fn backend(&self) -> &'static Backend {
        &SLED
    }

    fn channel(&self, _: &Admitted, _: Resolver<'_>) -> Result<ChannelSpec, PlanError> {
        Ok(ChannelSpec::Sled)
    }
}
