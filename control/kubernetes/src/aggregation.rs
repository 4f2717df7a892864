//! Serves the operations as an aggregated API, so that a user needs only a kubeconfig and RBAC decides what is allowed.
//!
//! ```text
//! POST /apis/<group>/v1[/namespaces/<namespace>]/<inspections|repairs>/<operation>/proxy
//! ```
//!
//! The subresource is named `proxy` because the API server cuts any other request off after a minute.

use std::collections::BTreeMap;
use std::sync::Arc;

use axum::extract::{Request, State};
use axum::response::{IntoResponse, Response};
use axum::{Json, Router};
use http::{Method, StatusCode};
use leat_apiserver::api::{ApiError, Operations, read_operation, run_operation};
use serde_json::value::{RawValue, to_raw_value};
use serde_json::{Value, json};
use tokio_util::sync::CancellationToken;

const GROUP: &str = "operations.leat.dev";
/// The resources that RBAC knows the operations by: those that change nothing, and the others.
const INSPECTIONS: &str = "inspections";
const REPAIRS: &str = "repairs";

struct Server {
    group: String,
    operations: Box<dyn Operations>,
    stop: CancellationToken,
}

/// An installation that serves only some namespaces has a group of its own, named after the namespace that it runs in, so that a cluster
/// can have several.
pub fn operations_group(namespace: Option<&str>) -> String {
    namespace.map_or(GROUP.to_owned(), |namespace| format!("{namespace}.{GROUP}"))
}

pub fn operation_path(
    group: &str,
    namespace: Option<&str>,
    name: &str,
    is_read_only: bool,
) -> String {
    let within = namespace.map(|namespace| format!("/namespaces/{namespace}")).unwrap_or_default();
    format!(
        "/apis/{group}/v1{within}/{}/{name}/proxy",
        if is_read_only { INSPECTIONS } else { REPAIRS }
    )
}

pub fn operations_router(
    group: String,
    operations: Box<dyn Operations>,
    stop: CancellationToken,
) -> Router {
    Router::new().fallback(handle).with_state(Arc::new(Server { group, operations, stop }))
}

async fn handle(State(server): State<Arc<Server>>, request: Request) -> Result<Response, ApiError> {
    let (method, path) = (request.method().clone(), request.uri().path().to_owned());
    let segments = Vec::from_iter(path.split('/').skip(1));
    let (namespace, name) = match (&method, &segments[..]) {
        (&Method::GET, ["apis", group, "v1"]) if *group == server.group => {
            return Ok(Json(resources(group)).into_response());
        }
        (&Method::POST, ["apis", _, "v1", "namespaces", namespace, _, name, "proxy"]) => {
            (Some(*namespace), *name)
        }
        (&Method::POST, ["apis", _, "v1", _, name, "proxy"]) => (None, *name),
        _ => return Err(ApiError::no_such_path()),
    };
    if path != operation_path(&server.group, namespace, name, server.operations.is_read_only(name))
    {
        return Err(ApiError::no_such_path());
    }
    let mut body = read_operation(request, &server.stop).await?;
    if let Some(namespace) = namespace {
        body = confined(&body, namespace)?.into();
    }
    run_operation(&*server.operations, &server.stop, name, body)
}

/// Returns the request, limited to the namespace for which the API server has allowed it.
fn confined(request: &[u8], namespace: &str) -> Result<Vec<u8>, ApiError> {
    let invalid = |error: serde_json::Error| {
        ApiError::bad_request(format!("the request is not a JSON object: {error}"))
    };
    let mut fields: BTreeMap<String, Box<RawValue>> =
        serde_json::from_slice(request).map_err(invalid)?;
    let own = to_raw_value(namespace).map_err(invalid)?;
    if fields
        .insert("namespace".into(), own.clone())
        .is_some_and(|asked| ![own.get(), "null"].contains(&asked.get()))
    {
        return Err(ApiError::new(
            StatusCode::FORBIDDEN,
            "Forbidden",
            format!("this request is allowed only for the namespace {namespace}"),
        ));
    }
    serde_json::to_vec(&fields).map_err(invalid)
}

/// Nothing here can be listed, so kubectl, the garbage collector and the deletion of a namespace leave it alone.
fn resources(group: &str) -> Value {
    let resource = |name: String, kind: &str, verbs: &[&str]| json!({"name": name, "singularName": "", "kind": kind, "namespaced": true, "verbs": verbs});
    let both = |(name, kind): (&str, &str)| {
        [resource(name.into(), kind, &[]), resource(format!("{name}/proxy"), kind, &["create"])]
    };
    let resources = [(INSPECTIONS, "Inspection"), (REPAIRS, "Repair")].map(both).concat();
    json!({"apiVersion": "v1", "kind": "APIResourceList", "groupVersion": format!("{group}/v1"), "resources": resources})
}
