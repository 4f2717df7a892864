//! Carries requests to instances and their responses back, as streams.

mod body;
mod connect;
mod endpoint;
mod forward;
mod headers;
mod upstream;

pub(crate) use self::connect::reach;
pub(crate) use self::endpoint::{Connection, Endpoint};
pub(crate) use self::upstream::Upstream;
