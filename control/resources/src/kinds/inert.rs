//! The kinds that charts carry and that mean nothing to Leat. They are stored, so that a chart installs.

use schemars::JsonSchema;
use serde::Deserialize;
use serde_json::{Map, Value};

use crate::schema::Content;
use crate::{Column, Kind, Role};

const RBAC: &str = "rbac.authorization.k8s.io";

/// It is stored, and has no effect.
#[derive(Deserialize, JsonSchema)]
struct Anything {
    #[serde(flatten)]
    _fields: Map<String, Value>,
}

const fn inert(group: &'static str, name: &'static str, plural: &'static str) -> Kind {
    Kind {
        group,
        name,
        plural,
        roles: &[Role::Inert],
        columns: &[Column::AGE],
        content: Content::fields::<Anything>(),
        ..Kind::USUAL
    }
}

pub static SERVICE_ACCOUNT: Kind =
    Kind { short_names: &["sa"], ..inert("", "ServiceAccount", "serviceaccounts") };
pub static ROLE: Kind = inert(RBAC, "Role", "roles");
pub static ROLE_BINDING: Kind = inert(RBAC, "RoleBinding", "rolebindings");
pub static CLUSTER_ROLE: Kind =
    Kind { namespaced: false, ..inert(RBAC, "ClusterRole", "clusterroles") };
pub static CLUSTER_ROLE_BINDING: Kind =
    Kind { namespaced: false, ..inert(RBAC, "ClusterRoleBinding", "clusterrolebindings") };
pub static DISRUPTION_BUDGET: Kind = Kind {
    short_names: &["pdb"],
    ..inert("policy", "PodDisruptionBudget", "poddisruptionbudgets")
};
