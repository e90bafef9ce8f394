//! What the filters remember of one request.

use std::time::SystemTime;

use culvert_codec::codec;
use culvert_policy::ext_authz::Answer;
use culvert_proto::head::Head;
use culvert_proto::stats::RequestStats;

/// A request's number on its connection, from 1.
pub(crate) type RequestId = u32;

/// One request in progress, as plain data.
#[derive(Clone)]
pub(crate) struct RequestState {
    pub(crate) id: RequestId,
    pub(crate) stats: RequestStats,
    /// The filters remove tokens and rewrite the path, so the head that is forwarded could not be
    /// checked again.
    pub(super) head: Head,
    pub(super) has_body: bool,
    /// It is checked again as of this time, so that an unrelated change of policy does not cut a
    /// long request whose token has since expired.
    pub(super) started: SystemTime,
    /// Whether the application is offered the upgrade that `head` names.
    pub(super) offers_upgrade: bool,
    /// What came of asking a CUSTOM policy's provider. Later verdicts use it again.
    pub(super) answer: Option<Box<Answer>>,
    pub(super) has_waited_for_keys: bool,
    /// Whether it is in the metrics and the log already.
    pub(super) is_reported: bool,
}

impl RequestState {
    /// The head as the client sent it, but for an `x-request-id` that the filters have given it.
    pub(crate) fn head(&self) -> &Head {
        &self.head
    }

    /// Gives its head's memory to a later request.
    pub(crate) fn recycle(&mut self) {
        crate::pool::recycle_head(std::mem::take(&mut self.head));
    }

    /// The memory that it holds besides its own size.
    pub(crate) fn held_bytes(&self) -> usize {
        self.head.capacity() + self.answer.as_ref().map_or(0, |it| it.held_bytes())
    }
}

codec! {
    struct RequestState {
        id, stats, head, has_body, started, offers_upgrade, answer, has_waited_for_keys, is_reported,
    }
}
