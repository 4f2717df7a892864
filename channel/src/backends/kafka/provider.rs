use std::sync::Arc;

use async_trait::async_trait;
use leat_platform::Lease;

use super::Spec;
use super::open::open;
use crate::backends::group_lease::GroupLease;
use crate::{ChannelName, Log, LogError, Provider};

#[derive(Debug, Clone)]
pub struct KafkaProvider {
    pub max_event_bytes: usize,
}

#[async_trait]
impl Provider for KafkaProvider {
    type Spec = Spec;

    async fn open(&self, name: &ChannelName, spec: &Spec) -> Result<Arc<dyn Log>, LogError> {
        let (owner, max_event_bytes) = (name.to_string(), self.max_event_bytes);
        open(Spec { owner, max_event_bytes, ..spec.clone() }).await
    }

    fn lease(&self, name: &str, spec: &Spec) -> Option<Box<dyn Lease>> {
        Some(Box::new(GroupLease::new(name, self.clone(), spec.clone())))
    }
}
