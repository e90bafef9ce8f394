//! The target of a run, and a client for whichever protocol it speaks.

use std::os::unix::ffi::OsStrExt;
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use anyhow::Context;
use bytes::Bytes;
use culvert_results::{Endpoint, Timing, redact};

use super::dial::{Dialer, Route};
use super::meter::{CallId, Observer};
use super::outcome::{Failure, Marks, Reply};
use super::url::{self, Url};
use super::{bulk, echo, grpc, http, mongodb, websocket};
use crate::cli::{Flags, RequestFlags};
use crate::clock::Nanos;
use crate::input::{self, MAX_FILE};

const DEFAULT_TIMEOUT: Duration = Duration::from_secs(3);

/// Fortio waits for a gRPC reply for ever. This leaves slow methods more room than HTTP gets.
const DEFAULT_GRPC_TIMEOUT: Duration = Duration::from_secs(10);

const MAX_DATAGRAM: usize = 65_507;

/// What to call and how, checked and built once for all workers.
pub(crate) struct Target {
    pub(crate) protocol: Protocol,
    /// One, or in a mix one for each origin.
    pub(crate) routes: Vec<Arc<Route>>,
    pub(crate) payload: Bytes,
    /// For any call but a stream.
    timeout: Duration,
    /// Only a `-timeout` that was given bounds a stream.
    stream_timeout: Option<Duration>,
}

#[derive(Clone)]
pub(crate) enum Protocol {
    Http(Arc<http::Setup>),
    Grpc(Arc<grpc::Setup>),
    WebSocket(Arc<websocket::Setup>),
    Tcp,
    Udp,
    Bulk,
    Mongodb,
}

impl Target {
    /// Picks the protocol as Fortio does: by `-grpc`, or else by the scheme.
    pub(crate) fn new(flags: &Flags, target: &str) -> anyhow::Result<Self> {
        let payload = payload(&flags.request)?;
        let mut timeout = flags.request.timeout.filter(|timeout| !timeout.is_zero());
        let stream_timeout = timeout;
        let bad_target = || format!("bad target {:?}", redact::url(target));
        let filled = flags
            .placeholders()
            .fill(target, crate::mix::Context::Url)
            .with_context(bad_target)?;
        if !flags.grpc.grpc && !flags.extra.bulk && Url::is_http(&filled) {
            let setup = http::Setup::new(flags, target, &payload)?;
            let mut routes = Vec::new();
            for url in &setup.requests.origins {
                routes.push(Arc::new(Route::for_http(
                    &routes,
                    flags,
                    url,
                    setup.alpn_for(url),
                )?));
            }
            return Ok(Self {
                protocol: Protocol::Http(Arc::new(setup)),
                routes,
                payload,
                timeout: timeout.unwrap_or(DEFAULT_TIMEOUT),
                stream_timeout,
            });
        }
        let url = match flags.grpc.grpc {
            true => Url::parse_grpc(&filled),
            false => Url::parse(&filled),
        };
        let url = url.with_context(bad_target)?;
        anyhow::ensure!(
            !flags.extra.bulk || url.scheme == url::Scheme::Tcp,
            "-bulk needs a target of the form tcp://host:port"
        );
        let (protocol, route) = match url.scheme {
            _ if flags.grpc.grpc => {
                timeout.get_or_insert(DEFAULT_GRPC_TIMEOUT + flags.grpc.grpc_ping_delay);
                let secure = url.is_secure() || !flags.tls.cacert.is_empty();
                let setup = grpc::Setup::new(flags, &url, secure, &payload)?;
                let route = Route::for_http(&[], flags, &url, secure.then_some(&[b"h2"]))?;
                (Protocol::Grpc(Arc::new(setup)), route)
            }
            url::Scheme::Ws | url::Scheme::Wss => {
                let setup = websocket::Setup::new(flags, &url, &payload)?;
                let route = Route::new(flags, &url, url.is_secure().then_some(&[]))?;
                (Protocol::WebSocket(Arc::new(setup)), route)
            }
            url::Scheme::Tcp if flags.extra.bulk => {
                (Protocol::Bulk, Route::new(flags, &url, None)?)
            }
            url::Scheme::Tcp => (Protocol::Tcp, Route::new(flags, &url, None)?),
            url::Scheme::Udp => {
                timeout = Some(flags.request.udp_timeout).filter(|timeout| !timeout.is_zero());
                let route = Route::new(flags, &url, None)?;
                anyhow::ensure!(route.is_direct(), "UDP cannot use -unix-socket or -hbone");
                anyhow::ensure!(
                    payload.len() <= MAX_DATAGRAM,
                    "the payload has {} bytes, and a UDP datagram holds {MAX_DATAGRAM}",
                    payload.len()
                );
                (Protocol::Udp, route)
            }
            url::Scheme::Mongodb => {
                let secure = url.path == "/?tls=true";
                anyhow::ensure!(
                    url.credentials.is_none() && (secure || url.path == "/"),
                    "give mongodb://host:port, or mongodb://host:port/?tls=true; \
                     there is no authentication, and the database is always `loadgen`"
                );
                anyhow::ensure!(
                    payload.len() <= mongodb::MAX_PAYLOAD,
                    "a payload for MongoDB must be under 15 MiB"
                );
                (
                    Protocol::Mongodb,
                    Route::new(flags, &url, secure.then_some(&[]))?,
                )
            }
            url::Scheme::Http | url::Scheme::Https => unreachable!("HTTP was taken above"),
        };
        Ok(Self {
            protocol,
            routes: vec![Arc::new(route)],
            payload,
            timeout: timeout.unwrap_or(DEFAULT_TIMEOUT),
            stream_timeout,
        })
    }

