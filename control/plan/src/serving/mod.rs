//! Turns Serving's resources into workloads and routes.

mod hosts;
mod jobs;
mod pod_facts;
mod ports;
mod program;
mod revisions;
mod rollout;
mod route_planner;
mod targets;
mod traffic;
mod workload;

pub use self::hosts::{domain_url, entrance_name, public_url};
pub use self::jobs::{job_key, new_job};
pub(crate) use self::ports::is_port_entrance;
pub use self::ports::{served_ports, service_entrance};
pub use self::revisions::{Routing, collectable, new_revision, revisions_of, routing_of};
pub use self::rollout::following_of;
pub use self::traffic::RoutePlan;
pub use self::workload::{HAS_BEEN_READY, Planner, pod_labels};
