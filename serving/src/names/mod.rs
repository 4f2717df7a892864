//! Cluster names, such as `orders.shop.svc`, for the programs that Leat runs.
//!
//! ```text
//! container ─▶ name server, redirected connection ─┐
//!                                                  ├─▶ directory ─▶ a route, a Deployment or ingress
//! local process ─▶ HTTP proxy ─────────────────────┘
//! ```

mod directory;
mod dns;
mod pod;
mod proxy;

pub(crate) use self::directory::Names;
pub use self::directory::{Directory, Place, Stream};
pub(crate) use self::dns::resolv_conf;
pub(crate) use self::pod::serve_pod;
pub(crate) use self::proxy::Proxy;
