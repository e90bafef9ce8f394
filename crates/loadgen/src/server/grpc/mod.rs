//! The gRPC server: ping, health and reflection.

mod descriptors;
mod reflection;

use std::convert::Infallible;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};
use std::time::{Duration, SystemTime};

use bytes::Bytes;
use http::header::CONTENT_TYPE;
use http::{HeaderValue, Request, Response, StatusCode};
use hyper::body::{Body, Frame, Incoming};
use hyper::server::conn::http2;
use hyper::service::service_fn;
use hyper_util::rt::{TokioExecutor, TokioIo};
use prost::Message;
use tokio_rustls::TlsAcceptor;

use super::http::{MAX_STREAMS, next_chunk};
use super::net::Stream;
use crate::grpc::health::{self, HealthCheckRequest, HealthCheckResponse, ServingStatus};
use crate::grpc::ping::{self, PingMessage};
use crate::grpc::reflection::{V1_PATH, V1ALPHA_PATH};
use crate::grpc::{self, Deframer, Status};

pub(super) struct GrpcServer {
    /// The health service reports this name as serving, and with `_down` appended as not.
    service: String,
    tls: Option<TlsAcceptor>,
    protocol: http2::Builder<TokioExecutor>,
}

impl GrpcServer {
    /// An empty `service` and zero `max_streams` select the defaults.
    pub(super) fn new(service: &str, max_streams: u32, tls: Option<TlsAcceptor>) -> Arc<Self> {
        let mut protocol = http2::Builder::new(TokioExecutor::new());
        protocol
            .auto_date_header(false)
            .max_concurrent_streams(if max_streams == 0 {
                MAX_STREAMS
            } else {
                max_streams
            });
        let service = if service.is_empty() { "ping" } else { service };
        Arc::new(Self {
            service: service.to_owned(),
            tls,
            protocol,
        })
    }

    pub(super) fn name(&self) -> &str {
        &self.service
    }

    pub(super) async fn serve(self: Arc<Self>, stream: Stream) {
        let peer = stream.peer;
        let stream = match stream.secure(self.tls.as_ref()).await {
            Ok(stream) => stream,
            Err(error) => return log!(Verbose, "gRPC connection from {peer} failed: {error}"),
        };
        let service = service_fn(|request| {
            let server = Arc::clone(&self);
            async move { Ok::<_, Infallible>(server.answer(request).await) }
        });
        if let Err(error) = self
            .protocol
            .serve_connection(TokioIo::new(stream), service)
            .await
        {
            log!(Verbose, "gRPC connection from {peer} failed: {error}");
        }
    }

    async fn answer(&self, request: Request<Incoming>) -> Response<Reply> {
        let content_type = request.headers().get(CONTENT_TYPE);
        let is_grpc = content_type
            .is_some_and(|value| value.as_bytes().starts_with(grpc::CONTENT_TYPE.as_bytes()));
        let mut response = Response::new(Reply {
            message: None,
            then: Then::End,
        });
        let outcome = if is_grpc {
            self.call(request).await
        } else {
            *response.status_mut() = StatusCode::UNSUPPORTED_MEDIA_TYPE;
            Err(Status::new(Status::INTERNAL, "this port serves gRPC only"))
        };
        match outcome {
            Ok(reply) => *response.body_mut() = reply,
            Err(status) => *response.headers_mut() = status.to_headers(),
        }
        response
            .headers_mut()
            .insert(CONTENT_TYPE, HeaderValue::from_static(grpc::CONTENT_TYPE));
        response
    }

