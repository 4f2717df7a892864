use leat_transform::Expression;
use schemars::JsonSchema;
use serde::Deserialize;

use super::eventing::GROUP;
use crate::fields::Destination;
use crate::schema::Content;
use crate::{Column, Context, FieldPath, Kind, Object, Report, Role};

pub static EVENT_TRANSFORM: Kind = Kind {
    group: GROUP,
    versions: &["v1alpha1"],
    name: "EventTransform",
    plural: "eventtransforms",
    roles: &[Role::Addressable, Role::Endpoint, Role::Processor, Role::Forwards],
    columns: &[Column::URL, Column::SINK, Column::AGE, Column::READY, Column::REASON],
    content: Content::spec::<EventTransformSpec>(),
    admit,
    ..Kind::USUAL
};

/// Reshapes each event that it is sent. The result goes to the sink, or without one is the reply.
#[derive(Debug, Default, Deserialize, JsonSchema)]
#[serde(default)]
pub struct EventTransformSpec {
    pub jsonata: JsonataSpec,
    pub sink: Option<Destination>,
    /// What becomes of the sink's reply. It is passed back as it is unless given.
    pub reply: Option<ReplySpec>,
}

#[derive(Debug, Default, Deserialize, JsonSchema)]
#[serde(default)]
pub struct JsonataSpec {
    /// Its input is the whole event as JSON. An undefined result drops the event.
    pub expression: String,
}

#[derive(Debug, Default, Deserialize, JsonSchema)]
#[serde(default)]
pub struct ReplySpec {
    pub jsonata: Option<JsonataSpec>,
    pub discard: bool,
}

const NO_CODE: &str = "holds only comments; events wait until it has an expression";

impl JsonataSpec {
    /// Of an admitted expression, only one that is nothing but comments gives an error.
    pub fn compile(&self) -> Result<Expression, String> {
        Expression::parse(&self.expression)?.ok_or_else(|| format!("the expression {NO_CODE}"))
    }

    fn check(&self, path: &FieldPath, report: &mut Report) {
        let path = path.field("jsonata").field("expression");
        report.require(path.clone(), self.expression.trim());
        match Expression::parse(&self.expression) {
            Err(why) => report.error(path, why),
            Ok(None) if self.expression.trim().is_empty() => {}
            Ok(None) => report.warn(path, NO_CODE),
            Ok(Some(expression)) => {
                for name in expression.unknown_functions() {
                    let why =
                        "which JSONata does not have; an event that gets there is a dead letter";
                    report.warn(path.clone(), format!("calls ${name}, {why}"));
                }
            }
        }
    }
}

fn admit(object: &mut Object, _: &Context<'_>, report: &mut Report) {
    let (spec, path): (EventTransformSpec, _) = (object.spec_if_valid(), FieldPath::spec());
    spec.jsonata.check(&path, report);
    spec.sink.iter().for_each(|sink| sink.check(path.field("sink"), report));
    let (Some(reply), path) = (spec.reply, path.field("reply")) else { return };
    reply.jsonata.iter().for_each(|jsonata| jsonata.check(&path, report));
    if spec.sink.is_none() {
        report.error(path, "needs spec.sink; without a sink, the result is itself the reply");
    } else if reply.discard && reply.jsonata.is_some() {
        report.error(path, "has both jsonata and discard; remove one");
    }
}
