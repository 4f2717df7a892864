//! What lies at the top of the data folder. The channels' provider lays out their part itself.

pub const FORMAT_VERSION: u32 = 2;
/// The folder of the resource store.
pub const RESOURCES: &str = "resources";

/// With `--kubernetes`, the copy of the cluster's resources.
pub const CLUSTER: &str = "cluster";
