//! Serves the part of the Kubernetes API that kubectl and kn use, with one set of handlers for
//! every kind, and also Leat's own operations.

mod access;
mod apply;
mod authority;
mod body;
mod console;
mod credentials;
mod discovery;
mod error;
mod logs;
mod openapi;
mod operations;
mod patch;
mod port_forward;
mod protobuf;
mod read;
mod request;
mod router;
mod sessions;
mod spdy;
mod state;
mod strategic;
mod table;
mod watch;
mod write;

pub use self::console::{Pause, serve_console};
use self::credentials::Role;
pub use self::credentials::{Credentials, KUBECONFIG};
pub use self::error::ApiError;
pub use self::operations::{ARCHIVE_BYTES, CHANNELS_LEFT_OUT, read_operation, run_operation};
use self::request::ResourceRequest;
pub use self::state::{Api, Operations, Undelivered};