    /// The time allowed for a call of a run, if that is bounded.
    pub(crate) fn timeout(&self) -> Option<Duration> {
        if self.is_stream() {
            self.stream_timeout
        } else {
            Some(self.timeout)
        }
    }

    pub(crate) fn is_stream(&self) -> bool {
        match &self.protocol {
            Protocol::Http(setup) => setup.events.is_some(),
            Protocol::Grpc(setup) => setup.is_stream(),
            _ => false,
        }
    }

    /// Those of `-targets`, without figures.
    pub(crate) fn endpoints(&self) -> &[Endpoint] {
        match &self.protocol {
            Protocol::Http(setup) => &setup.requests.endpoints,
            _ => &[],
        }
    }

    /// The checks on replies, in words.
    pub(crate) fn checks(&self) -> Vec<String> {
        match &self.protocol {
            Protocol::Http(setup) => setup.requests.checks.clone(),
            Protocol::WebSocket(setup) => setup.checks.describe().collect(),
            _ => Vec::new(),
        }
    }

    /// Whether its calls have `timing`.
    pub(crate) fn measures(&self, timing: Timing) -> bool {
        let is_http = matches!(self.protocol, Protocol::Http(_));
        match timing {
            Timing::Call(_) => true,
            Timing::FirstByte => is_http,
            Timing::FirstEvent | Timing::Gap => self.is_stream(),
            Timing::PerToken => is_http && self.is_stream(),
            Timing::Handshake => matches!(self.protocol, Protocol::WebSocket(_)),
        }
    }

    /// Whether several workers can share a connection.
    pub(crate) fn multiplexes(&self) -> bool {
        match &self.protocol {
            Protocol::Http(setup) => setup.h2,
            Protocol::Grpc(_) => true,
            _ => false,
        }
    }

    /// The clients of the `workers` that share `dialer`'s connection.
    pub(crate) fn clients(
        &self,
        dialer: &Rc<Dialer>,
        observer: &Rc<Observer>,
        workers: std::ops::Range<usize>,
    ) -> Vec<Client> {
        let others = self.routes[1..]
            .iter()
            .map(|route| Rc::new(dialer.toward(route.clone())));
        let dialers = [dialer.clone()].into_iter().chain(others);
        let channels = Vec::from_iter(dialers.map(|dialer| Rc::new(http::Channel::new(dialer))));
        let client = |worker| match &self.protocol {
            Protocol::Http(setup) => {
                Client::Http(http::Client::new(setup.clone(), &channels).observed(observer))
            }
            Protocol::Grpc(setup) => Client::Grpc(
                grpc::Client::new(setup.clone(), channels[0].clone()).observed(observer),
            ),
            Protocol::WebSocket(setup) => Client::WebSocket(websocket::Client::new(
                setup.clone(),
                dialer.clone(),
                observer.clone(),
                worker,
            )),
            Protocol::Tcp => Client::Tcp(echo::Tcp::new(dialer.clone(), &self.payload, worker)),
            Protocol::Udp => Client::Udp(echo::Udp::new(dialer.clone(), &self.payload, worker)),
            Protocol::Bulk => Client::Bulk(bulk::Client::new(dialer.clone(), &self.payload)),
            Protocol::Mongodb => {
                Client::Mongodb(mongodb::Client::new(dialer.clone(), &self.payload, worker))
            }
        };
        workers.map(client).collect()
    }

