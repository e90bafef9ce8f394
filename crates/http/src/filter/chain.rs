//! The order of the filters, and what each outcome means for the request.

use std::fmt::Display;
use std::mem;
use std::time::Instant;

use bytes::Bytes;
use culvert_ext_authz::Check;
use culvert_policy::{CustomRefusal, Engine, Reason, Verdict, ext_authz};
use culvert_proto::h1::Framing;
use culvert_proto::head::Head;
use culvert_proto::stats::RequestStats;
use tracing::debug;

use super::call::{Answer, Call};
use super::state::{RequestId, RequestState};
use super::upgrade::{self, Upgrade};
use super::validate::{self, Invalid};
use crate::access_log::{path, text};
use crate::context::ConnectionInfo;
use crate::local_reply::LocalReply;
use crate::now::Now;
use crate::reporter::RequestReporter;
use crate::scratch::SCRATCH;

/// The scope of the `debug` events. As in the access log, none holds a query or a header.
const SCOPE: &str = "http";

const REQUEST_ID: &str = "x-request-id";

/// The filters of one connection, under the policy in force.
pub(crate) struct FilterChain {
    pub(crate) info: ConnectionInfo,
    pub(crate) engine: Engine,
    pub(crate) last_request: RequestId,
}

/// What a machine must do with a request.
#[derive(Debug, PartialEq, Eq)]
#[must_use]
pub(crate) enum Step {
    /// Send on the head that the filters have written.
    Forward,
    /// Drop it, and answer the client with this.
    Reply(LocalReply),
    /// Hold it, have this call made, and give the answer to [`FilterChain::resume`].
    Wait(Call),
}

/// What the request filters made of a valid request.
struct Outcome<'e> {
    upgrade: Upgrade,
    verdict: Verdict<'e>,
}

impl FilterChain {
    pub(crate) fn new(info: ConnectionInfo, engine: Engine) -> Self {
        Self {
            info,
            engine,
            last_request: 0,
        }
    }

    /// Begins a request, which [`Self::on_end`] must end. `head` is empty if it could not be read.
    pub(crate) fn start(&mut self, head: Head, has_body: bool, now: Now) -> RequestState {
        self.last_request = self.last_request.wrapping_add(1);
        let mut stats = RequestStats::new(now.instant);
        stats.set_content_type(head.get("content-type").unwrap_or_default());
        RequestState {
            id: self.last_request,
            stats,
            head,
            has_body,
            started: now.wall,
            offers_upgrade: false,
            answer: None,
            has_waited_for_keys: false,
            is_reported: false,
        }
    }

    /// Checks a new request, and makes `head` the one that the application must receive.
    pub(crate) fn on_request(&self, request: &mut RequestState, head: &mut Head) -> Step {
        debug!(
            target: SCOPE,
            request = request.id,
            version = ?request.head.version,
            method = &*text(request.head.method()),
            path = &*path(&request.head),
            "request received"
        );
        self.check(request, None, head)
    }

    /// Goes on with a request that has waited, under the policy now in force.
    pub(crate) fn resume(
        &self,
        request: &mut RequestState,
        answer: Answer,
        head: &mut Head,
    ) -> Step {
        let answer = match answer {
            Answer::Authorized(answer) => Some(answer),
            Answer::KeysFetched => {
                request.has_waited_for_keys = true;
                request.answer.take()
            }
            Answer::Interrupted => request.answer.take(),
        };
        let step = self.check(request, answer.as_deref(), head);
        request.answer = answer;
        step
    }

