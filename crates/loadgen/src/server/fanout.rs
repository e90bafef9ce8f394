//! The HTTP fan-out of `-M`: one request goes to several servers, and their bodies are joined.

use bytes::Bytes;
use futures_util::future::join_all;
use http::header::ACCEPT_ENCODING;
use http::{HeaderMap, StatusCode, Uri};

use super::flags::Fanout;
use super::guard;
use super::http::{Handler, HttpError, MAX_BODY, Request, Response, read_body, whole};
use super::upstream::{self, Upstream};
use crate::cli::Flags;

/// A request that has passed this many fan-outs is taken to be going round in a circle.
const MAX_HOPS: usize = 8;
const TARGET_NUMBER: &str = "x-fortio-multi-id";

pub(super) struct FanoutHandler {
    targets: Vec<Upstream>,
    mirror: bool,
    serial: bool,
}

impl FanoutHandler {
    pub(super) fn new(fanout: &Fanout, flags: &Flags) -> anyhow::Result<Self> {
        let targets = fanout
            .urls
            .iter()
            .map(|url| Upstream::new(url.clone(), &flags.tls)?.proxied());
        Ok(Self {
            targets: targets.collect::<Result<_, _>>()?,
            mirror: flags.server.multi_mirror_origin,
            serial: flags.server.multi_serial_mode,
        })
    }

    /// The status and body from one target, or 503 and what went wrong.
    async fn call(&self, index: usize, request: &Request, body: &Bytes) -> (StatusCode, Bytes) {
        let target = &self.targets[index];
        let call = async {
            let mut outgoing = self.outgoing(&target.url, request, body)?;
            outgoing
                .headers_mut()
                .append(TARGET_NUMBER, (index + 1).into());
            target
                .call(outgoing, request.peer, upstream::DEFAULT_TIMEOUT)
                .await
        };
        match call.await {
            Ok(response) => (response.status(), response.into_body()),
            Err(error) => {
                log!(Warning, "-M cannot call {}: {error:#}", target.url);
                (
                    StatusCode::SERVICE_UNAVAILABLE,
                    format!("Error for {}: {error:#}\n", target.url).into(),
                )
            }
        }
    }

    fn outgoing(
        &self,
        url: &Uri,
        request: &Request,
        body: &Bytes,
    ) -> http::Result<http::Request<Bytes>> {
        let base = url.path_and_query().map_or("/", |target| target.as_str());
        let (builder, body, headers) = if self.mirror {
            let mut headers = upstream::end_to_end(&request.head.headers);
            // Only the bodies come back, so they must be plain.
            headers.remove(ACCEPT_ENCODING);
            let target = format!("{}{}", base.trim_end_matches('/'), request.target());
            (
                http::Request::builder()
                    .method(&request.head.method)
                    .uri(target),
                body.clone(),
                headers,
            )
        } else {
            (
                http::Request::get(base),
                Bytes::new(),
                tracing_headers(&request.head.headers),
            )
        };
        let mut outgoing = builder.body(body)?;
        *outgoing.headers_mut() = headers;
        Ok(outgoing)
    }
}

impl Handler for FanoutHandler {
    async fn handle(&self, mut request: Request) -> Result<Response, HttpError> {
        if request.head.headers.get_all(TARGET_NUMBER).iter().count() >= MAX_HOPS {
            return Err(HttpError(
                StatusCode::LOOP_DETECTED,
                "the URLs of -M lead back to it".into(),
            ));
        }
        let body = read_body(&mut request.body, MAX_BODY).await?;
        let mut replies = Vec::new();
        if self.serial {
            for index in 0..self.targets.len() {
                replies.push(self.call(index, &request, &body).await);
            }
        } else {
            replies =
                join_all((0..self.targets.len()).map(|index| self.call(index, &request, &body)))
                    .await;
        }
        let (statuses, bodies): (Vec<_>, Vec<_>) = replies.into_iter().unzip();
        let mut response = Response::new(whole(bodies.concat()));
        *response.status_mut() = statuses
            .into_iter()
            .find(|status| *status != StatusCode::OK)
            .unwrap_or_default();
        guard::sandbox(&request, response.headers_mut());
        Ok(response)
    }
}

fn tracing_headers(headers: &HeaderMap) -> HeaderMap {
    let traces = |name: &str| {
        name.starts_with("x-b3-")
            || [
                "b3",
                "traceparent",
                "tracestate",
                "x-request-id",
                TARGET_NUMBER,
            ]
            .contains(&name)
    };
    headers
        .iter()
        .filter(|(name, _)| traces(name.as_str()))
        .map(|(name, value)| (name.clone(), value.clone()))
        .collect()
}
