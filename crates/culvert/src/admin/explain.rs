//! `POST /explain`: the verdict that a connection or request would get now.

use std::net::SocketAddr;
use std::time::SystemTime;

use culvert_mesh::egress::{Destination, ExternalRoute, HostSource, Name, dns_name};
use culvert_mesh::{BoundDestination, View};
use culvert_policy::{Connection, Decision, Engine, Explanation, Reason};
use culvert_proto::head::Head;

use crate::explain::{Question, Report, filter};

/// `views` has one for each workload that is served. An error says what is wrong with the question.
pub(super) fn answer(mut question: Question, views: &[View]) -> Result<Report, String> {
    let view = find(views, question.pod.as_deref())?;
    let is_gateway = view.egress().settings().gateway_name.is_some();
    let mut report = if view.routes().is_some() {
        at_waypoint(view, &mut question)?
    } else if is_gateway {
        at_gateway(view, &question)?
    } else {
        let own = view.local().addresses.first();
        question.destination_ip = question.destination_ip.or(own.copied());
        at_workload(view, &question)?
    };
    if let Some(awaited) = view.awaited() {
        let note = format!("the proxy is still waiting for {awaited}, and so do new connections");
        report.notes.push(note);
    }
    Ok(report)
}

fn find<'a>(views: &'a [View], pod: Option<&str>) -> Result<&'a View, String> {
    match (pod, views) {
        (None, [only]) => Ok(only),
        (None, _) => Err(format!(
            "this proxy serves {} pods; name one as NAMESPACE/NAME",
            views.len()
        )),
        (Some(pod), _) => (views.iter().find(|it| crate::dump::pod_name(it) == pod))
            .ok_or_else(|| format!("this proxy does not serve {pod:?}; write it NAMESPACE/NAME")),
    }
}

fn at_workload(view: &View, question: &Question) -> Result<Report, String> {
    let destination = SocketAddr::new(question.request().destination.ip, question.port);
    (view.inbound_plaintext(destination)).map_err(|refusal| refusal.to_string())?;
    under(view.policy(), question)
}

/// The destination is the address that a caller dials, or else the service that the host names.
fn at_waypoint(view: &View, question: &mut Question) -> Result<Report, String> {
    let authority = match (question.destination_ip, &question.host) {
        (Some(ip), _) => SocketAddr::new(ip, question.port).to_string(),
        (None, Some(host)) => format!("{host}:{}", question.port),
        (None, None) => {
            return Err(
                "at a waypoint, give a destination IP, or a service's full name as the host".into(),
            );
        }
    };
    let principal = (question.principal.as_deref())
        .ok_or("every caller of a waypoint has a principal; give one")?;
    let namespace = principal
        .split("/ns/")
        .nth(1)
        .and_then(|it| it.split('/').next());
    let found = view.bound_destination(authority.as_bytes(), namespace.unwrap_or_default());
    let (engine, address) = match found.map_err(|refusal| refusal.to_string())? {
        BoundDestination::Passthrough(_) => return at_gateway(view, question),
        BoundDestination::Service(service, address) => {
            (view.policy_for(&view.target_of(&service)).clone(), address)
        }
        BoundDestination::Workload(workload, address) => (
            view.policy_for_workload(&view.served_bindings(&workload)),
            address,
        ),
    };
    question.destination_ip = Some(address.ip());
    under(&engine, question)
}

fn under(engine: &Engine, question: &Question) -> Result<Report, String> {
    let assumed = (question.provider_allows).then(|| engine.assuming_provider_allows());
    let (engine, request) = (assumed.as_ref().unwrap_or(engine), question.request());
    let (connection, mut head) = (request.connection(), question.head()?);
    if let Some(Err(why)) = head.as_mut().map(|head| filter(engine, &request, head)) {
        return Ok(Report::bad_request(why));
    }
    let mut explanation = explain(engine, &connection, head.as_mut());
    if head.is_none() || engine.inspects(question.port) {
        return Ok(Report::new(explanation, head.as_ref(), question.all));
    }
    // Only dry-run and AUDIT rules see the request, so nothing is wrong with one that they cannot read.
    if explanation.verdict.decision() == Decision::BadRequest {
        explanation = explain(engine, &connection, None);
    }
    let mut report = Report::new(explanation, None, question.all);
    let note = "this port is not inspected, so the verdict is that of the whole connection";
    report.notes.push(note.into());
    Ok(report)
}

/// As at the gateway itself, each entry that declares the host must allow the caller.
fn at_gateway(view: &View, question: &Question) -> Result<Report, String> {
    let (external, connection) = (external(view, question)?, question.request().connection());
    let explanations = external.hosts().map(|host| {
        let engine = view.policy_for_host(host);
        let connection = connection.clone().with_sni(&host.service.hostname);
        let mut explanation = explain(engine, &connection, None);
        if question.principal.is_none() && explanation.verdict.reason == Reason::Open {
            explanation.verdict.reason = Reason::NotAllowed;
        }
        explanation
    });
    let worst = explanations.min_by_key(|it| it.verdict.is_allowed());
    let worst = worst.expect("a route has a host");
    Ok(Report::new(worst, None, question.all))
}

fn external(view: &View, question: &Question) -> Result<ExternalRoute, String> {
    let identity = |principal: &String| {
        let name = principal.trim_start_matches("spiffe://");
        let parsed = format!("spiffe://{name}").parse();
        parsed.map_err(|_| format!("{principal:?} is not a mesh identity"))
    };
    let caller = question.principal.as_ref().map(identity).transpose()?;
    let mut destination = Destination::new(caller, question.destination_ip, question.port);
    let named = [
        (&question.sni, HostSource::Tls),
        (&question.host, HostSource::Http),
    ];
    destination.name = named.into_iter().find_map(|(host, host_source)| {
        let host = dns_name(host.as_deref()?)?;
        Some(Name { host, host_source })
    });
    destination.reverse.names = Vec::from_iter(destination.name.iter().map(|it| it.host.clone()));
    let bound = (destination.ip.zip(destination.caller.as_ref())).and_then(|(ip, caller)| {
        let own = *view.local().addresses.first()?;
        view.bound_entries((ip, question.port).into(), own, caller.namespace())
    });
    let table = bound.as_ref().unwrap_or(view.egress().table());
    (table.find(&destination, &mut rand::rng())).map_err(|_| {
        "no one ServiceEntry declares that; at a gateway give the external host as the SNI or \
         the host, and for an entry from istiod its address as the destination IP"
            .to_owned()
    })
}

/// Whoever may ask need not be able to read the policies, which can hold API keys.
fn explain<'e>(
    engine: &'e Engine,
    connection: &Connection,
    head: Option<&mut Head>,
) -> Explanation<'e> {
    let mut explanation = engine.explain(connection, head, SystemTime::now());
    for unmet in explanation.misses.iter_mut().flat_map(|it| &mut it.unmet) {
        if let Some(redacted) = unmet.redacted.take() {
            unmet.message = redacted;
        }
    }
    explanation
}