    fn check(
        &self,
        request: &mut RequestState,
        answer: Option<&ext_authz::Answer>,
        head: &mut Head,
    ) -> Step {
        let Outcome { upgrade, verdict } = match self.request_filters(request, answer, head) {
            Ok(outcome) => outcome,
            Err(invalid) => {
                self.on_malformed(request, &invalid);
                return Step::Reply(LocalReply::BAD_REQUEST);
            }
        };
        debug!(
            target: SCOPE,
            request = request.id,
            path = &*path(head),
            decision = verdict.decision().as_str(),
            reason = %verdict,
            "request checked"
        );
        // The request keeps one id, in the log and when it is checked again.
        if request.head.get(REQUEST_ID).is_none_or(<[u8]>::is_empty)
            && let Some(id) = head.get(REQUEST_ID)
        {
            let _ = request.head.set(REQUEST_ID.as_bytes(), id);
        }
        if !verdict.is_allowed()
            && let Some(call) = self.call_for(request, head, verdict.reason)
        {
            debug!(target: SCOPE, request = request.id, "request waits");
            return Step::Wait(call);
        }
        let log = self.info.access_log(Some(head));
        log.request_checked(&verdict);
        if !verdict.is_allowed() {
            return Step::Reply(LocalReply::refusal(&verdict, &self.engine));
        }
        match upgrade {
            Upgrade::None => {}
            Upgrade::Offered => {
                request.offers_upgrade = true;
                upgrade::to_extended_connect(head);
            }
            Upgrade::Removed(protocol) => log.upgrade_removed(&protocol),
        }
        Step::Forward
    }

    /// The call that could still let a refused request in.
    fn call_for(&self, request: &RequestState, head: &Head, reason: Reason<'_>) -> Option<Call> {
        match reason {
            Reason::Custom(_, CustomRefusal::Unasked) => Some(Call::Authorize(Box::new(Check {
                provider: self.engine.provider()?.clone(),
                head: head.clone(),
                has_body: request.has_body,
                time: request.started,
                source: self.info.source,
                destination: self.info.destination,
                source_principal: (self.info.identity.as_ref()).map(|it| it.as_str().to_owned()),
                destination_principal: None,
            }))),
            Reason::StaleKeys(_, source) if !request.has_waited_for_keys => {
                Some(Call::FetchKeys(source.clone()))
            }
            _ => None,
        }
    }