    async fn call(&self, request: Request<Incoming>) -> Result<Reply, Status> {
        let (head, body) = request.into_parts();
        if head
            .headers
            .get("grpc-encoding")
            .is_some_and(|name| name != "gzip" && name != "identity")
        {
            return Err(Status::new(
                Status::UNIMPLEMENTED,
                "the only compression is gzip",
            ));
        }
        let health = |status: ServingStatus| {
            Some(grpc::encode(&HealthCheckResponse {
                status: status.into(),
            }))
        };
        Ok(match head.uri.path() {
            ping::PATH => {
                let mut ping: PingMessage = read_one(body).await?;
                ping.ts = SystemTime::UNIX_EPOCH
                    .elapsed()
                    .map_or(0, |since| since.as_nanos() as i64);
                if let Ok(delay @ 1..) = u64::try_from(ping.delay_nanos) {
                    tokio::time::sleep(Duration::from_nanos(delay)).await;
                }
                Reply {
                    message: Some(grpc::encode(&ping)),
                    then: Then::Succeed,
                }
            }
            health::CHECK_PATH => match self.health(&read_one(body).await?) {
                ServingStatus::ServiceUnknown => {
                    return Err(Status::new(Status::NOT_FOUND, "unknown service"));
                }
                status => Reply {
                    message: health(status),
                    then: Then::Succeed,
                },
            },
            health::WATCH_PATH => Reply {
                message: health(self.health(&read_one(body).await?)),
                then: Then::Wait,
            },
            V1_PATH | V1ALPHA_PATH => Reply {
                message: None,
                then: Then::Reflect(body, Deframer::default()),
            },
            path => {
                return Err(Status::new(
                    Status::UNIMPLEMENTED,
                    format!("unknown method {path}"),
                ));
            }
        })
    }

    fn health(&self, request: &HealthCheckRequest) -> ServingStatus {
        match request.service.strip_prefix(&self.service) {
            _ if request.service.is_empty() => ServingStatus::Serving,
            Some("") => ServingStatus::Serving,
            Some("_down") => ServingStatus::NotServing,
            _ => ServingStatus::ServiceUnknown,
        }
    }
}

/// Reads the single message of a unary call.
async fn read_one<M: Message + Default>(mut body: Incoming) -> Result<M, Status> {
    let not_one = || Status::new(Status::INTERNAL, "the method takes exactly one message");
    let (mut deframer, mut message) = (Deframer::default(), None);
    while let Some(chunk) = next_chunk(&mut body)
        .await
        .map_err(|error| Status::new(Status::INTERNAL, error.1))?
    {
        deframer.push(&chunk);
        if message.is_none() {
            message = deframer.next_message()?;
        }
        if message.is_some() && !deframer.is_empty() {
            return Err(not_one());
        }
    }
    decode(message.ok_or_else(not_one)?)
}

fn decode<M: Message + Default>(message: Bytes) -> Result<M, Status> {
    M::decode(message).map_err(|error| Status::new(Status::INTERNAL, error.to_string()))
}

/// The body of a reply: at most one message that is ready, and what follows it.
struct Reply {
    message: Option<Bytes>,
    then: Then,
}

enum Then {
    Succeed,
    /// Stay open until the client leaves: a status never changes here.
    Wait,
    /// Answer the questions of this stream, each when the client has room for it.
    Reflect(Incoming, Deframer),
    End,
}

impl Body for Reply {
    type Data = Bytes;
    type Error = Infallible;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
    ) -> Poll<Option<Result<Frame<Bytes>, Infallible>>> {
        let next = match (self.message.take(), &mut self.then) {
            (Some(message), _) => Ok(Some(message)),
            (None, Then::Succeed) => Ok(None),
            (None, Then::Wait) => return Poll::Pending,
            (None, Then::Reflect(body, deframer)) => ready!(poll_reflection(body, deframer, cx)),
            (None, Then::End) => return Poll::Ready(None),
        };
        let status = match next {
            Ok(Some(message)) => return Poll::Ready(Some(Ok(Frame::data(message)))),
            Ok(None) => Status::new(Status::OK, ""),
            Err(status) => status,
        };
        self.then = Then::End;
        Poll::Ready(Some(Ok(Frame::trailers(status.to_headers()))))
    }

    fn is_end_stream(&self) -> bool {
        self.message.is_none() && matches!(self.then, Then::End)
    }
}

fn poll_reflection(
    body: &mut Incoming,
    deframer: &mut Deframer,
    cx: &mut Context<'_>,
) -> Poll<Result<Option<Bytes>, Status>> {
    loop {
        if let Some(question) = deframer.next_message()? {
            return Poll::Ready(Ok(Some(grpc::encode(&reflection::answer(decode(
                question,
            )?)))));
        }
        match ready!(Pin::new(&mut *body).poll_frame(cx)) {
            Some(Ok(frame)) => deframer.push(&frame.into_data().unwrap_or_default()),
            None if deframer.is_empty() => return Poll::Ready(Ok(None)),
            _ => {
                return Poll::Ready(Err(Status::new(
                    Status::INTERNAL,
                    "the stream was cut short",
                )));
            }
        }
    }
}
