//! One open request: its caller's side, its deadlines, and its place in the metrics.

use std::future::poll_fn;
use std::pin::{Pin, pin};
use std::rc::Rc;
use std::task::{Context, Poll, ready};
use std::time::Instant;

use culvert_net::Charge;
use culvert_proto::head::Head;
use culvert_proto::stats::ResponseFlag;
use culvert_routes::Filters;
use tokio::time::{Sleep, sleep_until};

use super::caller::Downstream;
use super::connection::{Connection, Resolver, Subscription};
use super::failure::Failure;
use super::frame::{Broken, Frame, Pump, Stream, head_len};
use super::limits;
use super::mirror::Mirror;
use super::upload::Upload;
use super::upstream::Upstream;
use crate::filter::{RequestState, Step};
use crate::local_reply::LocalReply;
use crate::now::Now;
use crate::{RequestReporter, pool};

/// It is counted and logged when its response ends, or else when it is dropped.
pub(super) struct Request<'a, R: Resolver, D> {
    pub(super) connection: &'a Connection<R>,
    downstream: &'a mut D,
    pub(super) state: RequestState,
    head_bytes: usize,
    pub(super) upload: Upload,
    /// The copies to send once its body has been read.
    pub(super) mirrors: Vec<Mirror<R::Host>>,
    /// That of the endpoint that was tried last.
    pub(super) reporter: Option<Rc<dyn RequestReporter>>,
    /// For all tries, and for this one.
    pub(super) deadline: Option<Instant>,
    pub(super) try_deadline: Option<Instant>,
    timer: Option<Pin<Box<Sleep>>>,
    /// Present once policy has let it in.
    subscription: Option<Subscription<'a, R>>,
    pub(super) has_response: bool,
    charge: Charge,
}

impl<'a, R: Resolver, D: Downstream> Request<'a, R, D> {
    pub(super) fn new(
        connection: &'a Connection<R>,
        downstream: &'a mut D,
        mut head: Head,
        has_body: bool,
    ) -> Self {
        let head_bytes = head_len(&head);
        // The application spoke plain HTTP, whatever the mesh has put around it.
        if !head.contains("x-forwarded-proto") {
            let _ = head.append(b"x-forwarded-proto", b"http");
        }
        let state = (connection.chain.borrow_mut()).start(head, has_body, Now::read());
        Self {
            charge: connection.account.charge(0),
            connection,
            downstream,
            state,
            head_bytes,
            upload: Upload::new(has_body),
            mirrors: Vec::new(),
            reporter: None,
            deadline: None,
            try_deadline: None,
            timer: None,
            subscription: None,
            has_response: false,
        }
    }

    /// Puts it through the filter chain, and makes `head` the one that may be sent on.
    pub(super) async fn authorize(&mut self, head: &mut Head) -> Result<(), Failure> {
        let Connection { chain, call, .. } = self.connection;
        let mut step = chain.borrow().on_request(&mut self.state, head);
        loop {
            match step {
                Step::Forward => break,
                Step::Reply(reply) => return Err(Failure::Refused(reply.into(), None)),
                Step::Wait(question) => {
                    let answer = self.wait(call(question)).await?;
                    step = chain.borrow().resume(&mut self.state, answer, head);
                }
            }
        }
        self.subscription = Some(self.connection.subscribe());
        Ok(())
    }

    /// Runs `work`, unless the request is over first.
    pub(super) async fn wait<T>(&mut self, work: impl Future<Output = T>) -> Result<T, Failure> {
        let mut work = pin!(work);
        poll_fn(|cx| {
            self.check(cx)?;
            let done = work.as_mut().poll(cx);
            if done.is_pending() {
                (self.upload.read_ahead(cx, self.downstream)).map_err(Failure::Downstream)?;
                self.count_memory(0);
            }
            done.map(Ok)
        })
        .await
    }

