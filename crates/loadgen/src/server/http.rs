//! Serving one HTTP connection, and the pieces that all handlers use.

use std::borrow::Cow;
use std::convert::Infallible;
use std::fmt::Display;
use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use bytes::{Bytes, BytesMut};
use http::header::{CONTENT_TYPE, HOST, LOCATION, WWW_AUTHENTICATE, X_CONTENT_TYPE_OPTIONS};
use http::request::Parts;
use http::{HeaderValue, StatusCode};
use http_body_util::{BodyExt, Either, Full};
use hyper::body::{Body as _, Incoming};
use hyper::service::service_fn;
use hyper_util::rt::{TokioExecutor, TokioIo};
use hyper_util::server::conn::auto;
use tokio_rustls::TlsAcceptor;

use super::net::{Activity, Peer, Stream};

/// The most of one body that is held in memory.
pub(super) const MAX_BODY: usize = 64 << 20;
/// Streams on one HTTP/2 connection: more than a load test needs, but a bound.
pub(super) const MAX_STREAMS: u32 = 10_000;
/// How long a body that is being read may pause.
const BODY_PAUSE: Duration = Duration::from_secs(60);

pub(super) const TEXT: &str = "text/plain; charset=UTF-8";
pub(super) const JSON: &str = "application/json";

/// A whole body, or a request's body on its way back.
pub(super) type Body = Either<Full<Bytes>, Incoming>;
pub(super) type Response = http::Response<Body>;

/// A request, and the connection that it came on.
pub(super) struct Request {
    pub(super) head: Parts,
    pub(super) body: Incoming,
    pub(super) peer: Peer,
    /// What [`Stream::tls`] says.
    pub(super) tls: Option<Arc<str>>,
}

impl Request {
    /// The host and port that the client asked for.
    pub(super) fn host(&self) -> &str {
        let authority = self
            .head
            .uri
            .authority()
            .map(|authority| authority.as_str());
        authority
            .or_else(|| self.header(HOST.as_str()))
            .unwrap_or_default()
    }

    pub(super) fn header(&self, name: &str) -> Option<&str> {
        self.head.headers.get(name)?.to_str().ok()
    }

    pub(super) fn scheme(&self) -> &'static str {
        if self.tls.is_some() { "https" } else { "http" }
    }

    /// The path and the query.
    pub(super) fn target(&self) -> &str {
        self.head
            .uri
            .path_and_query()
            .map_or("/", |target| target.as_str())
    }

    pub(super) fn query(&self) -> Query<'_> {
        Query(self.head.uri.query().unwrap_or_default())
    }
}

/// A query string, or a form's body.
#[derive(Clone, Copy)]
pub(super) struct Query<'a>(pub(super) &'a str);

impl<'a> Query<'a> {
    pub(super) fn pairs(self) -> impl Iterator<Item = (Cow<'a, str>, Cow<'a, str>)> {
        form_urlencoded::parse(self.0.as_bytes())
    }

    /// Every value of `key` that is not empty.
    pub(super) fn all(self, key: &str) -> impl Iterator<Item = Cow<'a, str>> {
        self.pairs()
            .filter(move |(name, value)| name == key && !value.is_empty())
            .map(|(_, value)| value)
    }

    pub(super) fn get(self, key: &str) -> Option<Cow<'a, str>> {
        self.all(key).next()
    }
}

/// A request that gets an error status, and the text that tells its sender why.
#[derive(Debug)]
pub(super) struct HttpError(pub(super) StatusCode, pub(super) String);

impl HttpError {
    pub(super) fn bad_request(reason: impl Display) -> Self {
        Self(StatusCode::BAD_REQUEST, reason.to_string())
    }

    pub(super) fn not_found(reason: impl Display) -> Self {
        Self(StatusCode::NOT_FOUND, reason.to_string())
    }

    pub(super) fn internal(reason: impl Display) -> Self {
        Self(StatusCode::INTERNAL_SERVER_ERROR, reason.to_string())
    }
}

impl From<HttpError> for Response {
    fn from(HttpError(status, reason): HttpError) -> Self {
        let mut response = with_status(status, reply(TEXT, reason + "\n"));
        response
            .headers_mut()
            .insert(X_CONTENT_TYPE_OPTIONS, HeaderValue::from_static("nosniff"));
        response
    }
}

/// Sets the status, and adds the challenge that a 401 must have.
pub(super) fn with_status(status: StatusCode, mut response: Response) -> Response {
    *response.status_mut() = status;
    if status == StatusCode::UNAUTHORIZED {
        let challenge =
            HeaderValue::from_static("Basic realm=\"The password is the token in loadgen's log\"");
        response.headers_mut().insert(WWW_AUTHENTICATE, challenge);
    }
    response
}

pub(super) fn whole(bytes: impl Into<Bytes>) -> Body {
    Either::Left(Full::new(bytes.into()))
}

pub(super) fn reply(content_type: &'static str, bytes: impl Into<Bytes>) -> Response {
    let mut response = Response::new(whole(bytes));
    response
        .headers_mut()
        .insert(CONTENT_TYPE, HeaderValue::from_static(content_type));
    response
}

