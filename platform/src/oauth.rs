//! The messages of OAuth 2.0's client credentials grant (RFC 6749, section 4.4).

use std::time::Duration;

use axum::http::StatusCode;
use serde_json::Value;
use url::form_urlencoded;

/// The lifetime in seconds of a token that does not state one, and the longest that is believed.
const USUAL_LIFETIME: u64 = 300;
const LONGEST_LIFETIME: u64 = 24 * 3600;

/// The body of a token request, with those of the `fields` that have a value.
pub fn request_form(fields: &[(&str, Option<&str>)]) -> String {
    let given = fields.iter().filter_map(|(name, value)| Some((*name, (*value)?)));
    form_urlencoded::Serializer::new(String::new())
        .append_pair("grant_type", "client_credentials")
        .extend_pairs(given)
        .finish()
}

/// Returns the token and its lifetime. The error does not quote the body, which may hold a token.
pub fn read_answer(status: StatusCode, body: &[u8]) -> Result<(String, Duration), String> {
    let answer: Value = serde_json::from_slice(body).unwrap_or_default();
    let Some(token) = answer["access_token"].as_str().filter(|_| status.is_success()) else {
        let code = answer["error"].as_str().unwrap_or("no access_token");
        return Err(format!("it answered {status} ({code:.60}); check the Secret"));
    };
    // Microsoft's older endpoint sends the number as a string.
    let seconds =
        answer["expires_in"].as_u64().or_else(|| answer["expires_in"].as_str()?.parse().ok());
    let seconds = seconds.unwrap_or(USUAL_LIFETIME).clamp(2, LONGEST_LIFETIME);
    Ok((token.to_owned(), Duration::from_secs(seconds)))
}