    /// Fails if its caller has left, policy has changed against it, or a deadline has passed. Otherwise
    /// any of those wakes the task.
    fn check(&mut self, cx: &mut Context<'_>) -> Result<(), Failure> {
        if self
            .subscription
            .as_mut()
            .is_some_and(|it| it.has_changed(cx))
        {
            let chain = self.connection.chain.borrow();
            chain.recheck(&self.state).map_err(Failure::Revoked)?;
        }
        if let Poll::Ready(fault) = self.downstream.poll_gone(cx) {
            return Err(Failure::Downstream(fault));
        }
        let Some(due) = self.deadline.into_iter().chain(self.try_deadline).min() else {
            return Ok(());
        };
        let timer = (self.timer).get_or_insert_with(|| Box::pin(sleep_until(due.into())));
        if timer.deadline() != due.into() {
            timer.as_mut().reset(due.into());
        }
        match timer.as_mut().poll(cx) {
            Poll::Pending => Ok(()),
            Poll::Ready(()) if self.deadline == Some(due) => Err(Failure::Timeout),
            Poll::Ready(()) => Err(Failure::TryTimeout),
        }
    }

    fn count_memory(&mut self, of_response: usize) {
        let own = limits::REQUEST_BYTES + 2 * self.state.held_bytes();
        self.charge
            .set(own + self.upload.held_bytes() + of_response);
    }

    fn poll_upload(
        &mut self,
        cx: &mut Context<'_>,
        upstream: &mut Upstream,
    ) -> Poll<Result<(), Failure>> {
        let (Connection { chain, account, .. }, before) = (self.connection, self.upload.bytes);
        let on_trailers = |it: &mut Head| chain.borrow().on_request_trailers(&self.state, it);
        let sent = (self.upload).poll(cx, (self.downstream, upstream), on_trailers);
        if self.upload.bytes > before {
            account.note_progress();
        }
        self.start_mirrors();
        sent.map_err(Failure::Downstream)
    }

    /// Sends the copies, if the whole request is there.
    pub(super) fn start_mirrors(&mut self) {
        if let (false, Some(body)) = (self.mirrors.is_empty(), self.upload.whole()) {
            let (Connection { chain, account, .. }, mut body) = (self.connection, body.to_vec());
            if let Some(Frame::End(Some(trailers))) = body.last_mut() {
                chain.borrow().on_request_trailers(&self.state, trailers);
            }
            (self.mirrors.drain(..)).for_each(|it| it.start(&body, &account.limits));
        }
    }

    /// Sends its body until `upstream` gives a final response, and tells whether that has a body.
    pub(super) async fn response_head(
        &mut self,
        upstream: &mut Upstream,
    ) -> Result<(Head, bool), Failure> {
        self.upload.restart();
        poll_fn(|cx| {
            self.check(cx)?;
            let _ = self.poll_upload(cx, upstream)?;
            self.count_memory(0);
            loop {
                // An endpoint could otherwise fill memory with informational responses.
                ready!(self.downstream.poll_flush(cx)).map_err(Failure::Downstream)?;
                match ready!(upstream.poll_head(cx))? {
                    (
                        mut head @ Head {
                            status: 100 | 102..200,
                            ..
                        },
                        _,
                    ) => (self.downstream.send_informational(&mut head))
                        .map_err(Failure::Upstream)?,
                    response => return Poll::Ready(Ok(response)),
                }
            }
        })
        .await
    }

    /// Sends the head of a final response that is not a refusal, after `filters` have edited it.
    pub(super) fn send_head(
        &mut self,
        mut head: Head,
        has_body: bool,
        filters: &[&Filters],
    ) -> Result<(), Failure> {
        let refuse = |reply: LocalReply| Failure::Refused(reply.into(), None);
        (filters
            .iter()
            .try_for_each(|it| it.edit_response(&mut head)))
        .map_err(|_| refuse(LocalReply::BAD_GATEWAY))?;
        let chain = self.connection.chain.borrow();
        chain
            .on_response(&mut self.state, &mut head)
            .map_err(refuse)?;
        self.state.stats.response_bytes = head_len(&head) as u64;
        (self.downstream.send_head(&mut head, has_body)).map_err(Failure::Upstream)?;
        self.has_response = true;
        pool::recycle_head(head);
        Ok(())
    }

