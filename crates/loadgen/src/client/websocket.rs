//! WebSocket: send a message, and wait for the one that answers it.

use std::cell::RefCell;
use std::future::poll_fn;
use std::io::{self, ErrorKind, Read, Write};
use std::pin::Pin;
use std::rc::Rc;
use std::sync::Arc;
use std::task::{Context, Poll, ready};

use aws_lc_rs::digest;
use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use bytes::Bytes;
use tungstenite::error::ProtocolError;
use tungstenite::protocol::{Role, WebSocketConfig, WebSocketContext};
use tungstenite::{Error, Message};

use super::dial::Stream;
use super::headers::{Headers, canonical};
use super::http::parser::{Events, Parser};
use super::meter::{Observation, Observer};
use super::payload::Payload;
use super::transport::with_buffer;
use super::{Cause, ConnectionStats, Dialer, Failure, Outcome, Reply, Url, echo};
use crate::cli::Flags;
use crate::clock;
use crate::mix::{Checks, Inspector};

/// RFC 6455, section 1.3.
const KEY_SUFFIX: &str = "258EAFA5-E914-47DA-95CA-C5AB0DC85B11";
const MAX_MESSAGE: usize = 16 << 20;

/// The upgrade request and the message, shared by all workers.
pub(crate) struct Setup {
    /// Up to the key.
    request: String,
    payload: Payload,
    pub(super) checks: Checks,
    /// `-connection-reuse`.
    lifetime: [u32; 2],
}

impl Setup {
    pub(super) fn new(flags: &Flags, url: &Url, payload: &Bytes) -> anyhow::Result<Self> {
        anyhow::ensure!(
            flags.mix.data.is_empty() || !url.path.contains('{'),
            "-data fills a WebSocket's messages, and not its URL"
        );
        let checks = flags.mix.checks()?;
        (checks.describe())
            .try_for_each(|it| flags.placeholders().refuse_columns("a check", &it))?;
        let mut headers = Headers::fixed(flags, url)?;
        headers.set_if_absent("host", &url.authority);
        headers.set("connection", "Upgrade");
        headers.set("upgrade", "websocket");
        headers.set("sec-websocket-version", "13");
        let fields =
            (headers.0.iter()).map(|(name, value)| format!("{}: {value}\r\n", canonical(name)));
        Ok(Self {
            request: format!("GET {} HTTP/1.1\r\n{}", url.path, String::from_iter(fields)),
            payload: Payload::new(flags, payload)?,
            checks,
            lifetime: flags.http.connection_reuse,
        })
    }
}

pub(crate) struct Client {
    setup: Arc<Setup>,
    dialer: Rc<Dialer>,
    observer: Rc<Observer>,
    /// For a run without a payload.
    numbered: echo::Message,
    connection: Option<Box<Connection>>,
    inspector: Inspector,
    /// Whether the last call met messages that were not its answer.
    has_skipped: bool,
}

struct Connection {
    stream: Stream,
    protocol: WebSocketContext,
    calls_left: u64,
}

impl Client {
    pub(super) fn new(
        setup: Arc<Setup>,
        dialer: Rc<Dialer>,
        observer: Rc<Observer>,
        worker: usize,
    ) -> Self {
        Self {
            setup,
            dialer,
            observer,
            numbered: echo::Message::new(&Bytes::new(), worker),
            connection: None,
            inspector: Inspector::default(),
            has_skipped: false,
        }
    }

    pub(super) async fn call(&mut self) -> Result<Reply, Failure> {
        self.has_skipped = false;
        let usage = self.dialer.usage.clone();
        let mut kept = self.connection.take();
        if let Some(connection) = &mut kept
            && !poll_fn(|cx| Poll::Ready(connection.drain(cx, &usage))).await
        {
            kept = None;
        }
        let mut connection = match kept {
            Some(connection) => connection,
            None => Box::pin(self.open()).await?,
        };
        let sent = match self.setup.payload.next() {
            payload if payload.is_empty() => Bytes::copy_from_slice(self.numbered.next()),
            payload => payload,
        };
        let text = sent.clone().try_into();
        let mut unsent = Some(text.map_or_else(|_| Message::Binary(sent.clone()), Message::Text));
        let Connection {
            stream,
            protocol,
            calls_left,
        } = &mut *connection;
        poll_fn(|cx| {
            let socket = &mut Socket {
                stream,
                cx,
                usage: &usage,
            };
            // What cannot be written at once stays queued, and reading goes on meanwhile.
            if let Some(message) = unsent.take() {
                let _ = pending(protocol.write(socket, message))?;
            }
            let _ = pending(protocol.flush(socket))?;
            loop {
                match ready!(pending(protocol.read(socket)))? {
                    Message::Close(_) => return Poll::Ready(Err(Failure::ended(false))),
                    Message::Ping(_) | Message::Pong(_) => {}
                    message => match self.answers(&message.into_data(), &sent) {
                        true => break,
                        false => self.has_skipped = true,
                    },
                }
            }
            *calls_left -= 1;
            if *calls_left == 0 {
                let _ = protocol.close(socket, None);
            }
            Poll::Ready(Ok(()))
        })
        .await?;
        self.connection = Some(connection).filter(|it| it.calls_left > 0);
        Ok(Outcome::Carried.into())
    }

    /// With checks, the answer is the first message that passes them. Without, it is the echo.
    fn answers(&mut self, message: &[u8], sent: &[u8]) -> bool {
        let checks = &self.setup.checks;
        if checks.is_empty() {
            return message == sent;
        }
        self.inspector.reset();
        self.inspector.take(checks, message);
        self.inspector.miss(checks).is_none()
    }

