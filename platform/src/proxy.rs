//! Chooses the proxy for a URL from `HTTP_PROXY`, `HTTPS_PROXY` and `NO_PROXY`, as Go does.

use axum::http::Uri;
pub use hyper_util::client::proxy::matcher::Intercept;
use hyper_util::client::proxy::matcher::Matcher;
use url::{Host, Position, Url};

/// The message does not quote the value, which may hold a password.
#[derive(Debug, Clone, thiserror::Error)]
#[error("{0} is not the URL of an http, https or socks5 proxy; correct it and start Leat again")]
pub struct InvalidProxy(&'static str);

pub fn for_url(url: &Url) -> Result<Option<Intercept>, InvalidProxy> {
    choose(url, |name| {
        let spellings = [name.to_owned(), name.to_lowercase()].into_iter();
        spellings.filter_map(|name| std::env::var(name).ok()).find(|value| !value.trim().is_empty())
    })
}

fn choose(
    url: &Url,
    variable: impl Fn(&str) -> Option<String>,
) -> Result<Option<Intercept>, InvalidProxy> {
    let name = if url.scheme() == "https" { "HTTPS_PROXY" } else { "HTTP_PROXY" };
    let Some(proxy) = variable(name).filter(|_| !is_loopback(url)) else { return Ok(None) };
    let exceptions = variable("NO_PROXY").unwrap_or_default();
    let exceptions: Vec<_> =
        exceptions.split(',').filter_map(|entry| exception(entry.trim(), url)).collect();
    if exceptions.contains(&"*") {
        return Ok(None);
    }
    let origin = format!("{}://{}", url.scheme(), &url[Position::BeforeHost..Position::AfterPort]);
    let origin: Uri = origin.parse().unwrap_or_default();
    let with = |exceptions: &str| {
        Matcher::builder().all(proxy.trim()).no(exceptions).build().intercept(&origin)
    };
    with("")
        .filter(|proxy| proxy.uri().scheme_str().is_some_and(|name| !name.starts_with("socks4")))
        .ok_or(InvalidProxy(name))?;
    Ok(with(&exceptions.join(",")))
}

pub fn is_loopback(url: &Url) -> bool {
    match url.host() {
        Some(Host::Domain(name)) => {
            name.trim_end_matches('.').rsplit('.').next() == Some("localhost")
        }
        Some(Host::Ipv4(ip)) => ip.is_loopback(),
        Some(Host::Ipv6(ip)) => ip.to_canonical().is_loopback(),
        None => false,
    }
}

/// Translates an entry of `NO_PROXY` for hyper-util, which follows curl. In Go an entry may name a
/// port, and one that starts with `.` or `*.` covers only subdomains.
fn exception<'a>(entry: &'a str, url: &Url) -> Option<&'a str> {
    let host = match entry.rsplit_once(':') {
        Some((host, port)) if host.ends_with(']') || !host.contains(':') => {
            (port.parse().ok() == url.port_or_known_default()).then_some(host)?
        }
        _ => entry,
    };
    let host = host.strip_prefix('*').filter(|rest| rest.starts_with('.')).unwrap_or(host);
    let is_parent =
        |domain: &str| url.host_str().is_some_and(|own| own.eq_ignore_ascii_case(domain));
    (!host.strip_prefix('.').is_some_and(is_parent)).then(|| host.trim_matches(['[', ']']))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn is_proxied(url: &str, proxy: &str, exceptions: &str) -> Result<bool, InvalidProxy> {
        let variable = |name: &str| match name {
            "HTTP_PROXY" => Some(proxy.to_owned()),
            "NO_PROXY" => Some(exceptions.to_owned()),
            _ => None,
        };
        choose(&url.parse().unwrap(), variable).map(|proxy| proxy.is_some())
    }

    #[test]
    fn exceptions_mean_what_they_mean_in_go() {
        for (url, exceptions, expected) in [
            ("http://a.example/", "", true),
            ("https://a.example/", "", false),
            ("http://localhost:1/", "", false),
            ("http://127.9.9.9/", "", false),
            ("http://[::1]/", "", false),
            ("http://a.example/", "other, EXAMPLE", false),
            ("http://a.example/", "*.example", false),
            ("http://a.example/", ".a.example", true),
            ("http://a.example/", "a.example:80", false),
            ("http://a.example:81/", "a.example:80", true),
            ("http://192.0.2.1/", "192.0.2.0/24", false),
            ("http://192.0.2.1/", "*", false),
            ("http://[2001:db8::1]:81/", "[2001:db8::1]:81", false),
            ("http://[2001:db8::1]/", "2001:db8::1", false),
        ] {
            assert_eq!(
                is_proxied(url, "proxy:3128", exceptions).unwrap(),
                expected,
                "{url} {exceptions}"
            );
        }
        assert!(is_proxied("http://a.example/", "ftp://proxy", "").is_err());
    }
}
