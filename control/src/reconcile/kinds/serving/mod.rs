//! The reconcilers of Serving's four kinds, and of the other kinds that run programs.

mod configuration;
mod container_source;
mod deployment;
mod pods;
mod revision;
mod route;
mod service;
mod sink_binding;

pub(super) use self::configuration::Configuration;
pub(super) use self::container_source::ContainerSource;
pub(super) use self::deployment::Deployment;
pub(super) use self::revision::Revision;
pub(super) use self::route::Route;
pub(super) use self::service::Service;
pub(super) use self::sink_binding::SinkBinding;
