//! The gRPC client, straight on HTTP/2.

mod method;
mod proto;
mod reflect;
mod reply;
mod stream;

use std::rc::Rc;
use std::sync::{Arc, OnceLock};

use bytes::Bytes;
use prost::Message;

use self::method::{Method, Wanted};
use self::reply::invalid;
use super::headers::Headers;
use super::http::Channel;
use super::meter::{Ending, Limits, Meter, Observer};
use super::resend::Resends;
use super::{Cause, Failure, Marks, Outcome, Reply, Url};
use crate::cli::Flags;
use crate::clock;
use crate::grpc;
use crate::grpc::health::{self, HealthCheckRequest, HealthCheckResponse, ServingStatus};
use crate::grpc::ping::{self, PingMessage};

/// The method and its request, shared by all workers.
pub(crate) struct Setup {
    pub(crate) call: Call,
    /// What the user gave, and the user agent.
    pub(crate) metadata: Headers,
    head: http::Request<()>,
    gzip: bool,
    /// That of a ping or a health check, framed.
    request: Bytes,
    /// A custom method, which without `-proto` or `-protoset` is known only after [`Self::reflect`].
    method: OnceLock<Method>,
}

pub(crate) enum Call {
    Ping(PingMessage),
    Health,
    Custom(Box<Wanted>),
}

impl Setup {
    pub(super) fn new(
        flags: &Flags,
        url: &Url,
        secure: bool,
        payload: &[u8],
    ) -> anyhow::Result<Self> {
        let (options, method) = (&flags.grpc, OnceLock::new());
        let (call, path, request) = if options.ping {
            let message = PingMessage {
                seq: 0,
                ts: clock::unix() as i64,
                payload: as_text(payload),
                delay_nanos: clock::nanos(options.grpc_ping_delay) as i64,
            };
            let request = message.encode_to_vec();
            (Call::Ping(message), ping::PATH.into(), request)
        } else if options.grpc_method.is_empty() {
            let service = options.healthservice.clone();
            let request = HealthCheckRequest { service }.encode_to_vec();
            (Call::Health, health::CHECK_PATH.into(), request)
        } else {
            let wanted = Box::new(Wanted::new(flags, payload)?);
            if let Some(types) = proto::types(options)? {
                let _ = method.set(wanted.resolve(&types)?);
            }
            let path = wanted.path();
            (Call::Custom(wanted), path, Vec::new())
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
        Ok(Self {
            call,
            metadata,
            head: headers.h2_head(http::Method::POST, secure, url, path.as_bytes())?,
            gzip,
            request: grpc::frame(&request, gzip),
            method,
        })
    }

    fn custom(&self) -> Option<(&Wanted, &Method)> {
        match &self.call {
            Call::Custom(wanted) => Some((wanted, self.method.get()?)),
            _ => None,
        }
    }

    /// Whether the method streams, or until reflection has told, may do so.
    pub(super) fn is_stream(&self) -> bool {
        matches!(self.call, Call::Custom(_)) && self.method.get().is_none_or(Method::is_stream)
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
    /// For a method that streams.
    meter: Option<Box<Meter>>,
}

impl Client {
    pub(crate) fn new(setup: Arc<Setup>, channel: Rc<Channel>) -> Self {
        Self {
            setup,
            channel,
            meter: None,
        }
    }

    /// For a method that streams, makes the client report the messages that come.
    pub(super) fn observed(mut self, observer: &Rc<Observer>) -> Self {
        if let Some((wanted, method)) = self.setup.custom().filter(|it| it.1.is_stream()) {
            let limits = match method.sends_stream {
                // The count and the duration are then of what is sent.
                true => Limits {
                    count: None,
                    duration: None,
                    ..wanted.limits
                },
                false => wanted.limits,
            };
            self.meter = Some(Box::new(Meter::new(observer.clone(), limits)));
        }
        self
    }

    pub(super) fn meter(&self) -> Option<&Meter> {
        self.meter.as_deref()
    }

    pub(super) fn take_marks(&self) -> Marks {
        Marks {
            stream: self
                .meter
                .as_ref()
                .map(|meter| Box::new(meter.marks.take())),
            ..Marks::default()
        }
    }

    pub(crate) async fn call(&self) -> Result<Reply, Failure> {
        let request = match (self.setup.custom(), &self.meter) {
            (Some((wanted, method)), Some(meter)) => {
                return Box::pin(self.stream(wanted, method, meter)).await;
            }
            (Some((wanted, method)), None) => &method.message(wanted)?,
            (None, _) => &self.setup.request,
        };
        let reply = self.unary(&self.setup.head, request).await?;
        let status = match self.setup.call {
            Call::Ping(_) => decode::<PingMessage>(reply).map(|_| ServingStatus::Serving)?,
            Call::Health => decode::<HealthCheckResponse>(reply)?.status(),
            Call::Custom(..) => ServingStatus::Serving,
        };
        Ok(Outcome::Grpc(status).into())
    }

    async fn stream(
        &self,
        wanted: &Wanted,
        method: &Method,
        meter: &Meter,
    ) -> Result<Reply, Failure> {
        let take = |_| {
            let now = clock::now();
            meter.active.update(|active| active.max(now));
            meter.event(now);
            Ok(())
        };
        let head = &self.setup.head;
        let call = async {
            match method.sends_stream {
                true => {
                    stream::call(
                        &self.channel,
                        head,
                        wanted,
                        &method.messages(wanted)?,
                        meter,
                        take,
                    )
                    .await
                }
                false => self.send(head, &method.message(wanted)?, take).await,
            }
        };
        match (meter.watch(0, call).await?, meter.marks.get().events) {
            (Ending::ByClient, 0) => Err(Failure::new(
                Cause::NoEvents,
                "the stream's time was up before its first message",
            )),
            (_, 0 | 2..) if !method.receives_stream => Err(invalid("not one message")),
            _ => Ok(Outcome::Grpc(ServingStatus::Serving).into()),
        }
    }

    pub(crate) async fn ping(&self, message: &PingMessage) -> Result<PingMessage, Failure> {
        let request = grpc::frame(&message.encode_to_vec(), self.setup.gzip);
        decode(self.unary(&self.setup.head, &request).await?)
    }

    /// Sends one framed message, and returns the one that answers it.
    async fn unary(&self, head: &http::Request<()>, request: &Bytes) -> Result<Bytes, Failure> {
        let mut reply = None;
        let take = |message| match reply.replace(message) {
            None => Ok(()),
            Some(_) => Err(invalid("more than one message")),
        };
        self.send(head, request, take).await?;
        reply.ok_or_else(|| invalid("no message"))
    }

    /// Sends one framed message, and gives `take` each that answers it.
    async fn send(
        &self,
        head: &http::Request<()>,
        request: &Bytes,
        take: impl FnMut(Bytes) -> Result<(), Failure>,
    ) -> Result<(), Failure> {
        let mut resends = Resends::default();
        let (exchange, response) = loop {
            let mut exchange = self.channel.exchange().await?;
            match exchange.send(head.clone(), request.clone()).await {
                Ok(response) => break (exchange, response),
                Err(failure) => resends.after(failure).await?,
            }
        };
        reply::read(&exchange, response, take).await
    }
}

fn decode<T: Message + Default>(message: Bytes) -> Result<T, Failure> {
    T::decode(message).map_err(|error| invalid(&error.to_string()))
}