    /// Moves the rest of both bodies, after [`Self::send_head`].
    pub(super) async fn relay(
        &mut self,
        upstream: &mut Upstream,
        has_body: bool,
    ) -> Result<(), Failure> {
        let Connection { chain, account, .. } = self.connection;
        if self.state.stats.status == 101 {
            (self.deadline, self.try_deadline) = (None, None);
            self.upload.resume_upgraded();
        } else if self.mirrors.is_empty() {
            self.upload.set_room(0);
        }
        let mut download = Pump::new(has_body);
        poll_fn(|cx| {
            self.check(cx)?;
            let _ = self.poll_upload(cx, upstream)?;
            let next = |cx: &mut Context<'_>| {
                let frame = ready!(upstream.poll_frame(cx))?;
                if let Frame::End(Some(trailers)) = &frame {
                    chain
                        .borrow()
                        .on_response_trailers(&mut self.state, trailers);
                }
                self.state.stats.response_bytes += frame.len() as u64;
                account.note_progress();
                Poll::Ready(Ok(frame))
            };
            let moved = download.poll(cx, next, self.downstream);
            self.count_memory(usize::from(download.is_blocked) * limits::BLOCKED_BYTES);
            moved.map_err(|broken| match broken {
                Broken::Sink(fault) if !fault.is_malformed() => Failure::Downstream(fault),
                Broken::Source(fault) | Broken::Sink(fault) => Failure::Upstream(fault),
            })
        })
        .await?;

        // An application may answer first, and read the body afterwards.
        self.report();
        (self.deadline, self.try_deadline) = (None, None);
        if self.downstream.withholds_body() {
            return Ok(());
        }
        poll_fn(|cx| {
            // A caller that has its whole response may well leave.
            let checked = self.check(cx);
            if self.poll_upload(cx, upstream)?.is_ready() {
                return Poll::Ready(Ok(()));
            }
            checked?;
            upstream.poll_gone(cx).map(|_| Ok(()))
        })
        .await
    }

    /// Answers in an endpoint's place.
    pub(super) async fn reply(
        &mut self,
        reply: LocalReply,
        filters: &[&Filters],
    ) -> Result<(), Failure> {
        let mut head = pool::head();
        let body = (self.connection.chain.borrow()).local_reply(&mut self.state, reply, &mut head);
        for filters in filters {
            let _ = filters.edit_response(&mut head);
        }
        self.state.stats.response_bytes = (head_len(&head) + body.len()) as u64;
        let mut sent = self.downstream.send_head(&mut head, !body.is_empty());
        if !body.is_empty() {
            sent = sent
                .and_then(|()| self.downstream.send(Frame::Data(body)))
                .and_then(|()| self.downstream.send(Frame::End(None)));
        }
        pool::recycle_head(head);
        sent.map_err(Failure::Downstream)?;
        self.flush().await
    }

    /// Waits until the caller has all of a response that the proxy has made.
    pub(super) async fn flush(&mut self) -> Result<(), Failure> {
        self.report();
        let flushed = poll_fn(|cx| self.downstream.poll_flush(cx));
        flushed.await.map_err(Failure::Downstream)
    }
}

impl<R: Resolver, D> Request<'_, R, D> {
    /// Counts and logs it, unless that has been done.
    pub(super) fn report(&mut self) {
        let chain = self.connection.chain.borrow();
        self.state.stats.request_bytes = (self.head_bytes + self.upload.bytes) as u64;
        let reporter = self.reporter.as_deref().unwrap_or(&*chain.info.reporter);
        chain.report(reporter, &mut self.state, Instant::now);
    }
}

impl<R: Resolver, D> Drop for Request<'_, R, D> {
    fn drop(&mut self) {
        self.state
            .stats
            .set_flag(ResponseFlag::DownstreamTermination);
        self.report();
        self.state.recycle();
    }
}