    /// A call that waited in vain while other messages came has a wrong answer, and not a slow one.
    pub(super) fn explain(&self, failure: Failure) -> Failure {
        match failure.cause {
            Cause::Timeout if self.has_skipped => Failure::new(
                Cause::Mismatch,
                "messages came, but not the answer; if that is no echo, describe it in -expect-body or -expect-json",
            ),
            _ => failure,
        }
    }

    async fn open(&self) -> Result<Box<Connection>, Failure> {
        let start = clock::now();
        let mut stream = self.dialer.connect().await?;
        let key = STANDARD.encode(rand::random::<[u8; 16]>());
        let request = format!("{}Sec-WebSocket-Key: {key}\r\n\r\n", self.setup.request);
        let mut sent = 0;
        poll_fn(|cx| stream.poll_send(cx, request.as_bytes(), &mut sent)).await?;
        let (mut parser, mut head, mut early) = (Parser::new(true), Upgrade::default(), Vec::new());
        poll_fn(|cx| {
            with_buffer(|buffer| {
                while !parser.is_done() {
                    let (before, bytes) = (parser.length, ready!(stream.poll_read(cx, buffer))?);
                    parser.push(bytes, &mut head)?;
                    early = bytes[(parser.length - before) as usize..].to_vec();
                }
                Poll::Ready(Ok::<_, Failure>(()))
            })
        })
        .await?;
        let proof = digest::digest(
            &digest::SHA1_FOR_LEGACY_USE_ONLY,
            (key + KEY_SUFFIX).as_bytes(),
        );
        if head.status != 101 || head.accept != STANDARD.encode(proof).as_bytes() {
            let detail = match head.status {
                101 => "the server's Sec-WebSocket-Accept is wrong".to_owned(),
                status => {
                    format!("the server answered the upgrade to WebSocket with status {status}")
                }
            };
            return Err(Failure::new(Cause::Upgrade, detail));
        }
        (self.observer.report)(Observation::Handshake(clock::now() - start));
        let config = WebSocketConfig::default()
            .read_buffer_size(4096)
            .max_message_size(Some(MAX_MESSAGE));
        Ok(Box::new(Connection {
            stream,
            protocol: WebSocketContext::from_partially_read(early, Role::Client, Some(config)),
            calls_left: match self.setup.lifetime {
                [0, 0] => u64::MAX,
                [min, max] => rand::random_range(min.max(1)..=max).into(),
            },
        }))
    }
}

impl Connection {
    /// Drops what has come since the last call, which answers no later one. Returns whether the
    /// connection is still open.
    fn drain(&mut self, cx: &mut Context<'_>, usage: &RefCell<ConnectionStats>) -> bool {
        let socket = &mut Socket {
            stream: &mut self.stream,
            cx,
            usage,
        };
        loop {
            match pending(self.protocol.read(socket)) {
                Poll::Pending => return true,
                Poll::Ready(Ok(Message::Close(_)) | Err(_)) => return false,
                Poll::Ready(Ok(_)) => {}
            }
        }
    }
}

/// The head of the reply to an upgrade.
#[derive(Default)]
struct Upgrade {
    status: u16,
    accept: Vec<u8>,
}

impl Events for Upgrade {
    fn head(&mut self, status: u16, headers: &[httparse::Header<'_>], _: &[u8]) {
        let accept = headers
            .iter()
            .find(|it| it.name.eq_ignore_ascii_case("sec-websocket-accept"));
        self.status = status;
        self.accept.extend(accept.map_or(&[][..], |it| it.value));
    }

    fn body(&mut self, _: &[u8]) -> Result<(), Failure> {
        Ok(())
    }
}

/// A connection as tungstenite takes it: one that would block has its task woken when it no longer would.
struct Socket<'a, 'b> {
    stream: &'a mut Stream,
    cx: &'a mut Context<'b>,
    usage: &'a RefCell<ConnectionStats>,
}

impl Read for Socket<'_, '_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let length = would_block(self.stream.poll_read(self.cx, buffer))?.len();
        self.usage.borrow_mut().received += length as u64;
        Ok(length)
    }
}

impl Write for Socket<'_, '_> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let length = would_block(Pin::new(&mut *self.stream.io).poll_write(self.cx, bytes))?;
        self.usage.borrow_mut().sent += length as u64;
        Ok(length)
    }

    fn flush(&mut self) -> io::Result<()> {
        would_block(Pin::new(&mut *self.stream.io).poll_flush(self.cx))
    }
}

fn would_block<T>(polled: Poll<io::Result<T>>) -> io::Result<T> {
    match polled {
        Poll::Ready(outcome) => outcome,
        Poll::Pending => Err(ErrorKind::WouldBlock.into()),
    }
}

fn pending<T>(outcome: Result<T, Error>) -> Poll<Result<T, Failure>> {
    Poll::Ready(Err(match outcome {
        Ok(value) => return Poll::Ready(Ok(value)),
        Err(Error::Io(error)) if error.kind() == ErrorKind::WouldBlock => return Poll::Pending,
        Err(Error::Io(error)) => error.into(),
        Err(
            Error::ConnectionClosed | Error::Protocol(ProtocolError::ResetWithoutClosingHandshake),
        ) => Failure::ended(false),
        Err(error) => Failure::new(Cause::Protocol, error),
    }))
}
