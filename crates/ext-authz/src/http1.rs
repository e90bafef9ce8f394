//! A check over HTTP: the request again without its body, to which 200 means yes.

use bytes::Bytes;
use culvert_policy::ext_authz::{
    Denial, Edit, EditAction, Edits, HeaderNames, HttpService, Outcome, Segment, frames,
    is_reserved,
};
use http::header::{CONTENT_ENCODING, CONTENT_LENGTH, HOST, LOCATION, WWW_AUTHENTICATE};
use http::uri::PathAndQuery;
use http::{HeaderMap, HeaderName, Request, Response, response};
use http_body_util::{BodyExt, Empty};
use hyper::body::Incoming;
use percent_encoding::{AsciiSet, CONTROLS, percent_encode};

use crate::check::{Check, DEPTH, REPLY_BYTES};
use crate::connection::{Http1Sender, causes};

/// A provider's list of the headers to take out of the request.
const HEADERS_TO_REMOVE: &str = "x-envoy-auth-headers-to-remove";

/// What callers send in a target, and hyper will not.
const UNSENDABLE: &AsciiSet = &CONTROLS.add(b'"').add(b'#').add(b'<').add(b'>').add(b'`');

pub(crate) fn request(check: &Check, service: &HttpService) -> http::Result<Request<Empty<Bytes>>> {
    let target = [service.path_prefix.as_bytes(), check.head.target()].concat();
    let target = match PathAndQuery::try_from(&*target) {
        Ok(parsed) if parsed.as_str().as_bytes() == target => parsed,
        _ => percent_encode(&target, UNSENDABLE).to_string().try_into()?,
    };
    // A WebSocket is opened with CONNECT in HTTP/2, and with GET in HTTP/1.
    let method = match check.head.method() {
        b"CONNECT" => b"GET",
        method => method,
    };
    let mut request = Request::builder()
        .method(method)
        .uri(target)
        .header(HOST, check.head.host().unwrap_or_default())
        .header(CONTENT_LENGTH, "0")
        .body(Empty::new())?;
    let headers = request.headers_mut();
    for (name, value) in check.headers() {
        let is_shown = name == "authorization" || service.request_headers.contains(name.as_bytes());
        if is_shown && !frames(name.as_bytes()) {
            headers.try_insert(HeaderName::try_from(name)?, value.try_into()?)?;
        }
    }
    for (name, segments) in &service.additional_headers {
        // The provider takes these for the proxy's word, so the caller's own never stands in.
        match expand(segments, check) {
            value if value.is_empty() => headers.remove(name),
            value => headers.try_insert(name, value.try_into()?)?,
        };
    }
    headers.try_insert(DEPTH, u16::from(check.depth()).into())?;
    Ok(request)
}

fn expand(segments: &[Segment], check: &Check) -> Vec<u8> {
    let mut value = Vec::new();
    for segment in segments {
        match segment {
            Segment::Text(text) => value.extend(text.bytes()),
            Segment::Header(names) => {
                value.extend(
                    names
                        .iter()
                        .find_map(|it| check.header(it))
                        .unwrap_or_default(),
                );
            }
            Segment::SourceIp => value.extend(check.source.ip().to_string().bytes()),
            Segment::SourcePrincipal => {
                value.extend(check.source_principal.iter().flat_map(|it| it.bytes()));
            }
        }
    }
    value
}

/// `None` for a reply that cannot be read, and may have been a denial.
pub(crate) async fn call(
    sender: &mut Http1Sender,
    request: Request<Empty<Bytes>>,
) -> Result<Option<Response<Incoming>>, String> {
    sender.ready().await.map_err(|error| causes(&error))?;
    match sender.send_request(request).await {
        Ok(response) => Ok(Some(response)),
        Err(error) if error.is_parse() => Ok(None),
        Err(error) => Err(causes(&error)),
    }
}

/// `None` if it is cut or too large.
pub(crate) async fn read_body(mut body: Incoming) -> Option<Bytes> {
    let mut whole = Vec::new();
    while let Some(frame) = body.frame().await {
        whole.extend(frame.ok()?.into_data().unwrap_or_default());
        if whole.len() > REPLY_BYTES {
            return None;
        }
    }
    Some(whole.into())
}

pub(crate) fn outcome(
    head: response::Parts,
    body: Option<Bytes>,
    service: &HttpService,
) -> Outcome {
    let (status, mut headers) = (head.status, head.headers);
    match status.as_u16() {
        200 => return Outcome::Allowed(edits(&headers, service)),
        201..500 => {}
        500..600 => return Outcome::Failed(format!("it answered {status}")),
        _ => return Outcome::Unusable(format!("it answered {}", status.as_u16())),
    }
    headers.remove(HEADERS_TO_REMOVE);
    if body.is_none() {
        headers.remove(CONTENT_ENCODING);
    }
    let listed = &service.to_downstream_on_deny;
    let passes = |name: &HeaderName| {
        listed.is_empty()
            || listed.contains(name.as_ref())
            || [LOCATION, WWW_AUTHENTICATE].contains(name)
    };
    let passed = (headers.iter()).filter(|(name, _)| passes(name) && !is_reserved(name.as_ref()));
    Outcome::Denied(Denial {
        status,
        headers: passed
            .map(|(name, value)| (name.clone(), value.clone()))
            .collect(),
        body: body.unwrap_or_default(),
    })
}

fn edits(headers: &HeaderMap, service: &HttpService) -> Edits {
    let listed = |names: &HeaderNames, action| {
        let listed = headers
            .iter()
            .filter(|(name, _)| *name != HEADERS_TO_REMOVE && names.contains(name.as_ref()));
        Vec::from_iter(listed.map(|(name, value)| Edit {
            name: name.clone(),
            value: value.clone(),
            action,
        }))
    };
    let mut request = listed(&service.to_upstream_on_allow, EditAction::Set);
    let lists = headers.get_all(HEADERS_TO_REMOVE).into_iter();
    let removed = lists.flat_map(|list| list.as_bytes().split(|&byte| byte == b','));
    request.extend(removed.filter_map(|name| Edit::removal(name.trim_ascii())));
    Edits {
        request,
        response: listed(&service.to_downstream_on_allow, EditAction::Append),
    }
}
