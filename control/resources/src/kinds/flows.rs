//! `flows.knative.dev`: Sequence and Parallel.

use schemars::JsonSchema;
use serde::Deserialize;

use super::messaging::ChannelTemplate;
use crate::fields::{Delivery, Destination};
use crate::schema::Content;
use crate::{Context, FieldPath, Kind, Object, Report, Role};

const GROUP: &str = "flows.knative.dev";
/// The most steps or branches in a flow. Each has a channel, with threads and files of its own.
const MAX_PARTS: usize = 100;
/// This limit leaves room for the suffixes in the names of the flow's channels and Subscriptions.
const MAX_NAME_LEN: usize = 220;
pub static SEQUENCE: Kind = Kind {
    group: GROUP,
    name: "Sequence",
    plural: "sequences",
    roles: &[Role::Addressable, Role::Ingress, Role::ChoosesBackend, Role::Flow],
    content: Content::spec::<SequenceSpec>(),
    admit: |object, context, report| {
        let SequenceSpec { steps, reply, .. } = object.spec_if_valid();
        let path = admit_flow(object, ("steps", steps.len()), reply.as_ref(), context, report);
        for (index, step) in steps.iter().enumerate() {
            step.destination.check(path.index(index), report);
            Delivery::check(step.delivery.as_ref(), &path.index(index), report);
        }
    },
    ..Kind::USUAL
};

/// Passes an event through steps in order: each step's reply is the next one's event.
#[derive(Debug, Default, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
pub struct SequenceSpec {
    /// A step that does not reply ends the chain.
    pub steps: Vec<Step>,
    pub channel_template: ChannelTemplate,
    /// Where the last step's reply goes.
    pub reply: Option<Destination>,
}

#[derive(Debug, Default, Deserialize, JsonSchema)]
#[serde(default)]
pub struct Step {
    #[serde(flatten)]
    pub destination: Destination,
    pub delivery: Option<Delivery>,
}

pub static PARALLEL: Kind = Kind {
    group: GROUP,
    name: "Parallel",
    plural: "parallels",
    roles: &[Role::Addressable, Role::Ingress, Role::ChoosesBackend, Role::Flow],
    content: Content::spec::<ParallelSpec>(),
    admit: |object, context, report| {
        let ParallelSpec { branches, reply, .. } = object.spec_if_valid();
        let path =
            admit_flow(object, ("branches", branches.len()), reply.as_ref(), context, report);
        for (index, branch) in branches.iter().enumerate() {
            let path = path.index(index);
            Destination::check_optional(branch.filter.as_ref(), path.field("filter"), report);
            branch.subscriber.check(path.field("subscriber"), report);
            Destination::check_optional(branch.reply.as_ref(), path.field("reply"), report);
            Delivery::check(branch.delivery.as_ref(), &path, report);
        }
    },
    ..Kind::USUAL
};

/// Hands an event to every branch.
#[derive(Debug, Default, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
pub struct ParallelSpec {
    pub branches: Vec<Branch>,
    pub channel_template: ChannelTemplate,
    /// Where replies go from branches that do not say.
    pub reply: Option<Destination>,
}

#[derive(Debug, Default, Deserialize, JsonSchema)]
#[serde(default)]
pub struct Branch {
    /// Gets the event first. What it replies goes to the subscriber; no reply skips the branch.
    pub filter: Option<Destination>,
    pub subscriber: Destination,
    pub reply: Option<Destination>,
    /// For the subscriber, not the filter.
    pub delivery: Option<Delivery>,
}

/// Applies the defaults and checks that Sequence and Parallel share. Returns the field path of the
/// steps or branches.
fn admit_flow(
    object: &mut Object,
    (field, count): (&str, usize),
    reply: Option<&Destination>,
    context: &Context<'_>,
    report: &mut Report,
) -> FieldPath {
    let path = FieldPath::spec().field(field);
    ChannelTemplate::admit(object, context, report);
    Destination::check_optional(reply, "spec.reply".into(), report);
    if !(1..=MAX_PARTS).contains(&count) {
        report.error(path.clone(), format!("expected 1 to {MAX_PARTS} {field}, found {count}"));
    }
    if object.metadata.name.len() > MAX_NAME_LEN {
        report.error("metadata.name".into(), format!("may have {MAX_NAME_LEN} characters at most"));
    }
    path
}
