//! The endpoints that store nothing. Each is a `Target`, so an event stays in its sender's channel until
//! the processor is done with it.

mod printer;
mod processor;
mod pull;
mod request_reply;
mod transform;

pub use self::printer::Printer;
pub use self::processor::{Processor, ProcessorCounts, Work};
pub use self::pull::PullSink;
pub(crate) use self::pull::{Answer, Leased};
pub use self::request_reply::{CurrentWatch, RequestReply};
pub use self::transform::{ReplyRule, Transform, TransformSink};
