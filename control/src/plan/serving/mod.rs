//! Turns Serving's resources into workloads and routes.

mod hosts;
mod ports;
mod program;
mod revisions;
mod rollout;
mod traffic;
mod workload;

pub(crate) use self::hosts::{entrance_name, public_url};
pub(crate) use self::ports::{served_ports, service_entrance};
pub(crate) use self::revisions::{Routing, collectable, new_revision, revisions_of, routing_of};
pub(crate) use self::rollout::following_of;
pub(crate) use self::traffic::RoutePlan;
pub(crate) use self::workload::{HAS_BEEN_READY, Planner};
