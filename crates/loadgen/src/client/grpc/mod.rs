//! The gRPC client: unary calls, straight on HTTP/2.

mod reflect;

use std::rc::Rc;
use std::sync::{Arc, OnceLock};

use anyhow::Context;
use bytes::Bytes;
use http::{Method, StatusCode};
use prost::Message;

use super::headers::Headers;
use super::http::Channel;
use super::resend::Resends;
use super::{Cause, Failure, Outcome, Reply, Url};
use crate::cli::Flags;
use crate::clock;
use crate::grpc::health::{self, HealthCheckRequest, HealthCheckResponse, ServingStatus};
use crate::grpc::ping::{self, PingMessage};
use crate::grpc::{self, Deframer, Status};

/// The method and its request, shared by all workers.
pub(crate) struct Setup {
    pub(crate) call: Call,
    /// What the user gave, and the user agent.
    pub(crate) metadata: Headers,
    head: http::Request<()>,
    gzip: bool,
    /// Framed. That of a custom method is known only after [`Self::reflect`].
    request: OnceLock<Bytes>,
}

pub(crate) enum Call {
    Ping(PingMessage),
    Health,
    /// `package.Service` and `Method`.
    Custom(String, String),
}

impl Setup {
    pub(super) fn new(
        flags: &Flags,
        url: &Url,
        secure: bool,
        payload: &[u8],
    ) -> anyhow::Result<Self> {
        let options = &flags.grpc;
        let (call, path, request) = if options.ping {
            let message = PingMessage {
                seq: 0,
                ts: clock::unix() as i64,
                payload: as_text(payload),
                delay_nanos: clock::nanos(options.grpc_ping_delay) as i64,
            };
            let request = message.encode_to_vec();
            (Call::Ping(message), ping::PATH.into(), Some(request))
        } else if options.grpc_method.is_empty() {
            let service = options.healthservice.clone();
            let request = HealthCheckRequest { service }.encode_to_vec();
            (Call::Health, health::CHECK_PATH.into(), Some(request))
        } else {
            let name = &options.grpc_method;
            let parts = name.trim_start_matches('/').split_once('/');
            let (service, method) = parts.with_context(|| {
                format!("-grpc-method {name:?} must have the form package.Service/Method")
            })?;
            let path = format!("/{service}/{method}");
            (Call::Custom(service.into(), method.into()), path, None)
        };

        let mut metadata = Headers::fixed(flags, url)?;
        metadata.remove("content-length");
        metadata.remove("content-type");
        let mut headers = metadata.clone();
        headers.set("content-type", grpc::CONTENT_TYPE);
        headers.set("te", "trailers");
        let gzip = options.grpc_compression;
        if gzip {
            headers.set("grpc-encoding", "gzip");
            headers.set("grpc-accept-encoding", "gzip");
        }
        encode_binary(&mut headers);
        let request = request.map(|request| OnceLock::from(grpc::frame(&request, gzip)));
        Ok(Self {
            call,
            metadata,
            head: headers.h2_head(Method::POST, secure, url, path.as_bytes())?,
            gzip,
            request: request.unwrap_or_default(),
        })
    }
}

/// A protobuf string must be UTF-8. As in Fortio, the length is kept by padding with `X`.
fn as_text(payload: &[u8]) -> String {
    let mut text: String = payload.utf8_chunks().map(|chunk| chunk.valid()).collect();
    text.extend(std::iter::repeat_n('X', payload.len() - text.len()));
    text
}

/// The values of metadata whose names end in `-bin` travel in base64.
fn encode_binary(headers: &mut Headers) {
    use base64::Engine;
    for (_, value) in headers
        .0
        .iter_mut()
        .filter(|(name, _)| name.ends_with("-bin"))
    {
        *value = base64::engine::general_purpose::STANDARD_NO_PAD.encode(&*value);
    }
}

pub(crate) struct Client {
    setup: Arc<Setup>,
    channel: Rc<Channel>,
}

impl Client {
    pub(crate) fn new(setup: Arc<Setup>, channel: Rc<Channel>) -> Self {
        Self { setup, channel }
    }

    pub(crate) async fn call(&self) -> Result<Reply, Failure> {
        let request = self
            .setup
            .request
            .get()
            .expect("reflection comes before any call");
        let reply = self.unary(&self.setup.head, request).await?;
        let status = match self.setup.call {
            Call::Ping(_) => decode::<PingMessage>(reply).map(|_| ServingStatus::Serving)?,
            Call::Health => decode::<HealthCheckResponse>(reply)?.status(),
            Call::Custom(..) => ServingStatus::Serving,
        };
        Ok(Outcome::Grpc(status).into())
    }

    pub(crate) async fn ping(&self, message: &PingMessage) -> Result<PingMessage, Failure> {
        let request = grpc::frame(&message.encode_to_vec(), self.setup.gzip);
        decode(self.unary(&self.setup.head, &request).await?)
    }

    /// Sends one framed message, and returns the one that answers it.
    async fn unary(&self, head: &http::Request<()>, request: &Bytes) -> Result<Bytes, Failure> {
        let mut resends = Resends::default();
        let (exchange, response) = loop {
            let mut exchange = self.channel.exchange().await?;
            match exchange.send(head.clone(), request.clone()).await {
                Ok(response) => break (exchange, response),
                Err(failure) => resends.after(failure).await?,
            }
        };
        let (head, mut body) = response.into_parts();
        let (mut deframer, mut reply) = (Deframer::default(), None);
        let mut status = Status::from_headers(&head.headers);
        if status.is_none() {
            if head.status != StatusCode::OK {
                return Err(from_http(head.status).into());
            }
            exchange
                .read(&mut body, |piece| {
                    deframer.push(piece);
                    while let Some(message) = deframer
                        .next_message()
                        .map_err(|status| invalid(&status.message))?
                    {
                        if reply.replace(message).is_some() {
                            return Err(invalid("more than one message"));
                        }
                    }
                    Ok(())
                })
                .await?;
            status = body
                .trailers()
                .await?
                .as_ref()
                .and_then(Status::from_headers);
        }
        match status {
            None => Err(invalid("no grpc-status")),
            Some(status) if status.code != Status::OK => Err(status.into()),
            Some(_) if !deframer.is_empty() => Err(Failure::ended(true)),
            Some(_) => reply.ok_or_else(|| invalid("no message")),
        }
    }
}

fn decode<T: Message + Default>(message: Bytes) -> Result<T, Failure> {
    T::decode(message).map_err(|error| invalid(&error.to_string()))
}

fn invalid(why: &str) -> Failure {
    Failure::new(
        Cause::Protocol,
        format!("the reply is not valid gRPC: {why}"),
    )
}

/// gRPC's mapping for a reply that has only an HTTP status, as one from a proxy may.
fn from_http(status: StatusCode) -> Status {
    const PERMISSION_DENIED: u32 = 7;
    const UNAVAILABLE: u32 = 14;
    const UNAUTHENTICATED: u32 = 16;
    let code = match status.as_u16() {
        400 => Status::INTERNAL,
        401 => UNAUTHENTICATED,
        403 => PERMISSION_DENIED,
        404 => Status::UNIMPLEMENTED,
        429 | 502..=504 => UNAVAILABLE,
        _ => Status::UNKNOWN,
    };
    Status::new(code, format!("HTTP status {status}"))
}
