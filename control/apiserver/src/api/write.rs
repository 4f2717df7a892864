//! Create, replace, patch and delete.

use axum::Json;
use axum::http::header::WARNING;
use axum::http::{HeaderValue, Method, StatusCode};
use axum::response::{IntoResponse, Response};
use leat_event::Printable;
use leat_resources::Kind;
use leat_resources::kinds::POD;
use leat_resources::kinds::absent::ABSENT;
use serde_json::{Value, json};

use super::body::Body;
use super::logs::owner_of;
use super::patch::{self, APPLY};
use super::request::{installed, scale_of};
use super::{Api, ApiError, ResourceRequest};
use crate::store::{Applier, Expect, StoreError, Transaction, Written};

const MAX_WARNINGS: usize = 20;

pub(super) async fn serve(
    api: &Api,
    method: &Method,
    request: ResourceRequest,
    body: Body,
) -> Result<Response, ApiError> {
    let not_allowed =
        |why: &str| Err(ApiError::new(StatusCode::METHOD_NOT_ALLOWED, "MethodNotAllowed", why));
    if ABSENT.contains(&request.kind) {
        return not_allowed(&format!(
            "Leat has no {}; remove it from the manifests",
            request.kind.name
        ));
    }
    if request.is_for_scale() && matches!(*method, Method::PUT | Method::PATCH) {
        return scale(api, request, body).await;
    }
    if request.subresource.is_some() || (request.kind.is_transient && method != Method::DELETE) {
        return not_allowed("only the server writes statuses, Events and Pods");
    }
    let mut document = body.parse().await?;
    match (method, request.name.clone()) {
        (&Method::POST, None) => {
            identify(&mut document, &request)?;
            let key = request.key(document["metadata"]["name"].as_str().unwrap_or_default());
            commit(api, request, move |transaction| {
                Ok(transaction.put(&key, document, Expect::New)?)
            })
            .await
        }
        (&Method::PUT, Some(name)) => {
            identify(&mut document, &request)?;
            let key = request.key(&name);
            commit(api, request, move |transaction| {
                let expect =
                    if installed(&key).is_some() { Expect::Either } else { Expect::Existing };
                Ok(transaction.put(&key, document, expect)?)
            })
            .await
        }
        (&Method::PATCH, Some(name)) if body.media_type == APPLY => {
            identify(&mut document, &request)?;
            let (key, manager) = (request.key(&name), request.options.field_manager.clone());
            commit(api, request, move |transaction| {
                Ok(transaction.apply(&key, document, Applier::Client(&manager))?)
            })
            .await
        }
        (&Method::PATCH, Some(name)) => {
            let key = request.key(&name);
            let apply_patch = move |transaction: &mut Transaction<'_>| {
                if let Some(empty) = installed(&key).filter(|_| transaction.get(&key).is_none()) {
                    transaction.put(&key, empty.to_json(), Expect::New)?;
                }
                let mut live = transaction.require(&key)?.to_json();
                patch::apply(&mut live, &body.media_type, document)?;
                Ok(transaction.put_patched(&key, live)?)
            };
            commit(api, request, apply_patch).await
        }
        (&Method::DELETE, Some(name)) => delete(api, &request, &name, document).await,
        _ => not_allowed("the server does not allow this method on the requested resource"),
    }
}

async fn scale(api: &Api, request: ResourceRequest, body: Body) -> Result<Response, ApiError> {
    let (key, mut given) =
        (request.key(request.name.as_deref().unwrap_or_default()), body.parse().await?);
    let write = move |transaction: &mut Transaction<'_>| {
        let deployment = transaction.require(&key)?;
        if body.media_type.contains("patch") {
            let patch = std::mem::replace(&mut given, scale_of(&deployment));
            patch::apply(&mut given, &body.media_type, patch)?;
        }
        let mut document = deployment.to_json();
        document["spec"]["replicas"] = given.pointer("/spec/replicas").cloned().unwrap_or(0.into());
        document["metadata"]["resourceVersion"] = given["metadata"]["resourceVersion"].clone();
        Ok(transaction.put(&key, document, Expect::Existing)?)
    };
    commit(api, request, write).await
}

