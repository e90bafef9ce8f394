//! Reports the dry-run and AUDIT rules that a connection's requests meet, where no enforced rule has
//! them inspected. It only sees bytes go by, so it can neither hold, change nor cut them.

use std::io::{self, IoSlice};
use std::mem;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};
use std::time::SystemTime;

use culvert_net::{BufferAccount, Io, RelayLimits};
use culvert_policy::Engine;
use culvert_proto::head::Head;
use culvert_proto::sniff::{self, Event, Protocol, RequestParser};
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};
use tokio::sync::watch;

use crate::ConnectionInfo;
use crate::scratch::SCRATCH;

/// Reports what a connection carries, under the policy then in force.
struct Reporter {
    info: ConnectionInfo,
    engine: Box<dyn Fn() -> Engine>,
}

impl Reporter {
    fn report(&self, event: Event) {
        let (engine, connection) = ((self.engine)(), &self.info.connection);
        let (verdict, request) = SCRATCH.with_borrow_mut(|scratch| match event {
            Event::Request(head) => {
                let mut head = Head::from(http::Request::from_parts(*head, ()));
                let verdict = engine.check_http(connection, &mut head, SystemTime::now(), scratch);
                (verdict, Some(head))
            }
            Event::Opaque(Protocol::Tls(Some(name))) if self.info.identity.is_none() => {
                let connection = connection.clone().with_sni(&name);
                (engine.check_tcp(&connection, scratch), None)
            }
            Event::Opaque(_) => (engine.check_tcp(connection, scratch), None),
        });
        self.info
            .access_log(request.as_ref())
            .audit_and_dry_run(&verdict);
    }
}

/// Reports the dry-run and AUDIT rules that one connection meets.
pub struct Observer {
    reporter: Reporter,
    parser: RequestParser,
    has_server_spoken: bool,
    limits: Arc<RelayLimits>,
    /// What the memory budget has been told of the parser's buffer.
    charged: usize,
}

impl Observer {
    /// Makes an observer, which sees nothing until an [`Observed`] has it.
    pub fn new(
        info: ConnectionInfo,
        policy: watch::Receiver<Arc<impl AsRef<Engine> + 'static>>,
        limits: Arc<RelayLimits>,
    ) -> Box<Self> {
        let engine = Box::new(move || (**policy.borrow()).as_ref().clone());
        Box::new(Self {
            reporter: Reporter { info, engine },
            parser: RequestParser::default(),
            has_server_spoken: false,
            limits,
            charged: 0,
        })
    }

    /// False once there is nothing more to see, or traffic needs the memory.
    fn on_data(&mut self, is_from_client: bool, bytes: &[u8]) -> bool {
        if !is_from_client {
            let is_server_first = !mem::replace(&mut self.has_server_spoken, true)
                && self.parser.is_undecided()
                && sniff::is_greeting(bytes);
            if is_server_first {
                self.reporter.report(Event::Opaque(Protocol::Other));
            }
            return !is_server_first;
        }
        self.parser
            .push(bytes, &mut |event| self.reporter.report(event));
        let wanted = self.parser.held_bytes() / BufferAccount::UNIT * BufferAccount::UNIT;
        if self.parser.is_done() || (wanted > 0 && self.limits.memory.is_tight()) {
            return false;
        }
        self.charge(wanted);
        true
    }

    fn charge(&mut self, bytes: usize) {
        match mem::replace(&mut self.charged, bytes) {
            before if before < bytes => self.limits.memory.hold(bytes - before),
            before if before > bytes => self.limits.memory.release(before - bytes),
            _ => {}
        }
    }
}

impl Drop for Observer {
    fn drop(&mut self) {
        self.charge(0);
    }
}

/// A connection whose bytes an [`Observer`] sees, for as long as it has one.
pub struct Observed<E> {
    io: E,
    faces_client: bool,
    observer: Option<Box<Observer>>,
}

impl<E> Observed<E> {
    /// Wraps the connection from the client.
    pub fn client(io: E, observer: Option<Box<Observer>>) -> Self {
        Self {
            io,
            faces_client: true,
            observer,
        }
    }

    /// Wraps the connection to the server.
    pub fn server(io: E, observer: Option<Box<Observer>>) -> Self {
        Self {
            io,
            faces_client: false,
            observer,
        }
    }

    fn observe(&mut self, was_read: bool, bytes: &[u8]) {
        let is_from_client = was_read == self.faces_client;
        self.observer
            .take_if(|it| !bytes.is_empty() && !it.on_data(is_from_client, bytes));
    }
}

impl<E: Io> Io for Observed<E> {
    fn reset_on_drop(&mut self) {
        self.io.reset_on_drop();
    }

    fn close_on_drop(&mut self) {
        self.io.close_on_drop();
    }

    fn take_error(&mut self) -> Option<io::Error> {
        self.io.take_error()
    }

    fn delivered(&self) -> Option<u64> {
        self.io.delivered()
    }
}

impl<E: Io> AsyncRead for Observed<E> {
    fn poll_read(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        buf: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        let before = buf.filled().len();
        ready!(Pin::new(&mut self.io).poll_read(cx, buf))?;
        self.observe(true, &buf.filled()[before..]);
        Poll::Ready(Ok(()))
    }
}

impl<E: Io> AsyncWrite for Observed<E> {
    fn poll_write(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        buf: &[u8],
    ) -> Poll<io::Result<usize>> {
        let written = ready!(Pin::new(&mut self.io).poll_write(cx, buf))?;
        self.observe(false, &buf[..written]);
        Poll::Ready(Ok(written))
    }

    fn poll_write_vectored(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        bufs: &[IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        let written = ready!(Pin::new(&mut self.io).poll_write_vectored(cx, bufs))?;
        if self.observer.is_some() {
            let mut left = written;
            for buf in bufs {
                let part = &buf[..left.min(buf.len())];
                self.observe(false, part);
                left -= part.len();
            }
        }
        Poll::Ready(Ok(written))
    }

    fn is_write_vectored(&self) -> bool {
        self.io.is_write_vectored()
    }

    fn poll_flush(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.io).poll_flush(cx)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.io).poll_shutdown(cx)
    }
}
