//! A check over gRPC: `envoy.service.auth.v3.Authorization/Check`.

use std::net::SocketAddr;

use bytes::Bytes;
use culvert_istio_api::ext_authz::{
    Address, AttributeContext, CHECK, CheckRequest, CheckResponse, DeniedHttpResponse,
    HeaderAppendAction, HeaderValueOption, HttpRequest, OkHttpResponse, Peer, Request,
    SocketAddress,
};
use culvert_istio_api::grpc::{Deframer, frame};
use culvert_policy::ext_authz::{Denial, Edit, EditAction, Edits, Outcome, is_reserved};
use http::header::{CONTENT_TYPE, TE};
use http::{HeaderMap, HeaderName, HeaderValue, StatusCode, Version};
use prost::Message;
use tokio::time::Instant;

use crate::check::{Check, DEPTH, REPLY_BYTES};
use crate::connection::{Http2Sender, causes};

/// How much of a provider's `grpc-message` is logged.
const MESSAGE_BYTES: usize = 200;

/// An error means that the connection failed.
pub(crate) async fn call(
    sender: Http2Sender,
    check: &Check,
    deadline: Instant,
) -> Result<Outcome, String> {
    let host = &check.provider.host;
    let uri = match host.contains(':') {
        true => format!("http://[{host}]{CHECK}"),
        false => format!("http://{host}{CHECK}"),
    };
    // Rounded up, so that the provider does not give up first.
    let millis = (deadline - Instant::now()).as_millis() + 1;
    let head = http::Request::post(uri)
        .header(CONTENT_TYPE, "application/grpc")
        .header(TE, "trailers")
        .header("grpc-timeout", format!("{millis}m"))
        .header(DEPTH, u16::from(check.depth()));
    let head = head.body(()).map_err(|error| causes(&error))?;
    let exchange = exchange(sender, head, frame(&request(check)));
    exchange.await.map_err(|error| causes(&error))
}

async fn exchange(
    sender: Http2Sender,
    head: http::Request<()>,
    message: Bytes,
) -> Result<Outcome, h2::Error> {
    let (response, mut upload) = sender.ready().await?.send_request(head, false)?;
    // A provider that has answered already takes no more, and its reply says why.
    let _ = upload.send_data(message, true);
    let (head, mut body) = response.await?.into_parts();
    if head.status != StatusCode::OK {
        return Ok(Outcome::Failed(format!("it answered {}", head.status)));
    }
    let (mut deframer, mut outcome) = (Deframer::new(REPLY_BYTES), None);
    while let Some(mut data) = body.data().await.transpose()? {
        body.flow_control().release_capacity(data.len())?;
        match deframer
            .read(&mut data)
            .map(|message| message.map(read_response))
        {
            Ok(None) => {}
            Ok(Some(allowed @ Outcome::Allowed(_))) if outcome.is_none() && data.is_empty() => {
                outcome = Some(allowed);
            }
            Ok(Some(Outcome::Allowed(_))) => {
                return Ok(Outcome::Unusable("it replied twice".into()));
            }
            // Nothing that follows may turn a denial into a failure.
            Ok(Some(refusal)) => return Ok(refusal),
            Err(error) => return Ok(Outcome::Unusable(error.to_string())),
        }
    }
    let trailers = body.trailers().await?.unwrap_or(head.headers);
    Ok(match (outcome, trailers.get("grpc-status")) {
        (Some(allowed), Some(status)) if status == "0" => allowed,
        _ => failure(&trailers),
    })
}

fn failure(trailers: &HeaderMap) -> Outcome {
    let shown = |name| {
        let value = trailers
            .get(name)
            .map_or(&b"none"[..], HeaderValue::as_bytes);
        value[..value.len().min(MESSAGE_BYTES)].escape_ascii()
    };
    let (status, message) = (shown("grpc-status"), shown("grpc-message"));
    Outcome::Failed(format!(
        "it gave no verdict, with gRPC status {status} and message {message}"
    ))
}

pub(crate) fn request(check: &Check) -> CheckRequest {
    let header = |name| text(check.header(name).unwrap_or_default());
    let fields = check
        .headers()
        .into_iter()
        .map(|(name, value)| (name, text(&value)));
    let pseudo =
        [":authority", ":method", ":path", ":scheme"].map(|it| (it.to_owned(), header(it)));
    let http = HttpRequest {
        id: header("x-request-id"),
        method: header(":method"),
        headers: fields.chain(pseudo).collect(),
        path: header(":path"),
        host: header(":authority"),
        scheme: header(":scheme"),
        protocol: match check.head.version {
            Version::HTTP_2 => "HTTP/2".into(),
            Version::HTTP_10 => "HTTP/1.0".into(),
            _ => "HTTP/1.1".into(),
        },
    };
    CheckRequest {
        attributes: Some(AttributeContext {
            source: Some(peer(check.source, &check.source_principal)),
            destination: Some(peer(check.destination, &check.destination_principal)),
            request: Some(Request {
                time: Some(check.time.into()),
                http: Some(http),
            }),
        }),
    }
}