/// One of our pages. No other site may frame it, to trick its buttons into being pressed.
pub(super) fn page(document: &impl Display) -> Response {
    let mut response = reply("text/html; charset=UTF-8", document.to_string());
    response.headers_mut().insert(
        http::header::X_FRAME_OPTIONS,
        HeaderValue::from_static("DENY"),
    );
    response
}

pub(super) fn see_other(location: &str) -> Result<Response, HttpError> {
    let response = http::Response::builder()
        .status(StatusCode::SEE_OTHER)
        .header(LOCATION, location);
    response.body(whole("")).map_err(HttpError::bad_request)
}

/// The next bytes of a body, or `None` at its end.
pub(super) async fn next_chunk(body: &mut Incoming) -> Result<Option<Bytes>, HttpError> {
    while !body.is_end_stream() {
        let stalled = |_| {
            HttpError(
                StatusCode::REQUEST_TIMEOUT,
                "the body stopped before its end".into(),
            )
        };
        let Some(frame) = tokio::time::timeout(BODY_PAUSE, body.frame())
            .await
            .map_err(stalled)?
        else {
            break;
        };
        if let Ok(chunk) = frame.map_err(HttpError::bad_request)?.into_data() {
            return Ok(Some(chunk));
        }
    }
    Ok(None)
}

/// Reads a body of up to `limit` bytes. One that arrives in a single piece is not copied.
pub(super) async fn read_body(body: &mut Incoming, limit: usize) -> Result<Bytes, HttpError> {
    let mut first = Bytes::new();
    let mut joined = BytesMut::new();
    while let Some(chunk) = next_chunk(body).await? {
        if first.len() + joined.len() + chunk.len() > limit {
            let reason = format!("the body is larger than {} MiB; send less", limit >> 20);
            return Err(HttpError(StatusCode::PAYLOAD_TOO_LARGE, reason));
        }
        if first.is_empty() && joined.is_empty() {
            first = chunk;
        } else {
            joined.extend_from_slice(&std::mem::take(&mut first));
            joined.extend_from_slice(&chunk);
        }
    }
    Ok(if joined.is_empty() {
        first
    } else {
        joined.freeze()
    })
}

/// Answers requests.
pub(super) trait Handler: Send + Sync + 'static {
    fn handle(&self, request: Request) -> impl Future<Output = Result<Response, HttpError>> + Send;
}

/// HTTP/1.1 and HTTP/2 on one port, told apart by the first bytes.
pub(super) struct HttpServer<H> {
    handler: H,
    tls: Option<TlsAcceptor>,
    idle_timeout: Duration,
    protocols: auto::Builder<TokioExecutor>,
}

/// What the requests of a connection share. Its count is touched by one thread alone.
struct Connection<H> {
    server: Arc<HttpServer<H>>,
    activity: Arc<Activity>,
    tls: Option<Arc<str>>,
}

impl<H: Handler> HttpServer<H> {
    /// An `idle_timeout` of zero keeps idle connections for ever.
    pub(super) fn new(handler: H, tls: Option<TlsAcceptor>, idle_timeout: Duration) -> Arc<Self> {
        let mut protocols = auto::Builder::new(TokioExecutor::new());
        protocols
            .http1()
            .half_close(true)
            .title_case_headers(true)
            .header_read_timeout(None);
        protocols
            .http2()
            .max_concurrent_streams(MAX_STREAMS)
            .max_header_list_size(256 << 10);
        Arc::new(Self {
            handler,
            tls,
            idle_timeout,
            protocols,
        })
    }

    pub(super) async fn serve(self: Arc<Self>, stream: Stream) {
        let peer = stream.peer;
        if let Err(error) = self.serve_connection(stream).await {
            log!(Verbose, "Connection from {peer} failed: {error}");
        }
    }

    async fn serve_connection(
        self: Arc<Self>,
        stream: Stream,
    ) -> Result<(), Box<dyn std::error::Error + Send + Sync>> {
        let stream = stream.secure(self.tls.as_ref()).await?;
        let (peer, activity) = (stream.peer, Arc::clone(&stream.activity));
        let shared = Arc::new(Connection {
            server: Arc::clone(&self),
            activity: Arc::clone(&activity),
            tls: stream.tls.clone(),
        });
        let service = service_fn(move |request: http::Request<Incoming>| {
            let shared = Arc::clone(&shared);
            async move {
                let (head, body) = request.into_parts();
                let _busy = shared.activity.busy();
                let answer = shared
                    .server
                    .handler
                    .handle(Request {
                        head,
                        body,
                        peer,
                        tls: shared.tls.clone(),
                    })
                    .await;
                Ok::<_, Infallible>(answer.unwrap_or_else(Response::from))
            }
        });
        let mut connection = pin!(
            self.protocols
                .serve_connection(TokioIo::new(stream), service)
        );
        // The first idle timeout starts a graceful shutdown. A second one means that the peer
        // ignores it.
        for _ in 0..2 {
            tokio::select! {
                biased;
                outcome = &mut connection => return outcome,
                () = activity.idle_for(self.idle_timeout), if !self.idle_timeout.is_zero() => {
                    connection.as_mut().graceful_shutdown();
                }
            }
        }
        Ok(())
    }
}
