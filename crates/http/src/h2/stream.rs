//! One request and its response.

use culvert_codec::codec;
use culvert_proto::h2::{ErrorCode, StreamId, TokenBucket};
use culvert_proto::head::Head;

use super::flow::Flow;
use crate::filter::RequestState;
use crate::machine::{Side, Turn, UpstreamId};

/// What an honest client may follow a part of a response with: a ping and a reset.
const TOKENS_PER_PART: u32 = 2;

/// It may also update the stream's window and the connection's, after each 512 bytes of a frame.
const REPLIES_PER_PART: u32 = 64;

#[derive(Clone)]
pub(super) struct Stream {
    pub(super) request: RequestState,
    pub(super) route: Route,
    pub(super) upload: Flow,
    pub(super) download: Flow,
    /// Whether the client has been sent the head of a final response.
    pub(super) has_response: bool,
    /// What a client that is still sending is told, once it has the whole response.
    pub(super) stop_code: ErrorCode,
    /// What the connection's count of held bytes has for this stream.
    pub(super) charged: usize,
}

/// How far a request has come on its way to the application.
#[derive(Clone)]
pub(super) enum Route {
    /// The filters have yet to decide.
    Undecided,
    /// It is allowed, and this head waits for a stream.
    Queued(Box<Head>),
    /// It has this stream on this connection.
    Open(UpstreamId, StreamId),
    /// That stream is over, and some of the response has yet to reach the client.
    Closed,
    /// The proxy answers it.
    Local,
}

impl Stream {
    pub(super) fn new(request: RequestState) -> Self {
        Self {
            request,
            route: Route::Undecided,
            upload: Flow::new(),
            download: Flow::new(),
            has_response: false,
            stop_code: ErrorCode::NO_ERROR,
            charged: 0,
        }
    }

    /// Whether the client is done with it, although some of its upload may be on its way still.
    pub(super) fn is_closed_for_client(&self) -> bool {
        self.upload.has_source_ended && self.download.is_done
    }

    /// Whether it has a stream on this connection to the application.
    pub(super) fn is_on(&self, side: Side) -> bool {
        matches!(self.route, Route::Open(upstream, _) if Side::Upstream(upstream) == side)
    }

    pub(super) fn flow_to(&mut self, side: Side) -> &mut Flow {
        match side {
            Side::Client => &mut self.download,
            Side::Upstream(_) => &mut self.upload,
        }
    }

    /// Notes that the client was sent a part of the response, unless `len` is zero.
    pub(super) fn note_sent(&mut self, len: usize, bucket: &mut TokenBucket, turn: &mut Turn<'_>) {
        if len > 0 {
            self.request.stats.response_bytes += len as u64;
            bucket.add(TOKENS_PER_PART);
            bucket.expect_replies(REPLIES_PER_PART);
            turn.note_progress();
        }
    }

    pub(super) fn held_bytes(&self) -> usize {
        let queued = match &self.route {
            Route::Queued(head) => head.capacity(),
            _ => 0,
        };
        let heads = self.request.held_bytes() + queued;
        size_of::<Self>() + heads + self.upload.held_bytes() + self.download.held_bytes()
    }
}

codec! {
    struct Stream {
        request, route, upload, download, has_response, stop_code,
    } skip { charged } then(|it: &mut Self| it.charged = it.held_bytes())
}

codec! { enum Route { Undecided, Queued(head), Open(upstream, stream), Closed, Local } }
