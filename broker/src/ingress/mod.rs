//! Takes CloudEvents over HTTP. A 202 means that they are stored.

mod answers;

mod handler;
mod jobs;
mod processing;
mod pulling;

mod reader;
mod state;

pub use self::answers::ResponseMetrics;
pub use self::handler::REPEATS;

pub use self::reader::{Content, EventReader, Wrapper};
pub use self::state::{Ingress, Insider};
pub use crate::problem::Problem;
