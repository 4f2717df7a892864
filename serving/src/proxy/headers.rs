//! Rewrites the headers of the requests and responses that pass through the proxy.

use http::header::{
    CONNECTION, CONTENT_LENGTH, COOKIE, FORWARDED, HOST, MAX_FORWARDS, TE, TRANSFER_ENCODING,
    UPGRADE, VIA,
};
use http::request::Parts;
use http::{HeaderMap, HeaderName, HeaderValue, Method, Uri, Version};
use leat_platform::http_server::Peer;

const FORWARDED_FOR: HeaderName = HeaderName::from_static("x-forwarded-for");
const FORWARDED_PROTO: HeaderName = HeaderName::from_static("x-forwarded-proto");

/// Converts a request to HTTP/1.1's form, and returns whether it asks for a protocol upgrade.
pub(super) fn prepare_request(head: &mut Parts, peer: &Peer) -> bool {
    if let Some(authority) = head.uri.authority() {
        head.headers.extend(HeaderValue::from_str(authority.as_str()).map(|host| (HOST, host)));
        head.uri = head.uri.path_and_query().cloned().map(Uri::from).unwrap_or_default();
    }
    let version = std::mem::replace(&mut head.version, Version::HTTP_11);
    if version == Version::HTTP_2 {
        join(&mut head.headers, COOKIE, b"; ", None);
    }
    // Some clients offer h2c with every request, and go on in HTTP/1.1 when it is not taken up.
    let upgrade = head.headers.get(UPGRADE).filter(|protocol| *protocol != "h2c").cloned();
    let upgrade = upgrade.filter(|_| {
        version == Version::HTTP_11
            && connection_options(&head.headers).any(|name| name.eq_ignore_ascii_case(b"upgrade"))
    });
    drop_hop_by_hop(&mut head.headers);
    let via = match version {
        Version::HTTP_10 => "1.0 leat",
        Version::HTTP_2 => "2 leat",
        _ => "1.1 leat",
    };
    head.headers.append(VIA, HeaderValue::from_static(via));
    forward(&mut head.headers, peer);
    let Some(protocol) = upgrade else { return false };
    head.headers.extend([(CONNECTION, HeaderValue::from_static("upgrade")), (UPGRADE, protocol)]);
    true
}

/// Removes the hop-by-hop headers, and those that only Knative's own proxies may set.
pub(super) fn drop_hop_by_hop(headers: &mut HeaderMap) {
    let is_dropped = |name: &HeaderName| match name.as_str() {
        "connection" | "keep-alive" | "proxy-connection" | "upgrade" | "http2-settings" => true,
        "proxy-authorization" | "proxy-authenticate" => true,
        "knative-serving-revision" | "knative-serving-namespace" => true,
        // gRPC needs `TE: trailers`.
        "te" => headers[TE] != "trailers",
        _ => name == TRANSFER_ENCODING,
    };
    // One pass over a message's few headers costs less than a look-up for each name to drop.
    let mut dropped: Vec<_> = headers.keys().filter(|name| is_dropped(name)).cloned().collect();
    if dropped.contains(&CONNECTION) {
        let listed =
            connection_options(headers).filter(|name| !name.eq_ignore_ascii_case(b"keep-alive"));
        dropped.extend(
            listed
                .filter_map(|name| HeaderName::from_bytes(name).ok())
                .filter(|name| name != HOST && name != TE),
        );
    }
    // The transfer coding has framed the body, so a length beside it may be wrong.
    if dropped.contains(&TRANSFER_ENCODING) {
        dropped.push(CONTENT_LENGTH);
    }
    for name in dropped {
        headers.remove(name);
    }
}

fn connection_options(headers: &HeaderMap) -> impl Iterator<Item = &[u8]> {
    let lists = headers.get_all(CONNECTION).iter();
    lists.flat_map(|list| list.as_bytes().split(|byte| *byte == b',')).map(<[u8]>::trim_ascii)
}

/// Counts this hop against `Max-Forwards`, and returns whether the request may go on.
pub(super) fn may_forward(head: &mut Parts) -> bool {
    if !matches!(head.method, Method::OPTIONS | Method::TRACE) {
        return true;
    }
    match head.headers.get(MAX_FORWARDS).and_then(|value| value.to_str().ok()?.parse::<u64>().ok())
    {
        Some(0) => return false,
        Some(left) => drop(head.headers.insert(MAX_FORWARDS, (left - 1).into())),
        None => {}
    }
    true
}

fn forward(headers: &mut HeaderMap, peer: &Peer) {
    headers.reserve(3);
    let usual = HeaderValue::from_static(if peer.is_secure { "https" } else { "http" });
    let protocol = headers.entry(FORWARDED_PROTO).or_insert(usual).clone();
    let earlier = headers.contains_key(FORWARDED_FOR);
    if earlier {
        join(headers, FORWARDED_FOR, b", ", Some(&peer.ip));
    } else {
        headers.insert(FORWARDED_FOR, peer.ip.clone());
    }
    let mut text = Vec::with_capacity(96);
    let is_forwarded = headers.contains_key(FORWARDED);
    let callers = if earlier && !is_forwarded { &headers[FORWARDED_FOR] } else { &peer.ip };
    for caller in callers.as_bytes().split(|byte| *byte == b',').map(<[u8]>::trim_ascii) {
        let is_first = text.is_empty();
        let is_bare_ipv6 =
            caller.iter().filter(|byte| **byte == b':').count() > 1 && !caller.starts_with(b"[");
        let bracketed = is_bare_ipv6.then(|| [b"[", caller, b"]"].concat());
        parameter(
            &mut text,
            if is_first { "for" } else { ", for" },
            bracketed.as_deref().unwrap_or(caller),
        );
        if is_first {
            parameter(&mut text, ";host", headers.get(HOST).map_or(&[][..], HeaderValue::as_bytes));
            parameter(&mut text, ";proto", protocol.as_bytes());
        }
    }
    if let Ok(value) = HeaderValue::from_maybe_shared(bytes::Bytes::from(text)) {
        headers.append(FORWARDED, value);
    }
}

/// Appends a parameter of `Forwarded`. RFC 7239 requires quotes unless the value is a token.
fn parameter(text: &mut Vec<u8>, name: &str, value: &[u8]) {
    text.extend_from_slice(name.as_bytes());
    text.push(b'=');
    if !value.is_empty()
        && value.iter().all(|byte| byte.is_ascii_alphanumeric() || b".-_".contains(byte))
    {
        return text.extend_from_slice(value);
    }
    text.push(b'"');
    text.extend(value.iter().filter(|byte| !b"\"\\".contains(byte)));
    text.push(b'"');
}

fn join(headers: &mut HeaderMap, name: HeaderName, separator: &[u8], last: Option<&HeaderValue>) {
    let values: Vec<_> =
        headers.get_all(&name).iter().chain(last).map(HeaderValue::as_bytes).collect();
    if values.len() > 1
        && let Ok(joined) = HeaderValue::from_bytes(&values.join(separator))
    {
        headers.insert(name, joined);
    }
}
