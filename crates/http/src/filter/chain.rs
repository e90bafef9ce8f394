//! The order of the filters, and what each outcome means for the request.

use std::fmt::Display;

use bytes::Bytes;
use culvert_policy::{Engine, Verdict};
use http::request::Parts;
use http::{HeaderMap, Response, response};
use tracing::debug;

use super::state::RequestState;
use super::upgrade::{self, Upgrade};
use super::validate::{self, Invalid};
use crate::context::ConnectionInfo;
use crate::local_reply::LocalReply;
use crate::scratch::SCRATCH;

/// The scope of the `debug` events. As in the access log, none holds a query or a header.
const SCOPE: &str = "http";

/// The filters of one connection, under the policy in force.
pub(crate) struct FilterChain {
    pub(crate) info: ConnectionInfo,
    pub(crate) engine: Engine,
}

/// What the driver must do with the head that it gave to the chain.
#[derive(Debug, PartialEq, Eq)]
#[must_use]
pub(crate) enum Step {
    /// Send it on, as the filters have left it.
    Forward,
    /// Drop it, and answer the client with this.
    Reply(LocalReply),
}

/// What the request filters made of a valid request.
struct Outcome<'e> {
    upgrade: Upgrade,
    verdict: Verdict<'e>,
}

impl FilterChain {
    /// Checks a new request, and edits its head into the one that the application must receive.
    pub(crate) fn on_request(&self, request: &mut RequestState, head: &mut Parts) -> Step {
        debug!(
            target: SCOPE,
            request = request.id,
            version = ?head.version,
            method = head.method.as_str(),
            path = head.uri.path(),
            "request received"
        );
        let Outcome { upgrade, verdict } = match self.request_filters(request, head) {
            Ok(outcome) => outcome,
            Err(invalid) => {
                self.on_malformed(&invalid);
                return Step::Reply(LocalReply::BAD_REQUEST);
            }
        };
        debug!(
            target: SCOPE,
            request = request.id,
            path = head.uri.path(),
            decision = verdict.decision().as_str(),
            reason = %verdict,
            "request checked"
        );
        let log = self.info.access_log(Some(head));
        log.request_checked(&verdict);
        if !verdict.is_allowed() {
            return Step::Reply(LocalReply::from(&verdict));
        }
        match upgrade {
            Upgrade::None => {}
            Upgrade::WebSocket => request.offers_websocket = true,
            Upgrade::Removed(protocol) => log.upgrade_removed(&protocol),
        }
        Step::Forward
    }

    /// The request filters, in order. They log and count nothing, since [`Self::recheck`] runs them
    /// again. Policy comes last, so that it sees the head that the application will.
    fn request_filters(
        &self,
        request: &RequestState,
        head: &mut Parts,
    ) -> Result<Outcome<'_>, Invalid> {
        validate::request(head)?;
        let upgrade = upgrade::keep_only_websocket(head, request.can_upgrade());
        // The engine's stages are the peer, normalization, tokens, DENY and ALLOW.
        let verdict = SCRATCH.with_borrow_mut(|scratch| {
            self.engine
                .check_http(&self.info.connection, head, request.started, scratch)
        });
        Ok(Outcome { upgrade, verdict })
    }

    /// Removes the fields that only the proxy may write. Some servers merge trailers into headers.
    pub(crate) fn on_request_trailers(&self, trailers: &mut HeaderMap) {
        let is_forged = |name: &&_| self.engine.writes_header(name);
        let forged: Vec<_> = trailers.keys().filter(is_forged).cloned().collect();
        for name in forged {
            trailers.remove(name);
        }
    }

    /// Checks the head of the application's final response.
    pub(crate) fn on_response(&self, request: &RequestState, head: &response::Parts) -> Step {
        let status = head.status.as_u16();
        debug!(target: SCOPE, request = request.id, status, "response received");
        if let Err(error) = upgrade::check_response(head, request.offers_websocket) {
            self.on_upstream_error(&error);
            return Step::Reply(LocalReply::BAD_GATEWAY);
        }
        Step::Forward
    }

    /// Makes the response that the proxy gives in the application's place.
    pub(crate) fn local_reply(&self, request: &RequestState, reply: LocalReply) -> Response<Bytes> {
        let status = reply.status.as_u16();
        debug!(target: SCOPE, request = request.id, status, "local reply");
        reply.response(request.reply_format)
    }

    /// Notes that a forwarded request is over, in whatever way.
    pub(crate) fn on_end(&self, request: &RequestState) {
        debug!(target: SCOPE, request = request.id, "request ended");
    }

    /// Checks an open request after a change of policy. An error says why it must be cut.
    pub(crate) fn recheck(&self, request: &RequestState) -> Result<(), String> {
        let mut head = request
            .original_head()
            .ok_or("the request's head cannot be read again")?;
        let outcome = self.request_filters(request, &mut head);
        let verdict = outcome.map_err(|invalid| invalid.to_string())?.verdict;
        debug!(
            target: SCOPE,
            request = request.id,
            decision = verdict.decision().as_str(),
            reason = %verdict,
            "request checked again"
        );
        if verdict.is_allowed() {
            return Ok(());
        }
        self.info.access_log(Some(&head)).revoked(&verdict);
        Err(verdict.to_string())
    }

    /// Reports a request that is refused before policy can be asked.
    pub(crate) fn on_malformed(&self, why: &dyn Display) {
        self.info.access_log(None).malformed(why);
    }

    /// Reports a request to which the application gave no usable response.
    pub(crate) fn on_upstream_error(&self, why: &dyn Display) {
        self.info.access_log(None).upstream_failed(why);
    }
}
