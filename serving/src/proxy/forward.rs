//! Finds a request's route, and forwards the request to one of its instances.

use std::sync::Arc;

use axum::response::{IntoResponse, Response};
use http::header::{HOST, RETRY_AFTER};
use http::{HeaderMap, HeaderName, HeaderValue, Request, StatusCode, Uri, Version};
use http_body_util::Either;
use hyper::body::{Body, Incoming};
use hyper::upgrade::OnUpgrade;
use hyper_util::rt::TokioIo;
use leat_platform::error_chain;
use leat_platform::http_server::Peer;
use leat_platform::tokens::is_same;
use tokio::net::TcpStream;
use tokio::time::{Instant, timeout, timeout_at};

use super::body::Relayed;
use super::{headers, reach};
use crate::tables::INSIDE;
use crate::workload::{Caller, Refusal};
use crate::{Serving, Split, Tags};

const ORIGINAL_HOST: HeaderName = HeaderName::from_static("k-original-host");
const TAG: HeaderName = HeaderName::from_static("knative-serving-tag");
const DEFAULT_ROUTE: HeaderName = HeaderName::from_static("knative-serving-default-route");

impl Serving {
    /// Returns the route that a request is for, if any. A request from a program that Leat runs has
    /// its internal path prefix removed.
    pub fn route_of(&self, request: &mut Request<Incoming>) -> Option<Arc<Split>> {
        if let Some(rest) = request.uri().path().strip_prefix(INSIDE)
            && let Some((secret, rest)) = rest.split_once('/')
            && is_same(&self.tables.secret, secret)
        {
            let (name, path) = rest.split_once('/').unwrap_or((rest, ""));
            let split = self.tables.routes.read().named(name).unwrap_or_default();
            let query = request.uri().query().map(|query| format!("?{query}")).unwrap_or_default();
            let mut parts = request.uri().clone().into_parts();
            parts.path_and_query = format!("/{path}{query}").parse().ok();
            *request.uri_mut() = Uri::from_parts(parts).ok()?;
            return Some(split);
        }
        let host = request
            .uri()
            .host()
            .or_else(|| request.headers().get(HOST)?.to_str().ok()?.split(':').next())?;
        let (host, routes) = (host.trim_end_matches('.'), self.tables.routes.read());
        let has_capitals = || host.bytes().any(|byte| byte.is_ascii_uppercase());
        let mapped =
            (!routes.domains.is_empty()).then(|| routes.domains.get(&host.to_ascii_lowercase()));
        let Some(domain) = mapped.flatten() else {
            return routes
                .at(host)
                .or_else(|| has_capitals().then(|| routes.at(&host.to_ascii_lowercase()))?);
        };
        let original = HeaderValue::from_str(host).ok()?;
        *request.uri_mut() =
            request.uri().path_and_query().cloned().map(Uri::from).unwrap_or_default();
        request.headers_mut().extend([(ORIGINAL_HOST, original), (HOST, domain.host.clone())]);
        Some(routes.named(&domain.entrance).unwrap_or_default())
    }

    /// Forwards a request of a program that Leat runs to an entrance.
    pub async fn forward(
        &self,
        entrance: &str,
        request: Request<Incoming>,
        peer: &Peer,
    ) -> Response {
        let split = self.tables.routes.read().named(entrance).unwrap_or_default();
        split.forward(request, peer).await
    }

    /// Connects to an instance behind an entrance. The connection does not keep the instance from stopping.
    pub async fn dial(&self, entrance: &str) -> Option<TcpStream> {
        let split = self.tables.routes.read().named(entrance)?;
        let first = split.choose()?;
        let (_permit, upstream) =
            timeout(first.timeouts().total, split.permit(first, Caller::Request))
                .await
                .ok()?
                .ok()?;
        upstream.endpoint(split.port).ok()?.dialer.connect().await.ok()
    }
}

