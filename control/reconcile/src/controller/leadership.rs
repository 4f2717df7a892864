use std::sync::Arc;

use leat_cluster::Writer;
use tokio::sync::watch;

/// Gives out the writer only while this replica holds the lease.
#[derive(Clone)]
pub(crate) struct Leadership {
    writer: Arc<dyn Writer>,
    pub is_leader: watch::Receiver<bool>,
}

impl Leadership {
    pub fn new(writer: Arc<dyn Writer>, is_leader: watch::Receiver<bool>) -> Self {
        Self { writer, is_leader }
    }

    pub fn writer(&self) -> Option<&dyn Writer> {
        self.is_leader.borrow().then_some(&*self.writer)
    }
}
