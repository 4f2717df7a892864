use leat_filter::Filter;
use schemars::JsonSchema;
use serde::Deserialize;

use super::eventing::GROUP;
use crate::fields::{FilterSpec, Reference, Selector, compile_filters};
use crate::schema::Content;
use crate::{Column, Context, FieldPath, Kind, Object, Report, Role};

const COVERABLE: [Role; 2] = [Role::Ingress, Role::Processor];

/// A cluster can hold a policy that has never been valid. What stands in for it has this annotation, and admits
/// nobody.
pub const INVALID: &str = "cluster.leat.dev/invalid";

pub static EVENT_POLICY: Kind = Kind {
    group: GROUP,
    versions: &["v1alpha1"],
    name: "EventPolicy",
    plural: "eventpolicies",
    columns: &[Column::AGE, Column::READY, Column::REASON],
    content: Content::spec::<EventPolicySpec>(),
    admit,
    ..Kind::USUAL
};

/// Says who may send which events. Once any policy covers a resource, all other senders are refused.
#[derive(Debug, Default, Deserialize, JsonSchema)]
#[serde(default)]
pub struct EventPolicySpec {
    /// The resources that it covers; all in its namespace unless given.
    pub to: Vec<Covered>,
    /// The senders that it admits; none unless given.
    pub from: Vec<Sender>,
    /// Filters that an event must all match.
    filters: Vec<FilterSpec>,
}

#[derive(Debug, Default, Deserialize, JsonSchema)]
#[serde(default)]
pub struct Covered {
    #[serde(rename = "ref")]
    pub reference: Option<Reference>,
    selector: Option<KindSelector>,
}

#[derive(Debug, Default, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
struct KindSelector {
    /// Of this, only the group counts.
    api_version: String,
    /// Any kind unless given.
    kind: String,
    #[serde(flatten)]
    labels: Selector,
}

#[derive(Debug, Default, Deserialize, JsonSchema)]
#[serde(default)]
pub struct Sender {
    /// A resource that Leat delivers for, such as a Trigger or a PingSource.
    #[serde(rename = "ref")]
    pub reference: Option<Reference>,
    /// The name of an entry in the token-secret, or a JWT's subject. It may end in *.
    pub sub: Option<String>,
}

/// Whether events reach resources of this kind only through a place where a policy is checked.
pub fn takes_policies(kind: &Kind) -> bool {
    COVERABLE.into_iter().any(|role| kind.has(role))
}

impl EventPolicySpec {
    pub fn filter(&self) -> Filter {
        compile_filters(&self.filters, &FieldPath::default(), &mut Report::default())
    }

    /// `object` has to be in the policy's namespace.
    pub fn covers(&self, object: &Object) -> bool {
        let is_named =
            |reference: &Reference| reference.key(&object.metadata.namespace) == Some(object.key());
        let is_chosen = |to: &Covered| {
            to.reference.iter().any(is_named)
                || to.selector.iter().any(|selector| {
                    selector.chooses(object.kind)
                        && selector.labels.matches(&object.metadata.labels)
                })
        };
        takes_policies(object.kind) && (self.to.is_empty() || self.to.iter().any(is_chosen))
    }
}

impl KindSelector {
    fn chooses(&self, kind: &Kind) -> bool {
        let group = self.api_version.split('/').next().unwrap_or_default();
        (self.api_version.is_empty() || group == kind.group)
            && (self.kind.is_empty() || self.kind == kind.name)
    }
}

fn admit(object: &mut Object, _: &Context<'_>, report: &mut Report) {
    let (spec, namespace): (EventPolicySpec, _) =
        (object.spec_if_valid(), &object.metadata.namespace);
    let coverable = || COVERABLE.into_iter().flat_map(Kind::with);
    let uncoverable = || {
        format!(
            "names nothing that a policy can cover: {}",
            Vec::from_iter(coverable().map(|kind| kind.name)).join(", ")
        )
    };
    for (index, to) in spec.to.iter().enumerate() {
        let path = FieldPath::from("spec.to").index(index);
        match (&to.reference, &to.selector) {
            (Some(reference), None) => {
                reference.check(&path.field("ref"), report);
                match reference.key(namespace).filter(|key| takes_policies(key.kind)) {
                    None => report.error(path.field("ref"), uncoverable()),
                    Some(key) if key.namespace != *namespace => {
                        report.error(path.field("ref"), "must be in the policy's own namespace")
                    }
                    Some(_) => {}
                }
            }
            (None, Some(selector)) => {
                selector.labels.check(&path.field("selector"), report);
                if !coverable().any(|kind| selector.chooses(kind)) {
                    report.error(path.field("selector"), uncoverable());
                }
            }
            _ => report.incomplete(path, "needs either a ref or a selector"),
        }
    }
    for (index, from) in spec.from.iter().enumerate() {
        let path = FieldPath::from("spec.from").index(index);
        match (&from.reference, from.sub.as_deref().filter(|sub| !sub.is_empty())) {
            (Some(reference), None) => reference.check(&path.field("ref"), report),
            (None, Some(sub)) if sub.strip_suffix('*').unwrap_or(sub).contains('*') => {
                report.error(path.field("sub"), "may have a * only at its end")
            }
            (None, Some(_)) => {}
            _ => report.incomplete(path, "needs either a ref or a sub"),
        }
    }
    compile_filters(&spec.filters, &"spec.filters".into(), report);
}
