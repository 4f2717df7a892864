//! Takes CloudEvents over HTTP. A 202 means that they are stored.

mod answers;
mod guard;
mod handler;
mod problem;
mod reader;

pub use self::answers::ResponseMetrics;
pub use self::guard::Guard;
pub use self::handler::Ingress;
pub use self::problem::Problem;
pub use self::reader::{Content, EventReader, Wrapper};