    /// The request filters, in order. They log and count nothing, since [`Self::recheck`] runs them
    /// again. Policy comes last, so that it sees the head that the application will.
    fn request_filters<'e>(
        &'e self,
        request: &RequestState,
        answer: Option<&'e ext_authz::Answer>,
        head: &mut Head,
    ) -> Result<Outcome<'e>, Invalid> {
        head.clone_from(&request.head);
        let upgrade = before_policy(head, request.has_body, &self.engine)?;
        // The engine's stages are the peer, normalization, CUSTOM, tokens, DENY and ALLOW.
        let verdict = SCRATCH.with_borrow_mut(|scratch| {
            self.engine.check_answered(
                &self.info.connection,
                head,
                answer,
                request.started,
                scratch,
            )
        });
        Ok(Outcome { upgrade, verdict })
    }

    /// Removes the fields that only the proxy may write. Some servers merge trailers into headers.
    pub(crate) fn on_request_trailers(&self, request: &RequestState, trailers: &mut Head) {
        trailers.retain(|field| !self.engine.writes_header(field.name));
        let edits = request.answer.as_ref().and_then(|it| it.edits());
        for edit in edits.iter().flat_map(|it| &it.request) {
            trailers.remove(edit.name.as_str());
        }
    }

    /// Checks the head of the application's final response. An error is the reply to give instead.
    pub(crate) fn on_response(
        &self,
        request: &mut RequestState,
        head: &mut Head,
    ) -> Result<(), LocalReply> {
        debug!(target: SCOPE, request = request.id, status = head.status, "response received");
        let offer = request.offers_upgrade.then_some(&request.head);
        if let Err(error) = upgrade::check_response(head, offer) {
            self.on_upstream_error(request, &error);
            return Err(LocalReply::BAD_GATEWAY);
        }
        if let Some(edits) = request.answer.as_ref().and_then(|it| it.edits())
            && !edits.response.iter().all(|edit| edit.apply(head))
        {
            return Err(LocalReply::BAD_GATEWAY);
        }
        self.note_response(request, head);
        Ok(())
    }

    pub(crate) fn on_response_trailers(&self, request: &mut RequestState, trailers: &Head) {
        if let Some(status) = trailers.get("grpc-status") {
            request.stats.set_grpc_status(status);
        }
    }

    /// Makes `head` that of a response in the application's place, and returns its body.
    pub(crate) fn local_reply(
        &self,
        request: &mut RequestState,
        reply: LocalReply,
        head: &mut Head,
    ) -> Bytes {
        let status = reply.status.as_u16();
        debug!(target: SCOPE, request = request.id, status, "local reply");
        if let Some(flag) = reply.flag() {
            request.stats.set_flag(flag);
        }
        let body = reply.write(&request.head, head);
        // As in Envoy. A session cookie that the provider has renewed must not be lost.
        let edits = request.answer.as_ref().and_then(|it| it.edits());
        for edit in edits.iter().flat_map(|it| &it.response) {
            _ = edit.apply(head);
        }
        self.note_response(request, head);
        body
    }

    fn note_response(&self, request: &mut RequestState, head: &Head) {
        request.stats.status = head.status;
        // A gRPC response without messages has its trailers in its head.
        self.on_response_trailers(request, head);
    }

    /// Counts and logs a request, unless that was done before. As in Envoy, this is due when its
    /// response ends, however long its upload goes on and whatever becomes of that.
    pub(crate) fn on_response_end(&self, request: &mut RequestState, now: Now) {
        self.report(&*self.info.reporter, request, || now.instant);
    }

    /// The same, to the reporter of the endpoint that it was routed to.
    pub(crate) fn report(
        &self,
        reporter: &dyn RequestReporter,
        request: &mut RequestState,
        now: impl FnOnce() -> Instant,
    ) {
        if !mem::replace(&mut request.is_reported, true) {
            (self.info).report(reporter, &request.stats, now(), Some(&request.head));
        }
    }

    /// Notes that a request is over, whether it was answered, refused or cut.
    pub(crate) fn on_end(&self, mut request: RequestState, now: Now) {
        debug!(target: SCOPE, request = request.id, "request ended");
        self.on_response_end(&mut request, now);
        request.recycle();
    }

    /// Checks an open request after a change of policy. An error says why it must be cut.
    pub(crate) fn recheck(&self, request: &RequestState) -> Result<(), String> {
        let mut head = Head::default();
        let outcome = self.request_filters(request, request.answer.as_deref(), &mut head);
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

    /// Whether the caller may send opaque TCP that has no server name.
    pub(crate) fn allows_opaque(&self) -> bool {
        let (engine, connection) = (&self.engine, &self.info.connection);
        SCRATCH.with_borrow_mut(|scratch| engine.check_tcp(connection, scratch).is_allowed())
    }

    /// Reports a request that is refused before policy can be asked.
    pub(crate) fn on_malformed(&self, request: &RequestState, why: &dyn Display) {
        self.info.access_log(Some(&request.head)).malformed(why);
    }

    /// Reports a request to which the application gave no usable response.
    pub(crate) fn on_upstream_error(&self, request: &RequestState, why: &dyn Display) {
        self.info
            .access_log(Some(&request.head))
            .upstream_failed(why);
    }
}

fn before_policy(head: &mut Head, has_body: bool, engine: &Engine) -> Result<Upgrade, Invalid> {
    upgrade::from_extended_connect(head);
    validate::request(head)?;
    Ok(upgrade::keep_if_allowed(head, has_body, engine))
}

/// For tools: does to an HTTP/1 request what an inspected port does before it asks `engine`. An error
/// says why the request gets 400.
pub fn filter_before_policy(head: &mut Head, engine: &Engine) -> Result<(), String> {
    let framing = Framing::of_request(head).map_err(|malformed| malformed.to_string())?;
    let filtered = before_policy(head, framing != Framing::Done, engine);
    filtered.map(drop).map_err(|invalid| invalid.to_string())
}
