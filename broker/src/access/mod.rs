//! Who may send to an endpoint: tokens, EventPolicies and OIDC.

mod guard;
mod oidc;

pub(crate) use self::guard::{Claim, Pass};
pub use self::guard::{Guard, Policies, Rule, Tokens};
pub use self::oidc::{Issuers, KeySource};
