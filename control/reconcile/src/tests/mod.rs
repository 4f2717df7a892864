mod contract;
mod minimal_store;
mod panics;
mod replicas;
mod rig;
