//! One request from its head to the end of its response: judge it, route it, send it, and try again.

use std::rc::Rc;
use std::time::Instant;

use culvert_proto::h1::Framing;
use culvert_proto::head::Head;
use culvert_proto::stats::ResponseFlag;
use culvert_routes::{Filters, Found, Outcome, Retry, Rule, ServicePort};
use http::Version;
use rand::RngExt;
use smallvec::SmallVec;
use tokio::time::sleep;

use super::caller::Downstream;
use super::cluster::{Cluster, Endpoint};
use super::connection::{Connection, Resolver, Unroutable};
use super::failure::Failure;
use super::mirror::Mirror;
use super::request::Request;
use super::upstream::Upstream;
use super::{grpc, limits};
use crate::local_reply::LocalReply;
use crate::pool;

/// The methods that may be sent twice (RFC 9110, section 9.2.2).
const IDEMPOTENT: [&[u8]; 6] = [b"GET", b"HEAD", b"OPTIONS", b"TRACE", b"PUT", b"DELETE"];

/// Where a request goes, and how.
#[derive(Default)]
struct Plan<'t> {
    rule: Option<&'t Rule>,
    /// `None` is what the caller dialled.
    backend: Option<&'t ServicePort>,
    /// The rule's, and then its backend's.
    filters: SmallVec<[&'t Filters; 2]>,
}

/// Serves one request. After an error, its caller must be reset.
pub(super) async fn serve<R: Resolver>(
    connection: &Connection<R>,
    downstream: &mut impl Downstream,
    head: Head,
    has_body: bool,
) -> Result<(), Failure> {
    let request = &mut Request::new(connection, downstream, head, has_body);
    let (mut head, mut plan, routes) = (pool::head(), Plan::default(), &mut None);
    let served = async {
        request.authorize(&mut head).await?;
        let no_route = || Failure::refused(LocalReply::NOT_FOUND, ResponseFlag::NoRoute);
        *routes = connection.routes.borrow().clone();
        let found = (routes.as_ref()).map(|it| it.find(&head).ok_or_else(no_route));
        match apply(request, &mut head, found.transpose()?, &mut plan)? {
            true => forward(request, &head, &plan).await,
            false => request.flush().await,
        }
    };
    let Err(failure) = served.await else {
        pool::recycle_head(head);
        return Ok(());
    };
    failure
        .flag()
        .inspect(|&flag| request.state.stats.set_flag(flag));
    if !matches!(
        failure,
        Failure::Refused(..) | Failure::Revoked(_) | Failure::Downstream(_)
    ) {
        (connection.chain.borrow()).on_upstream_error(&request.state, &failure);
    }
    match failure.reply().filter(|_| !request.has_response) {
        Some(reply) => request.reply(reply, &plan.filters).await,
        None => Err(failure),
    }
}

