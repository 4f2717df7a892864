use serde::de::DeserializeOwned;
use serde_json::Value;

/// An operation's result, or an error that says what went wrong and what to do next.
pub(crate) type Outcome<T = Value> = Result<T, Box<dyn std::error::Error + Send + Sync>>;

/// Reads an operation's request. An empty one has no fields.
pub(crate) fn parse<T: DeserializeOwned>(request: &[u8]) -> Outcome<T> {
    let json = if request.is_empty() { b"{}" } else { request };
    Ok(serde_json::from_slice(json)
        .map_err(|error| format!("the request is not valid: {error}"))?)
}
