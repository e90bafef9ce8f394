//! `fetch/URL` and `fetch2/?url=URL`: the server calls a URL, and passes the reply on.

use anyhow::Context;
use bytes::Bytes;
use http::header::CONTENT_TYPE;
use http::{HeaderValue, Method};

use super::params::Params;
use crate::cli::{TlsFlags, value};
use crate::server::http::{Request, Response, whole};
use crate::server::upstream::{self, Upstream};
use crate::server::url::parse_url;
use crate::server::{echo_params, guard};

/// `params` may hold `payload`, `X`, `H`, `timeout` and `https-insecure`. As in Fortio, only
/// `fetch2` obeys `HTTP_PROXY`, and sends the caller's headers along for tracing demonstrations.
pub(super) async fn fetch(
    url: &str,
    params: &Params,
    is_fetch2: bool,
    request: &Request,
    tls: &TlsFlags,
) -> anyhow::Result<Response> {
    let url = parse_url(url)?;
    let payload = Bytes::copy_from_slice(params.get("payload").unwrap_or_default().as_bytes());
    let method = match params.get("X") {
        Some(method) => method.parse()?,
        None if payload.is_empty() => Method::GET,
        None => Method::POST,
    };
    let target = url.path_and_query().map_or("/", |target| target.as_str());
    let mut outgoing = http::Request::builder()
        .method(method)
        .uri(target)
        .body(payload)?;
    let headers = outgoing.headers_mut();
    if is_fetch2 {
        *headers = upstream::end_to_end(&request.head.headers);
    }
    for text in params.all("H") {
        let (name, value) =
            echo_params::header(text).with_context(|| format!("H={text:?} is not a header"))?;
        headers.append(name, value);
    }
    if params.get("payload").is_some() {
        headers
            .entry(CONTENT_TYPE)
            .or_insert(HeaderValue::from_static("application/octet-stream"));
    }
    let timeout = params
        .get("timeout")
        .map(value::long_duration)
        .transpose()
        .context("bad timeout")?;
    let timeout = timeout
        .filter(|timeout| !timeout.is_zero())
        .unwrap_or(upstream::DEFAULT_TIMEOUT);

    let tls = TlsFlags {
        insecure: tls.insecure || params.is_on("https-insecure")?,
        ..tls.clone()
    };
    let origin = Upstream::new(url, &tls)?;
    let origin = if is_fetch2 { origin.proxied()? } else { origin };
    let reply = origin
        .call(outgoing, request.peer, timeout)
        .await
        .with_context(|| format!("Error for {}", origin.url))?;
    let (head, body) = reply.into_parts();
    let mut response = Response::new(whole(body));
    *response.status_mut() = head.status;
    *response.headers_mut() = upstream::end_to_end(&head.headers);
    guard::sandbox(request, response.headers_mut());
    Ok(response)
}
