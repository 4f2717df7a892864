//! The pure step from admitted resources to the data plane's configuration. The agent acts on its
//! results, and `leat validate` only reports them.

mod access;
mod addresses;
mod backends;
mod channels;
mod children;
mod controls;
mod dedup;
mod domains;
mod entries;
mod error;
mod event_types;
mod feeds;
mod flows;
mod grant;
pub mod kubernetes;
mod lease;
mod outbox;
mod policies;
mod references;
mod resolve;
mod resolver;
pub mod serving;
mod subscription;
mod tenancy;
mod webhook;

pub use self::access::SinkAccess;
pub use self::addresses::{Addresses, InCluster, Override, path_of};
pub use self::backends::{BackendPlan, default_keys, plan_for};
pub use self::channels::{broker_backend, channel_name, entry_of};
pub use self::children::children_of;
pub use self::controls::controls;
pub use self::dedup::dedup_window;
pub use self::domains::{claim_domain, domain_certificate, mapped_entrance};
pub use self::error::PlanError;
pub use self::event_types::event_type_for;
pub use self::feeds::{feed_concurrency, feed_of};
pub use self::flows::{
    DRAINED, FlowParts, OPENED, WITH_CHANNEL, flow_of, is_part_of_flow, is_step_of, next_number,
    parts_of, without_passwords,
};
pub use self::grant::{ChosenName, Grant};
pub use self::lease::ping_lease;
pub use self::outbox::{OUTBOX, SharedOutbox, shared_outbox};
pub use self::policies::{
    PolicyPlan, audience_of, consumer_guard, guard, identity_of, policies_of, sender_named, tokens,
};
pub use self::references::{NOT_SELECTED, dangling_references, mismatches};
pub use self::resolver::{Address, Resolved, Resolver};
pub use self::subscription::{
    JOINED, SubscriptionPlan, channel_of, is_closed, policy, subscriber_id, subscriber_identity,
    subscriber_spec,
};
pub use self::tenancy::exclusive_names;
pub use self::webhook::webhook_of;

#[cfg(test)]
mod tests;
