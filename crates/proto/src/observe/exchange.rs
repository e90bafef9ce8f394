//! The requests whose responses have not ended.

use std::collections::VecDeque;
use std::time::Instant;

use culvert_codec::codec;

use super::event::{Detail, Event, Stop, Turn};
use crate::h2::StreamId;
use crate::head::Head;
use crate::stats::{RequestStats, ResponseFlag};

/// What the open requests of one connection may take to remember. That is over 30,000 of them, or
/// some 4,000 with heads of the usual size.
pub const MAX_OPEN_BYTES: usize = 4 << 20;

#[derive(Clone, Debug)]
pub(super) struct Exchange {
    /// 0 in HTTP/1.
    pub(super) stream: StreamId,
    pub(super) stats: RequestStats,
    pub(super) is_head: bool,
    pub(super) is_connect: bool,
    head: Option<Box<Head>>,
}

/// In the order in which they began, which is also that of their streams.
#[derive(Clone, Debug)]
pub(super) struct Exchanges {
    detail: Detail,
    open: VecDeque<Exchange>,
    head_bytes: usize,
}

impl Exchanges {
    pub(super) fn new(detail: Detail) -> Self {
        Self {
            detail,
            open: VecDeque::new(),
            head_bytes: 0,
        }
    }

    pub(super) fn wants_outcomes(&self) -> bool {
        self.detail != Detail::Requests
    }

    /// The room for one request is kept, and counts as a part of the connection.
    pub(super) fn held_bytes(&self) -> usize {
        self.open.capacity().saturating_sub(1) * size_of::<Exchange>() + self.head_bytes
    }

    /// Reports the request in `turn.head`, which took `wire_bytes`.
    pub(super) fn start(
        &mut self,
        stream: StreamId,
        started: Instant,
        wire_bytes: usize,
        turn: &mut Turn<'_>,
    ) -> Result<(), Stop> {
        if stream == 0 || self.wants_outcomes() {
            let mut stats = RequestStats::new(started);
            stats.request_bytes = wire_bytes as u64;
            stats.set_content_type(turn.head.get("content-type").unwrap_or_default());
            let is_kept = self.detail == Detail::OutcomesWithHeads;
            let head = is_kept.then(|| Box::new(turn.head.clone()));
            self.head_bytes += head.as_deref().map_or(0, size);
            if self.open.is_empty() {
                self.open.reserve_exact(1);
            }
            self.open.push_back(Exchange {
                stream,
                stats,
                is_head: turn.head.method() == b"HEAD",
                is_connect: turn.head.method() == b"CONNECT",
                head,
            });
        }
        (turn.on_event)(Event::Request(turn.head));
        match self.held_bytes() {
            ..=MAX_OPEN_BYTES => Ok(()),
            _ => Err(Stop::TooManyRequests),
        }
    }

    pub(super) fn oldest(&mut self) -> Option<&mut Exchange> {
        self.open.front_mut()
    }

    pub(super) fn newest(&mut self) -> Option<&mut Exchange> {
        self.open.back_mut()
    }

    /// The position and the stats of the request on `stream`, if it is open.
    pub(super) fn find(&mut self, stream: StreamId) -> Option<(usize, &mut RequestStats)> {
        let found = self.open.binary_search_by_key(&stream, |it| it.stream);
        found.ok().map(|index| (index, &mut self.open[index].stats))
    }

    pub(super) fn len(&self) -> usize {
        self.open.len()
    }

    /// Reports the end of the request at `index`.
    pub(super) fn end(&mut self, index: usize, flag: Option<ResponseFlag>, turn: &mut Turn<'_>) {
        if let Some(mut exchange) = self.open.remove(index) {
            exchange.stats.flag = flag;
            let head = exchange.head.as_deref();
            self.head_bytes -= head.map_or(0, size);
            (turn.on_event)(Event::Complete(&exchange.stats, head));
        }
        if self.open.is_empty() {
            self.open.shrink_to(1);
        }
    }

    pub(super) fn end_all(&mut self, flag: ResponseFlag, turn: &mut Turn<'_>) {
        while !self.open.is_empty() {
            self.end(0, Some(flag), turn);
        }
    }
}

fn size(head: &Head) -> usize {
    size_of::<Head>() + head.capacity()
}

codec! { struct Exchange { stream, stats, is_head, is_connect, head } }

codec! {
    struct Exchanges { detail, open } skip { head_bytes } then(|it: &mut Self| {
        it.head_bytes = (it.open.iter().filter_map(|it| it.head.as_deref()).map(size)).sum();
    })
}