impl Split {
    /// Returns the split that the request's tag header chooses, and sets the headers that tell of the choice.
    fn by_tag(&self, headers: &mut HeaderMap) -> &Self {
        let Some(tags) = &self.tags else { return self };
        headers.remove(DEFAULT_ROUTE);
        match tags {
            Tags::Own(tag) => headers.extend(HeaderValue::from_str(tag).map(|tag| (TAG, tag))),
            Tags::Others(all) => match headers.get(TAG).and_then(|tag| all.get(tag.to_str().ok()?))
            {
                Some(split) => return split,
                None => drop(headers.insert(DEFAULT_ROUTE, HeaderValue::from_static("true"))),
            },
        }
        self
    }

    pub async fn forward(&self, mut request: Request<Incoming>, peer: &Peer) -> Response {
        let split = self.by_tag(request.headers_mut());
        let Some(workload) = split.choose() else {
            return refuse(
                StatusCode::SERVICE_UNAVAILABLE,
                "no Revision is ready; see `leat describe`",
            );
        };
        let (mut head, body) = request.into_parts();
        if !headers::may_forward(&mut head) {
            return StatusCode::NO_CONTENT.into_response();
        }
        let caller = headers::prepare_request(&mut head, peer)
            .then(|| head.extensions.remove::<OnUpgrade>());
        let (timeouts, arrived) = (workload.timeouts(), Instant::now());
        let deadline = arrived + timeouts.total;
        // The permit is kept outside the future, so that a timeout can be counted against the
        // instance.
        let mut held = None;
        let exchange = async {
            let (permit, _, connection) =
                held.insert(reach(split, workload, Caller::Request).await.map_err(refused)?);
            let sent = connection.send(Request::from_parts(head, Either::Left(body))).await;
            sent.map_err(|error| {
                // An error on the caller's side, such as an aborted body, is not counted against
                // the instance.
                permit.failed = (!error.is_user()).then_some(true);
                refuse(
                    StatusCode::BAD_GATEWAY,
                    &format!("{} failed: {}", workload.label(), error_chain(&error)),
                )
            })
        };
        let start = timeouts
            .response_start
            .or(timeouts.idle)
            .map_or(deadline, |start| deadline.min(arrived + start));
        let mut response = match timeout_at(start, exchange).await {
            Ok(Ok(response)) => response,
            Ok(Err(refusal)) => return refusal,
            Err(_) => {
                match &mut held {
                    Some((permit, ..)) => permit.failed = Some(true),
                    None => workload.pool.count_error(),
                }
                let message =
                    format!("{} did not answer within {:?}", workload.label(), start - arrived);
                return refuse(StatusCode::GATEWAY_TIMEOUT, &message);
            }
        };
        held.iter_mut()
            .for_each(|(permit, ..)| permit.failed = Some(response.status().is_server_error()));
        if response.status() == StatusCode::SWITCHING_PROTOCOLS
            && let Some(caller) = caller.flatten()
        {
            let tunnel = timeout_at(deadline, tunnel(caller, hyper::upgrade::on(&mut response)));
            tokio::spawn(async move { (tunnel.await.is_ok(), held) });
            return response.map(|_| axum::body::Body::empty());
        }
        headers::drop_hop_by_hop(response.headers_mut());
        *response.version_mut() = Version::HTTP_11;
        response.map(|body| {
            let mut relayed = Relayed { body, held, deadline, idle: timeouts.idle, timer: None };
            if !relayed.is_end_stream() {
                return axum::body::Body::new(relayed);
            }
            relayed.release();
            axum::body::Body::empty()
        })
    }
}

async fn tunnel(caller: OnUpgrade, instance: OnUpgrade) -> Option<(u64, u64)> {
    let (caller, instance) = tokio::try_join!(caller, instance).ok()?;
    tokio::io::copy_bidirectional(&mut TokioIo::new(caller), &mut TokioIo::new(instance)).await.ok()
}

fn refused(refusal: Refusal) -> Response {
    match refusal {
        Refusal::Full => refuse(StatusCode::SERVICE_UNAVAILABLE, "too many requests are waiting"),
        Refusal::Failed(why) => refuse(StatusCode::SERVICE_UNAVAILABLE, &why),
    }
}

fn refuse(status: StatusCode, message: &str) -> Response {
    let retry_after = (status == StatusCode::SERVICE_UNAVAILABLE).then_some([(RETRY_AFTER, "1")]);
    (status, retry_after, format!("{message}\n")).into_response()
}
