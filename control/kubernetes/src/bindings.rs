//! Patches the subjects of a SinkBinding. Without a webhook, a subject gets its variables just after it is created.

use leat_plan::kubernetes::{Variables, bind};
use leat_resources::kinds::foreign::Item;
use leat_resources::kinds::sources::Subject;
use serde::Deserialize;
use serde_json::Value;

use crate::api::{Api, ApiError};
use crate::collection::{Collection, annotate, meta};
use crate::summaries::{BOUND_BY, item_of};

/// Where the kinds that make pods have their spec.
const POD_SPECS: [&str; 2] = ["/spec/template/spec", "/spec/jobTemplate/spec/template/spec"];

/// `binding` is the SinkBinding's document.
pub(crate) async fn unbind(api: &Api, binding: &Value) -> Result<(), ApiError> {
    patch_subjects(api, binding, None).await
}

pub(crate) async fn patch_subjects(
    api: &Api,
    binding: &Value,
    variables: Option<&Variables>,
) -> Result<(), ApiError> {
    let (subject, name) = (
        Subject::deserialize(&binding["spec"]["subject"]).unwrap_or_default(),
        meta(binding, "name"),
    );
    let (collection, _) =
        api.discover(&subject.type_name.api_version, &subject.type_name.kind).await?;
    let collection = collection.within(Some(meta(binding, "namespace"))).metadata();
    let (mut pages, mut first_error) = (api.pages(&collection), None);
    while let Some(page) = pages.next().await? {
        for item in page.iter().map(item_of) {
            let is_selected = subject
                .selector
                .as_ref()
                .map_or(subject.name == item.name, |selector| selector.matches(&item.labels));
            let variables = variables.filter(|_| is_selected);
            if variables.is_some() || item.binding == name {
                first_error =
                    first_error.or(patch(api, &collection, &item, name, variables).await.err());
            }
        }
    }
    first_error.map_or(Ok(()), Err)
}

async fn patch(
    api: &Api,
    collection: &Collection,
    subject: &Item,
    binding: &str,
    variables: Option<&Variables>,
) -> Result<(), ApiError> {
    let refused =
        |why: String| ApiError::Status { code: 422, message: format!("{} {why}", subject.name) };
    // Two bindings would undo each other's patch without end.
    if ![binding, ""].contains(&&*subject.binding) {
        return Err(refused(format!(
            "is bound by the SinkBinding {}; delete one of the two",
            subject.binding
        )));
    }
    let change = |document: &mut Value| {
        let pointer = POD_SPECS.into_iter().find(|pointer| document.pointer(pointer).is_some());
        let pod = pointer
            .and_then(|pointer| document.pointer_mut(pointer))
            .ok_or_else(|| refused("has no template for pods".into()))?;
        bind(pod, variables.unwrap_or(&Vec::new()));
        annotate(document, BOUND_BY, variables.map(|_| binding));
        Ok(())
    };
    api.update(&collection.path_of(&subject.name), change).await.map(drop)
}
