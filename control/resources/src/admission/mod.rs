//! Turns a written document into a defaulted, valid resource, or says all that is wrong with it.

mod admit;
mod admitted;
mod metadata;
mod recognition;
mod settings;
pub(crate) mod structure;

pub use self::admit::{TEMPLATE, admit, adopt_export};
pub use self::admitted::{Admitted, Refusal};
pub use self::recognition::{Recognition, recognise};
pub use self::settings::all_settings;
