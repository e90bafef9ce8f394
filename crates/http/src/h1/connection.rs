//! The life of an HTTP/1 connection: bursts of requests, the pauses between them, and its end.

use std::cell::RefCell;
use std::future::poll_fn;
use std::io;
use std::pin::{Pin, pin};
use std::rc::Rc;
use std::sync::Arc;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use culvert_net::{BufferedIo, Io, Limit};
use culvert_proto::h1::{MAX_HEADERS, Malformed};
use hyper::server::conn::http1::Builder;
use hyper::service::service_fn;
use hyper_util::rt::TokioIo;
use tokio::io::{AsyncWriteExt, join};
use tokio::net::TcpStream;
use tokio::time::{Instant, Sleep, sleep, timeout};

use super::reader::{ReadState, RequestReader};
use super::service::ProxyService;
use super::upstream::Upstream;
use super::writer::Writer;
use crate::manager::ConnectionManager;
use crate::{Error, limits};

/// A burst ends after one to two of these without a request. Setting hyper up again takes a few
/// microseconds, far less than waking up for the request does.
const BURST_GAP: Duration = Duration::from_millis(250);

pub(crate) async fn serve<D: Io>(
    manager: Rc<ConnectionManager>,
    downstream: BufferedIo<D>,
    upstream: BufferedIo<TcpStream>,
) -> Result<(), Error> {
    let connection = Connection {
        downstream,
        read_state: Rc::new(RefCell::new(ReadState::new())),
        service: Rc::new(ProxyService {
            manager,
            upstream: Upstream::new(upstream),
            progress: Rc::default(),
            active: RefCell::default(),
            upgraded: false.into(),
            informational: Arc::default(),
            to_downstream: Rc::default(),
        }),
    };
    while connection.next_head().await? {
        // hyper has a buffer for reading and one for writing.
        let behind = &connection.service.manager.account.behind_blocked_side;
        let without_hyper = behind.replace(behind.get() + 2 * limits::HTTP1_BUFFER_BYTES);
        let end = Box::pin(connection.burst()).await?;
        behind.set(without_hyper);
        match end {
            BurstEnd::Quiet => connection.service.upstream.release_buffers(),
            BurstEnd::Closed => break,
            BurstEnd::Upgraded => {
                let upstream = connection.service.upstream.io();
                return Ok(
                    culvert_net::relay_buffered(&connection.downstream, &upstream, ()).await?,
                );
            }
        }
    }
    Box::pin(connection.close()).await
}

/// A *burst* is a run of requests with no long pause. hyper exists only during one.
struct Connection<D: Io> {
    downstream: BufferedIo<D>,
    read_state: Rc<RefCell<ReadState>>,
    service: Rc<ProxyService>,
}

enum BurstEnd {
    Quiet,
    Closed,
    Upgraded,
}

impl<D: Io> Connection<D> {
    /// Waits between bursts. False means that no request will come.
    async fn next_head(&self) -> Result<bool, Error> {
        let mut deadline = None;
        poll_fn(|cx| {
            self.service.upstream.drive(cx);
            let head = self.poll_head(cx);
            if head.is_ready() || self.downstream.side().held.is_empty() {
                return head;
            }
            let deadline = deadline.get_or_insert_with(|| Box::pin(sleep(limits::HEAD_TIME)));
            ready!(deadline.as_mut().poll(cx));
            self.service.manager.account.hit(Limit::Deadline);
            Poll::Ready(Err(Error::HeadTimeout))
        })
        .await
    }

    fn poll_head(&self, cx: &mut Context<'_>) -> Poll<Result<bool, Error>> {
        let ProxyService {
            manager, upstream, ..
        } = &*self.service;
        let mut downstream = self.downstream.side();
        let head = self
            .read_state
            .borrow_mut()
            .poll_head(cx, &mut downstream)?;
        // The client sees the application's close as it would without us.
        let closing = upstream.is_closed() || manager.is_draining();
        if head.is_pending() && downstream.held.is_empty() && closing {
            return Poll::Ready(Ok(false));
        }
        head.map(Ok)
    }

    /// Serves requests, from the head that is ready until the connection falls quiet or ends.
    async fn burst(&self) -> Result<BurstEnd, Error> {
        let reader = RequestReader {
            downstream: self.downstream.clone(),
            state: self.read_state.clone(),
        };
        let writer = Writer {
            io: self.downstream.clone(),
            extra_writes: self.service.to_downstream.clone(),
        };
        let hyper_service = service_fn(|request| {
            let raw_head = self.read_state.borrow_mut().take_raw_head();
            self.service.clone().call(request, raw_head)
        });
        let mut server = pin!(
            Builder::new()
                .half_close(true)
                .auto_date_header(false)
                .header_read_timeout(None)
                .max_headers(MAX_HEADERS)
                .preserve_header_case(true)
                .max_buf_size(limits::HTTP1_BUFFER_BYTES)
                .serve_connection(TokioIo::new(join(reader, writer)), hyper_service)
        );
        let mut gap = pin!(sleep(BURST_GAP));
        let mut served_since_tick = false;
        poll_fn(|cx| {
            self.service.upstream.drive(cx);
            self.service
                .pass_on_informational(self.downstream.side().blocked);
            loop {
                if self.is_idle() {
                    self.service.active.take();
                    match self.poll_head(cx)? {
                        Poll::Ready(true) => served_since_tick = true,
                        Poll::Ready(false) => return Poll::Ready(Ok(BurstEnd::Closed)),
                        Poll::Pending => {
                            ready!(poll_quiet(cx, gap.as_mut(), &mut served_since_tick));
                            return Poll::Ready(Ok(BurstEnd::Quiet));
                        }
                    }
                }
                let served = server.as_mut().poll(cx);
                if let Some(kind) = self.downstream.side().write_failure {
                    return Poll::Ready(Err(io::Error::from(kind).into()));
                }
                if let Poll::Ready(result) = served {
                    return Poll::Ready(self.server_ended(result));
                }
                if !self.is_idle() {
                    return self.poll_during_exchange(cx);
                }
            }
        })
        .await
    }