fn peer(address: SocketAddr, principal: &Option<String>) -> Peer {
    let socket_address = Some(SocketAddress {
        address: address.ip().to_string(),
        port_value: address.port().into(),
    });
    Peer {
        address: Some(Address { socket_address }),
        principal: principal.clone().unwrap_or_default(),
    }
}

/// A provider fails on a string that is not UTF-8, which under `failOpen` would let its sender in.
/// So each such byte becomes `!`, as in Envoy.
fn text(bytes: &[u8]) -> String {
    let mut text = String::with_capacity(bytes.len());
    for chunk in bytes.utf8_chunks() {
        text.push_str(chunk.valid());
        text.extend(chunk.invalid().iter().map(|_| '!'));
    }
    text
}

/// What an encoded `CheckResponse` means.
pub fn read_response(message: Bytes) -> Outcome {
    let Ok(response) = CheckResponse::decode(message) else {
        return Outcome::Unusable("its reply is not a CheckResponse".into());
    };
    match response.status.unwrap_or_default().code {
        0 => edits(response.ok_response.unwrap_or_default())
            .map_or_else(|why| Outcome::Unusable(why.into()), Outcome::Allowed),
        code if response.error_response.is_some() => {
            Outcome::Failed(format!("it reported an error, with code {code}"))
        }
        _ => Outcome::Denied(denial(response.denied_response.unwrap_or_default())),
    }
}

fn edits(ok: OkHttpResponse) -> Result<Edits, &'static str> {
    // The provider may rely on such a change, so the request cannot go on without it.
    if !ok.query_parameters_to_set.is_empty() || !ok.query_parameters_to_remove.is_empty() {
        return Err("it wants the query changed, which is not supported");
    }
    let read = |options: &[HeaderValueOption], action: fn(&HeaderValueOption) -> EditAction| {
        let is_pseudo =
            |it: &HeaderValueOption| it.header.iter().any(|it| it.key.starts_with(b":"));
        let edits = options.iter().filter(|it| !is_pseudo(it)).map(|option| {
            let ((name, value), action) = (header(option)?, action(option));
            Some(Edit {
                name,
                value,
                action,
            })
        });
        (edits.collect::<Option<Vec<_>>>()).ok_or("its reply has a header that is not valid")
    };
    let mut request = read(&ok.headers, |option| match option.append {
        Some(true) => EditAction::Append,
        _ => EditAction::Set,
    })?;
    request.extend(
        ok.headers_to_remove
            .iter()
            .filter_map(|name| Edit::removal(name)),
    );
    let response = read(&ok.response_headers_to_add, |option| {
        match (option.append, option.append_action()) {
            (Some(true), _) | (None, HeaderAppendAction::AppendIfExistsOrAdd) => EditAction::Append,
            (Some(false), _) | (None, HeaderAppendAction::OverwriteIfExistsOrAdd) => {
                EditAction::Set
            }
            (None, HeaderAppendAction::AddIfAbsent) => EditAction::AddIfAbsent,
            (None, HeaderAppendAction::OverwriteIfExists) => EditAction::SetIfPresent,
        }
    })?;
    Ok(Edits { request, response })
}

/// A denial stands whatever else is wrong with it.
fn denial(denied: DeniedHttpResponse) -> Denial {
    let status = denied.status.and_then(|it| u16::try_from(it.code).ok());
    let status = status
        .filter(|it| (200..600).contains(it))
        .and_then(|it| it.try_into().ok());
    let headers = denied.headers.iter().filter_map(header);
    Denial {
        status: status.unwrap_or(StatusCode::FORBIDDEN),
        headers: headers
            .filter(|(name, _)| !is_reserved(name.as_ref()))
            .collect(),
        body: denied.body,
    }
}

fn header(option: &HeaderValueOption) -> Option<(HeaderName, HeaderValue)> {
    let header = option.header.as_ref()?;
    let value = if header.value.is_empty() {
        &header.raw_value
    } else {
        &header.value
    };
    // HTTP/2 forbids white space around a value.
    let value = HeaderValue::from_bytes(value.trim_ascii()).ok()?;
    Some((HeaderName::from_bytes(&header.key).ok()?, value))
}
