use schemars::JsonSchema;
use serde::Deserialize;

use crate::fields::Reference;
use crate::fields::names::check_name;
use crate::schema::Content;
use crate::{Column, Context, FieldPath, Kind, Object, Report};

pub static DOMAIN_MAPPING: Kind = Kind {
    group: "serving.knative.dev",
    versions: &["v1beta1"],
    name: "DomainMapping",
    plural: "domainmappings",
    short_names: &["dm"],
    columns: &[Column::new("URL", |o| o.status.text("url").into()), Column::READY, Column::REASON],
    content: Content::spec::<DomainMappingSpec>(),
    admit,
    ..Kind::USUAL
};

/// Serves a Service under the domain that is this resource's name.
#[derive(Debug, Default, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
pub struct DomainMappingSpec {
    /// A Knative Service, a Route or a core Service, in the same namespace.
    #[serde(rename = "ref")]
    pub reference: Reference,
    pub tls: Option<DomainTls>,
}

#[derive(Debug, Default, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
pub struct DomainTls {
    /// A Secret with tls.crt and tls.key.
    pub secret_name: String,
}

fn admit(object: &mut Object, _: &Context<'_>, report: &mut Report) {
    let (spec, metadata): (DomainMappingSpec, _) = (object.spec_if_valid(), &object.metadata);
    let (name, path) = (&metadata.name, FieldPath::from("spec.ref"));
    let is_domain =
        name.contains('.') && matches!(url::Host::parse(name), Ok(url::Host::Domain(_)));
    if !is_domain || name.ends_with(".cluster.local") {
        report.error(
            "metadata.name".into(),
            "expected a domain such as shop.example.com, outside cluster.local",
        );
    }
    spec.reference.check(&path, report);
    if spec.reference.namespace_or(&metadata.namespace) != metadata.namespace {
        report.error(path.field("namespace"), "must be the DomainMapping's own");
    }
    spec.tls
        .iter()
        .for_each(|tls| check_name(&tls.secret_name, "spec.tls.secretName".into(), report));
}