/// Does what the request's rule says before it is sent. False if that was to redirect it.
fn apply<'t, R: Resolver>(
    request: &mut Request<'_, R, impl Downstream>,
    head: &mut Head,
    found: Option<Found<'t>>,
    plan: &mut Plan<'t>,
) -> Result<bool, Failure> {
    let connection = request.connection;
    let bad_request = |_| Failure::Refused(LocalReply::BAD_REQUEST.into(), None);
    if !head.contains("host") {
        let host = head
            .authority()
            .unwrap_or(connection.default_host.as_bytes());
        head.append(b"host", &Vec::from(host))
            .map_err(bad_request)?;
    }
    if let Some(Found { rule, prefix }) = found {
        let backend = rule.choose(&mut rand::rng());
        (plan.rule, plan.backend) = (Some(rule), backend.map(|it| &it.service));
        plan.filters.push(&rule.filters);
        plan.filters.extend(backend.map(|it| &it.filters));
        for filters in &plan.filters {
            let port = connection.chain.borrow().info.destination.port();
            if let Some((status, location)) = filters.redirect(head, prefix, port) {
                let mut response = pool::head();
                response.status = status.as_u16();
                response
                    .append(b"location", &location)
                    .map_err(bad_request)?;
                return request
                    .send_head(response, false, &plan.filters)
                    .map(|()| false);
            }
            filters.edit_request(head, prefix).map_err(bad_request)?;
        }
        if backend.is_none() {
            return Err(Failure::refused(
                LocalReply::NO_BACKEND,
                ResponseFlag::NoCluster,
            ));
        }
        request.deadline = (rule.timeouts.request).map(|it| request.state.stats.started + it);
    }
    to_http11(head, request.upload.has_body())?;

    let mirrors = plan.filters.iter().flat_map(|it| &it.mirrors);
    for mirror in mirrors.filter(|it| it.wants(&mut rand::rng()) && !head.contains("upgrade")) {
        if let Ok(cluster) = connection.resolver.cluster(Some(&mirror.service)) {
            let (head, version) = (head.clone(), version_for(request, head, &cluster));
            request.mirrors.push(Mirror {
                cluster,
                head,
                version,
            });
        }
    }
    if !request.mirrors.is_empty() || plan.rule.is_some_and(|it| it.retry.is_some()) {
        request.upload.set_room(limits::ROUTE_REPLAY_BYTES);
    }
    request.start_mirrors();
    Ok(true)
}

fn cluster<R: Resolver, D>(
    request: &Request<'_, R, D>,
    backend: Option<&ServicePort>,
) -> Result<Rc<Cluster<R::Host>>, Failure> {
    let Connection {
        resolver,
        chain,
        default_host,
        ..
    } = request.connection;
    resolver.cluster(backend).map_err(|why| {
        let name = backend.map_or(default_host, |it| &it.hostname);
        (chain.borrow()).on_upstream_error(&request.state, &format_args!("{name}: {why}"));
        match (why, backend) {
            (Unroutable::Unknown, Some(_)) => {
                Failure::refused(LocalReply::NO_BACKEND, ResponseFlag::NoCluster)
            }
            _ => Failure::refused(LocalReply::NO_ENDPOINT, ResponseFlag::NoHealthyUpstream),
        }
    })
}

/// Makes `head` one that can be written in HTTP/1.1, on a connection that others use after it.
fn to_http11(head: &mut Head, has_body: bool) -> Result<(), Failure> {
    let was_http2 = std::mem::replace(&mut head.version, Version::HTTP_11) == Version::HTTP_2;
    head.remove("connection");
    if head.contains("te") {
        let takes_trailers = head
            .tokens("te")
            .any(|it| it.eq_ignore_ascii_case(b"trailers"));
        head.remove("te");
        if takes_trailers {
            let _ = head.append(b"te", b"trailers");
        }
    }
    let _ = match (
        was_http2 && !head.contains("content-length"),
        has_body,
        head.method(),
    ) {
        _ if head.contains("upgrade") => head.append(b"connection", b"upgrade"),
        (true, true, _) => head.append(b"transfer-encoding", b"chunked"),
        (true, false, b"POST" | b"PUT" | b"PATCH") => head.append(b"content-length", b"0"),
        _ => Ok(()),
    };
    let framing = Framing::of_request(head)
        .ok()
        .filter(|it| has_body || *it == Framing::Done);
    let declared = framing.and_then(|it| it.declare(head).ok());
    declared.ok_or_else(|| Failure::Refused(LocalReply::BAD_REQUEST.into(), None))
}

fn version_for<R: Resolver, D>(
    request: &Request<'_, R, D>,
    head: &Head,
    cluster: &Cluster<R::Host>,
) -> Version {
    cluster.version_for(
        head,
        request.state.head().version,
        request.state.stats.is_grpc,
    )
}