/// Checks that the document is of the path's kind, and fills in what the path or server supplies.
fn identify(document: &mut Value, request: &ResourceRequest) -> Result<(), ApiError> {
    let kind = request.kind;
    let claimed = document["apiVersion"].as_str().zip(document["kind"].as_str());
    if claimed.is_some_and(|(api_version, name)| Kind::find(api_version, name) != Some(kind)) {
        return Err(ApiError::bad_request(format!(
            "the body is no {} of {}",
            kind.name, request.api_version
        )));
    }
    let metadata = document.get_mut("metadata").and_then(Value::as_object_mut);
    let metadata = metadata.ok_or_else(|| ApiError::bad_request("the body has no metadata"))?;
    let generated =
        metadata.get("generateName").and_then(Value::as_str).filter(|prefix| !prefix.is_empty());
    let suffix = || std::iter::repeat_with(fastrand::lowercase).take(5).collect::<String>();
    let name = request.name.clone().or(generated.map(|prefix| format!("{prefix}{}", suffix())));
    for (field, supplied) in [("name", name), ("namespace", request.namespace.clone())] {
        if metadata.get(field).is_none_or(|given| given.is_null() || given == "") {
            metadata.insert(field.to_owned(), supplied.into());
        }
    }
    Ok(())
}

async fn commit(
    api: &Api,
    request: ResourceRequest,
    write: impl FnOnce(&mut Transaction<'_>) -> Result<Written, ApiError> + Send + 'static,
) -> Result<Response, ApiError> {
    let (dry_run, strict) =
        (!request.options.dry_run.is_empty(), request.options.field_validation == "Strict");
    let transact = move |transaction: &mut Transaction<'_>| {
        transaction.strict = strict;
        let written = write(transaction)?;
        let mut object = leat_resources::Object::clone(&written.object);
        if dry_run {
            transaction.roll_back();
            // A dry run reports the stored resourceVersion, since a new one would show up in every
            // `kubectl diff`.
            let held =
                transaction.get(&object.key()).map(|held| held.metadata.resource_version.clone());
            object.metadata.resource_version = held.unwrap_or_default();
        }
        Ok::<_, ApiError>((object, written))
    };
    let (object, written) = api.store.write(transact).await?;
    let code = if written.created { StatusCode::CREATED } else { StatusCode::OK };
    let warnings = written.report.problems.iter().map(ToString::to_string);
    Ok(respond(code, request.show(&object), warnings))
}

async fn delete(
    api: &Api,
    request: &ResourceRequest,
    name: &str,
    options: Value,
) -> Result<Response, ApiError> {
    let key = request.key(name);
    let dry_run = !request.options.dry_run.is_empty() || options["dryRun"].get(0).is_some();
    let orphan =
        request.options.propagation_policy == "Orphan" || options["propagationPolicy"] == "Orphan";
    let run = |dry_run: bool| {
        let (key, preconditions) = (key.clone(), options["preconditions"].clone());
        api.store.write(move |transaction| {
            let object = transaction.require(&key)?;
            let fails = |field: &str, held: &str| {
                preconditions[field].as_str().is_some_and(|given| given != held)
            };
            if fails("uid", &object.metadata.uid)
                || fails("resourceVersion", &object.metadata.resource_version)
            {
                return Err(StoreError::Conflict(key));
            }
            let gone = transaction.delete(&key, orphan)?;
            if dry_run {
                transaction.roll_back();
            }
            Ok((object, gone))
        })
    };
    // A dry run comes first to count the backlog, which starts to be discarded as soon as the
    // deletion is stored.
    let (mut object, to_delete) = run(true).await?;
    let backlog = api.operations.undelivered(&to_delete).await;
    let warning = (backlog.events > 0 || backlog.is_estimate).then(|| {
        let count = match (backlog.is_estimate, backlog.events) {
            (true, 0) => "an unknown number of".to_owned(),
            (true, events) => format!("about {events}"),
            (false, events) => events.to_string(),
        };
        format!("deleting {key} discards {count} undelivered event(s)")
    });
    if !dry_run && key.kind == &POD {
        // The instance is replaced, and its Pod stays listed while it drains.
        let workload = owner_of(&object).and_then(|owner| api.serving.workload(&owner.to_string()));
        workload.inspect(|workload| workload.replace(name));
    } else if !dry_run {
        object = run(false).await?.0;
        warning.iter().for_each(|warning| tracing::warn!("{warning}"));
    }
    let details = json!({
        "name": name,
        "group": key.kind.group,
        "kind": key.kind.plural,
        "uid": object.metadata.uid,
    });
    let status = json!({
        "kind": "Status",
        "apiVersion": "v1",
        "metadata": {},
        "status": "Success",
        "details": details,
    });
    Ok(respond(StatusCode::OK, status, warning))
}

fn respond(code: StatusCode, body: Value, warnings: impl IntoIterator<Item = String>) -> Response {
    let mut response = (code, Json(body)).into_response();
    for warning in warnings.into_iter().take(MAX_WARNINGS) {
        let text = format!("{:.500}", Printable(&warning).to_string())
            .replace('\\', "\\\\")
            .replace('"', "\\\"");
        if let Ok(value) = HeaderValue::from_bytes(format!("299 - \"{text}\"").as_bytes()) {
            response.headers_mut().append(WARNING, value);
        }
    }
    response
}
