//! Requests for small documents, such as tokens and keys.

use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use http::header::{ACCEPT, AUTHORIZATION, CONTENT_TYPE, HOST, USER_AGENT};
use http::{HeaderMap, HeaderValue, Method, Request, StatusCode};
use http_body_util::{BodyExt, Full, Limited};
use leat_platform::http_client;
use tokio::time::timeout;
use url::{Position, Url};

use super::exchange::path_of;
use super::pool::Pool;
use super::{SendError, Transport};

const TIMEOUT: Duration = Duration::from_secs(10);
const MAX_BYTES: usize = 1024 * 1024;

/// Makes requests to one URL. It follows no redirect.
#[derive(Debug)]
pub struct Fetcher {
    pub(super) url: Url,
    pub(super) pool: Arc<Pool>,
}

impl Fetcher {
    pub async fn get(&self) -> Result<(StatusCode, Bytes), String> {
        self.send(Method::GET, HeaderMap::new(), Bytes::new()).await
    }

    pub(super) async fn post_form(
        &self,
        form: String,
        authorization: Option<HeaderValue>,
    ) -> Result<(StatusCode, Bytes), String> {
        let mut headers = HeaderMap::from_iter(authorization.map(|value| (AUTHORIZATION, value)));
        headers.insert(CONTENT_TYPE, HeaderValue::from_static("application/x-www-form-urlencoded"));
        self.send(Method::POST, headers, form.into()).await
    }

    async fn send(
        &self,
        method: Method,
        mut headers: HeaderMap,
        body: Bytes,
    ) -> Result<(StatusCode, Bytes), String> {
        headers.extend(
            self.url[Position::BeforeHost..Position::AfterPort]
                .parse()
                .ok()
                .map(|host| (HOST, host)),
        );
        headers.insert(USER_AGENT, HeaderValue::from_static(http_client::USER_AGENT));
        headers.insert(ACCEPT, HeaderValue::from_static("application/json"));
        let request = || {
            let mut request = Request::new(Full::new(body.clone()));
            *request.method_mut() = method.clone();
            *request.uri_mut() = path_of(&self.url);
            *request.headers_mut() = headers.clone();
            request
        };
        let exchange = async {
            let (answer, _connection) =
                self.pool.send(request).await.map_err(SendError::into_cause)?;
            let (head, body) = answer.into_parts();
            let body = Limited::new(body, MAX_BYTES).collect().await;
            Ok((
                head.status,
                body.map_err(|error| format!("its answer cannot be read: {error}"))?.to_bytes(),
            ))
        };
        timeout(TIMEOUT, exchange)
            .await
            .unwrap_or_else(|_| Err(format!("no answer within {TIMEOUT:?}")))
    }
}