/// Tries endpoints until one gives a response that is to be passed on, and passes it on.
async fn forward<R: Resolver>(
    request: &mut Request<'_, R, impl Downstream>,
    head: &Head,
    plan: &Plan<'_>,
) -> Result<(), Failure> {
    let retry = plan.rule.and_then(|it| it.retry.as_ref());
    let try_timeout = plan.rule.and_then(|it| it.timeouts.backend_request);
    let mut retries = retry.map_or(limits::RETRIES, |it| it.attempts);
    let (mut tried, mut now) = (Vec::new(), request.state.stats.started);
    loop {
        // For each try, since a rollout may have replaced the endpoints.
        let cluster = cluster(request, plan.backend)?;
        let no_endpoint =
            || Failure::refused(LocalReply::NO_ENDPOINT, ResponseFlag::NoHealthyUpstream);
        let endpoint = cluster.pick(&tried, now).ok_or_else(no_endpoint)?;
        request.reporter = Some(request.connection.resolver.reporter(&endpoint.host));
        request.try_deadline = try_timeout.map(|it| Instant::now() + it);
        let load = endpoint.add_load();
        let attempt = attempt(request, head, &cluster, endpoint).await;
        let response = attempt.as_ref().map(|(_, response, _)| response);
        cluster.record(endpoint, || {
            outcome(response, request.upload.awaits_caller())
        });
        if !(wants_retry(response, retry, head) && retries > 0 && request.upload.can_restart()) {
            let (mut upstream, response, has_body) = attempt?;
            request.send_head(response, has_body, &plan.filters)?;
            request.relay(&mut upstream, has_body).await?;
            endpoint.pool.release(upstream);
            return Ok(());
        }

        let has_others = cluster.endpoints().nth(tried.len() + 1).is_some();
        let least =
            (!has_others && !matches!(attempt, Err(Failure::Stale(_)))).then_some(limits::BACKOFF);
        drop((attempt, load));
        (retries, request.try_deadline) = (retries - 1, None);
        if !has_others {
            tried.clear();
        }
        tried.push(endpoint.clone());
        if let Some(least) = retry.and_then(|it| it.backoff).or(least) {
            let backoff = least.mul_f32(rand::rng().random_range(1.0..1.5));
            request.wait(Box::pin(sleep(backoff))).await?;
        }
        now = Instant::now();
    }
}

/// What a try shows of its endpoint. One caller must not be able to eject an endpoint for the others.
fn outcome(response: Result<&Head, &Failure>, awaits_caller: bool) -> Option<Outcome> {
    let has_failed = match response {
        Ok(response) => return Some(Outcome::Status(grpc::http_status(response))),
        Err(Failure::Upstream(fault)) => !fault.is_unprocessed(),
        Err(Failure::Connect(error)) => !error.is_overload,
        Err(Failure::TryTimeout | Failure::Timeout) => !awaits_caller,
        Err(_) => false,
    };
    has_failed.then_some(Outcome::Failed)
}

fn wants_retry(response: Result<&Head, &Failure>, retry: Option<&Retry>, request: &Head) -> bool {
    match response {
        Ok(response) => retry
            .is_some_and(|it| it.codes.contains(&response.status) || grpc::is_retriable(response)),
        Err(Failure::Connect(_)) => true,
        // Most likely the endpoint's keep-alive timeout crossed the request, but that is not sure.
        Err(Failure::Stale(_)) => retry.is_some() || IDEMPOTENT.contains(&request.method()),
        Err(Failure::Upstream(fault)) => retry.is_some() || fault.is_unprocessed(),
        Err(Failure::TryTimeout) => retry.is_some(),
        Err(_) => false,
    }
}

/// Gives the head of the final response, and whether a body follows it.
async fn attempt<R: Resolver>(
    request: &mut Request<'_, R, impl Downstream>,
    head: &Head,
    cluster: &Cluster<R::Host>,
    endpoint: &Endpoint<R::Host>,
) -> Result<(Upstream, Head, bool), Failure> {
    let message = (
        head,
        version_for(request, head, cluster),
        request.upload.has_body(),
    );
    let mut upstream = request
        .wait(endpoint.pool.send(&endpoint.host, message))
        .await??;
    let (response, has_body) = request.response_head(&mut upstream).await?;
    Ok((upstream, response, has_body))
}