    /// A connection for a command that makes a few calls and reports no connection times.
    pub(crate) fn channel(&self) -> Rc<http::Channel> {
        let dialer = Dialer::new(self.routes[0].clone(), Rc::default());
        Rc::new(http::Channel::new(Rc::new(dialer)))
    }

    /// Runs one call of such a command under the timeout.
    pub(crate) async fn timed<T>(
        &self,
        call: impl Future<Output = Result<T, Failure>>,
    ) -> Result<T, Failure> {
        let timed = tokio::time::timeout(self.timeout, call).await;
        timed.unwrap_or_else(|_| Err(Failure::timeout(self.timeout)))
    }
}

/// One worker's client. Dropping a call's future gives up the call and, if need be, its connection.
pub(crate) enum Client {
    Http(http::Client),
    Grpc(grpc::Client),
    WebSocket(websocket::Client),
    Tcp(echo::Tcp),
    Udp(echo::Udp),
    Bulk(bulk::Client),
    Mongodb(mongodb::Client),
}

impl Client {
    pub(crate) async fn call(&mut self) -> Result<Reply, Failure> {
        match self {
            Self::Http(client) => client.call().await,
            Self::Grpc(client) => client.call().await,
            Self::WebSocket(client) => client.call().await,
            Self::Tcp(client) => client.call().await,
            Self::Udp(client) => client.call().await,
            Self::Bulk(client) => client.call().await,
            Self::Mongodb(client) => client.call().await,
        }
    }

    /// Says which call is next and when it was due, for what a stream reports before it ends.
    #[inline]
    pub(crate) fn announce(&self, call: CallId, due: Nanos) {
        let meter = match self {
            Self::Http(client) => client.meter(),
            Self::Grpc(client) => client.meter(),
            _ => None,
        };
        if let Some(meter) = meter {
            meter.call.set((call, due));
        }
    }

    /// What is known of the last call, however it ended.
    #[inline]
    pub(crate) fn take_marks(&mut self) -> Marks {
        match self {
            Self::Http(client) => client.take_marks(),
            Self::Grpc(client) => client.take_marks(),
            _ => Marks::default(),
        }
    }

    /// The `failure` of the last call, with what only the client knows of its cause.
    pub(crate) fn explain(&self, failure: Failure) -> Failure {
        match self {
            Self::WebSocket(client) => client.explain(failure),
            _ => failure,
        }
    }

    /// Waits until the target has taken all that the calls so far have sent.
    pub(crate) async fn settle(&mut self) -> Result<(), Failure> {
        match self {
            Self::Bulk(client) => client.settle().await,
            _ => Ok(()),
        }
    }
}

/// The file beats the size, which beats the text.
pub(super) fn payload(flags: &RequestFlags) -> anyhow::Result<Bytes> {
    let path = &flags.payload_file;
    let mut payload = Vec::new();
    if !path.is_empty() {
        payload = input::bytes(path).context("-payload-file")?;
    } else if let Ok(size @ 1..) = u64::try_from(flags.payload_size) {
        let cap = (u64::from(flags.maxpayloadsizekb) << 10).min(MAX_FILE);
        if size > cap {
            log!(
                Warning,
                "-payload-size is cut to {cap} bytes; raise -maxpayloadsizekb for more"
            );
        }
        payload.resize(size.min(cap) as usize, 0);
        rand::fill(&mut payload[..]);
    } else {
        payload.extend(flags.payload.as_bytes());
    }
    Ok(payload.into())
}
