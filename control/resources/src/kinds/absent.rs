//! Kinds of Kubernetes that Leat does not have. The API lists none of each, since clients such as helm and
//! `kubectl apply --prune` fail where they cannot look.

use crate::{Column, Kind};

const fn absent(group: &'static str, name: &'static str, plural: &'static str) -> Kind {
    Kind { group, name, plural, columns: &[Column::AGE], ..Kind::USUAL }
}

/// The API makes these up from the kinds.
pub static DEFINITION: Kind = Kind {
    namespaced: false,
    short_names: &["crd", "crds"],
    ..absent("apiextensions.k8s.io", "CustomResourceDefinition", "customresourcedefinitions")
};
/// The API answers these, and stores none.
pub static ACCESS_REVIEW: Kind = Kind {
    namespaced: false,
    ..absent("authorization.k8s.io", "SelfSubjectAccessReview", "selfsubjectaccessreviews")
};

pub static ABSENT: &[&Kind] = &[
    &DEFINITION,
    &ACCESS_REVIEW,
    &absent("", "Endpoints", "endpoints"),
    &absent("", "PersistentVolumeClaim", "persistentvolumeclaims"),
    &Kind { namespaced: false, ..absent("", "PersistentVolume", "persistentvolumes") },
    &absent("", "ReplicationController", "replicationcontrollers"),
    &absent("apps", "DaemonSet", "daemonsets"),
    &absent("apps", "ReplicaSet", "replicasets"),
    &absent("apps", "StatefulSet", "statefulsets"),
    &absent("batch", "CronJob", "cronjobs"),
    &absent("networking.k8s.io", "Ingress", "ingresses"),
];
