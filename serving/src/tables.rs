//! Where workloads and routes are looked up.

use std::collections::HashMap;
use std::sync::Arc;

use leat_platform::tokens::Passes;
use parking_lot::{Mutex, RwLock};
use tokio::sync::watch;

use crate::Workload;
use crate::routes::Routes;

/// The prefix of the paths at which programs that Leat runs reach a route.
pub(crate) const INSIDE: &str = "/.leat/";

pub(crate) struct Tables {
    pub workloads: Mutex<HashMap<String, Arc<Workload>>>,
    pub routes: RwLock<Routes>,
    pub rerouted: watch::Sender<()>,
    /// The secret part of the [`INSIDE`] paths. Only the programs that Leat runs are told it.
    pub secret: String,
    /// These make the paths at which a program reaches an endpoint without a token.
    pub passes: Passes,
}
