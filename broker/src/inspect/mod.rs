//! Answers to an operator's questions. All are worked out from the log, the subscribers' progress and
//! the records of failures, so a delivery pays nothing for them.

mod backlog;
mod letters;
mod scan;
mod standing;
mod trace;

pub use backlog::{Backlog, Effort};
pub use letters::{Incarnation, Letters, Selection};
pub use scan::{Scan, follow};
pub(crate) use standing::Standing;
pub use trace::{Sighting, Whereabouts};
