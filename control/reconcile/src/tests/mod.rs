mod contract;
mod minimal_store;
mod panics;
mod real_cluster;
mod replicas;
mod rig;
mod subject;
