//! The commands that talk to a running server's API. They follow kubectl's conventions.

pub mod apply;
pub mod backup;
mod cluster;
mod connection;
pub mod delete;
pub mod describe;
pub mod get;
pub mod logs;
pub mod operations;
pub mod rotate;
mod selection;
pub mod traffic;

use std::path::{Path, PathBuf};

use leat_apiserver::manifests::{Inputs, Manifests};
use leat_resources::Key;

pub use self::connection::ConnectOptions;
use self::connection::{Client, Lines};
use self::selection::{Selection, key_of};

/// Says that a change has reached one replica only.
fn warn_of_other_replicas() {
    eprintln!(
        "warning: this changes only this server; if other replicas share its channels, do the same through each of them"
    );
}

/// Reads manifests. With `-n`, those that name no namespace get that one.
fn load(paths: &[PathBuf], connect: &ConnectOptions, client: &Client) -> Manifests {
    let mut manifests = Inputs::new(paths, Path::new(&connect.data_dir)).load();
    manifests
        .documents
        .iter_mut()
        .for_each(|document| document.default_namespace(&client.namespace));
    manifests
}

/// Returns a resource's name as kubectl prints it, such as `trigger.eventing.knative.dev/orders`.
fn full_name(key: &Key) -> String {
    format!("{}/{}", key.kind.qualify(&key.kind.singular()), key.name)
}
