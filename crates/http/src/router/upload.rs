//! A request's body on its way to an endpoint, and the copy that lets it be sent again.

use std::task::{Context, Poll, ready};

use culvert_proto::head::Head;

use super::frame::{Broken, Fault, Frame, Pump, Stream};
use super::limits;

pub(super) struct Upload {
    has_body: bool,
    /// All that has been read so far, for as long as that fits in `room`.
    copy: Option<Vec<Frame>>,
    room: usize,
    /// How much of the copy this try has sent.
    position: usize,
    /// Whether the caller has sent all of it.
    is_read: bool,
    /// `None` once this try has sent all of it, or its endpoint takes no more.
    pump: Option<Pump>,
    /// The bytes that have been read, and those of them that the copy holds.
    pub(super) bytes: usize,
    held: usize,
}

impl Upload {
    pub(super) fn new(has_body: bool) -> Self {
        Self {
            has_body,
            copy: Some(Vec::new()),
            room: limits::REPLAY_BYTES,
            position: 0,
            is_read: !has_body,
            pump: None,
            bytes: 0,
            held: 0,
        }
    }

    pub(super) fn has_body(&self) -> bool {
        self.has_body
    }

    /// Keeps a copy of up to this many bytes.
    pub(super) fn set_room(&mut self, room: usize) {
        self.room = room;
        if self.held > room
            && self.position > 0
            && self
                .copy
                .as_ref()
                .is_some_and(|it| it.len() == self.position)
        {
            (self.copy, self.held) = (None, 0);
        }
    }

    /// Whether its endpoint has taken all that the caller has sent, and there is more to come.
    pub(super) fn awaits_caller(&self) -> bool {
        !self.is_read && self.pump.as_ref().is_some_and(|it| !it.is_blocked)
    }

    /// Whether another try could send all of it.
    pub(super) fn can_restart(&self) -> bool {
        self.copy.is_some()
    }

    /// Begins a try.
    pub(super) fn restart(&mut self) {
        (self.position, self.pump) = (0, Some(Pump::new(self.has_body)));
    }

    /// Goes on with what a caller sends after an upgrade.
    pub(super) fn resume_upgraded(&mut self) {
        (self.copy, self.pump) = (None, Some(Pump::new(true)));
    }

    /// The whole body, once it has been read and if it fits.
    pub(super) fn whole(&self) -> Option<&[Frame]> {
        self.copy.as_deref().filter(|_| self.is_read)
    }

    /// The most memory that it holds, with what waits behind it.
    pub(super) fn held_bytes(&self) -> usize {
        let is_blocked = match &self.pump {
            Some(pump) => pump.is_blocked,
            None => !self.can_read_ahead(),
        };
        self.held + usize::from(is_blocked && !self.is_read) * limits::BLOCKED_BYTES
    }

    fn can_read_ahead(&self) -> bool {
        self.copy.is_some() && self.held < limits::READ_AHEAD_BYTES
    }

    /// Adds to the copy while no try is under way, which shows how much the caller has sent.
    pub(super) fn read_ahead(
        &mut self,
        cx: &mut Context<'_>,
        from: &mut impl Stream,
    ) -> Result<(), Fault> {
        self.pump = None;
        while !self.is_read
            && self.can_read_ahead()
            && let Poll::Ready(frame) = from.poll_frame(cx)?
        {
            self.count(&frame);
            self.copy.get_or_insert_default().push(frame);
        }
        Ok(())
    }

    /// Ready once the endpoint has all of it, or takes no more. An error is the caller's fault.
    pub(super) fn poll(
        &mut self,
        cx: &mut Context<'_>,
        (from, to): (&mut impl Stream, &mut impl Stream),
        mut on_trailers: impl FnMut(&mut Head),
    ) -> Poll<Result<(), Fault>> {
        let Some(mut pump) = self.pump.take() else {
            return Poll::Ready(Ok(()));
        };
        let next = |cx: &mut Context<'_>| {
            let mut frame = match self.copy.as_ref().and_then(|it| it.get(self.position)) {
                Some(frame) => frame.clone(),
                None => {
                    let frame = ready!(from.poll_frame(cx))?;
                    self.keep(&frame);
                    frame
                }
            };
            self.position += 1;
            if let Frame::End(Some(trailers)) = &mut frame {
                on_trailers(trailers);
            }
            Poll::Ready(Ok(frame))
        };
        Poll::Ready(match pump.poll(cx, next, to) {
            // An endpoint that has stopped reading may still have answered.
            Poll::Ready(Ok(()) | Err(Broken::Sink(_))) => Ok(()),
            Poll::Ready(Err(Broken::Source(fault))) => Err(fault),
            Poll::Pending => {
                self.pump = Some(pump);
                return Poll::Pending;
            }
        })
    }

    fn count(&mut self, frame: &Frame) {
        self.is_read = matches!(frame, Frame::End(_));
        self.bytes += frame.len();
        self.held += size_of::<Frame>() + frame.len();
    }

    fn keep(&mut self, frame: &Frame) {
        self.count(frame);
        match &mut self.copy {
            Some(copy) if self.held <= self.room => copy.push(frame.clone()),
            _ => (self.copy, self.held) = (None, 0),
        }
    }
}