    fn is_idle(&self) -> bool {
        let busy = self.service.progress.responding.get()
            || self.is_uploading()
            || self.downstream.side().blocked;
        !busy && !self.service.upgraded.get() && self.read_state.borrow().is_between_requests()
    }

    /// An upload can outlast its answer, and hyper lets go of a body before it has written it all.
    fn is_uploading(&self) -> bool {
        self.service.progress.uploading.get() || self.service.upstream.has_unwritten_bytes()
    }

    /// Passes on the rest of a request that has been read whole.
    async fn finish_upload(&self) -> io::Result<()> {
        let upstream = &self.service.upstream;
        poll_fn(|cx| {
            upstream.drive(cx);
            match self.is_uploading() && !upstream.is_closed() {
                true => self.downstream.side().poll_reset(cx).map(Err),
                false => Poll::Ready(Ok(())),
            }
        })
        .await?;
        let io = upstream.io();
        if !io.side().blocked {
            io.side().close_on_drop();
        }
        Ok(())
    }

    fn server_ended(&self, result: hyper::Result<()>) -> Result<BurstEnd, Error> {
        // hyper does not wait for its last bytes to be written when it fails or upgrades.
        let written = !self.downstream.side().blocked;
        match result {
            Ok(()) if !written => Err(io::Error::from(io::ErrorKind::WriteZero).into()),
            Ok(()) if self.service.upgraded.get() => Ok(BurstEnd::Upgraded),
            Ok(()) => Ok(BurstEnd::Closed),
            Err(error) if error.is_parse() && written => {
                self.service.manager.filters().on_malformed(&error);
                Ok(BurstEnd::Closed)
            }
            Err(error) => Err(Error::Http1(error)),
        }
    }

    /// Watches the client while hyper does not: for a body sent without waiting, a FIN or a reset.
    fn poll_during_exchange(&self, cx: &mut Context<'_>) -> Poll<Result<BurstEnd, Error>> {
        let progress = &self.service.progress;
        let mut downstream = self.downstream.side();
        let awaiting_continue = progress.is_awaiting_continue();
        let request_read = self.read_state.borrow().is_between_requests();
        if (request_read || awaiting_continue) && downstream.held.is_empty() {
            let _ = downstream.poll_fill(cx)?;
        }
        let unwatched = downstream.ended || !downstream.held.is_empty();
        if awaiting_continue && !progress.responding.get() && !downstream.blocked {
            return Poll::Ready(Ok(BurstEnd::Closed));
        }
        if awaiting_continue && unwatched {
            progress.awaiting_continue.take();
            cx.waker().wake_by_ref();
        }
        let upstream = self.service.upstream.io();
        let mut upstream = upstream.side();
        if downstream.ended
            && downstream.held.is_empty()
            && !progress.uploading.get()
            && !upstream.blocked
        {
            let _ = upstream.poll_finish(cx);
        }
        if unwatched || upstream.blocked {
            return downstream.poll_reset(cx).map(|error| Err(error.into()));
        }
        Poll::Pending
    }

    async fn close(self) -> Result<(), Error> {
        if self.read_state.borrow().is_between_requests() {
            self.finish_upload().await?;
        }
        let Self {
            mut downstream,
            read_state,
            service,
        } = self;
        let malformed = read_state.borrow().malformed;
        if let Some(malformed) = malformed {
            service.manager.filters().on_malformed(&malformed);
        }
        if matches!(malformed, Some(Malformed::HeadTooLarge)) {
            service.manager.account.hit(Limit::HeaderSize);
        }
        drop(service);
        let status = match malformed {
            // A bad chunk is answered through hyper, if at all: a response may be under way.
            None | Some(Malformed::Chunk) => None,
            Some(Malformed::HeadTooLarge) => Some("431 Request Header Fields Too Large"),
            Some(_) => Some("400 Bad Request"),
        };
        if let Some(status) = status {
            let answer =
                format!("HTTP/1.1 {status}\r\nconnection: close\r\ncontent-length: 0\r\n\r\n");
            let write = timeout(limits::HEAD_TIME, downstream.write_all(answer.as_bytes()));
            write.await.map_err(io::Error::from)??;
        }
        downstream.close(limits::LINGER_TIME).await;
        Ok(())
    }
}

/// Ready once a whole gap has passed with no request. A busy connection sets its timer once per
/// gap, not once per request.
fn poll_quiet(cx: &mut Context<'_>, mut gap: Pin<&mut Sleep>, served: &mut bool) -> Poll<()> {
    loop {
        ready!(gap.as_mut().poll(cx));
        if !std::mem::take(served) {
            return Poll::Ready(());
        }
        gap.as_mut().reset(Instant::now() + BURST_GAP);
    }
}
