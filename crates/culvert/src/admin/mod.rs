//! The proxy's own HTTP endpoints: admin, metrics and readiness.

mod body;
mod explain;
mod open_metrics;
mod port;
mod profile;

use std::convert::Infallible;
use std::io;
use std::net::IpAddr;
use std::sync::Arc;
use std::thread;
use std::time::{Duration, SystemTime};

use anyhow::{Context, Result};
use culvert_handover::SharedListeners;
use culvert_identity::{ChainError, Usage};
use culvert_proxy::cannot_listen;
use culvert_proxy::metrics::Telemetry;
use http::header::{ALLOW, CONTENT_TYPE, HOST, ORIGIN, X_CONTENT_TYPE_OPTIONS};
use http::uri::Authority;
use http::{HeaderValue, Method, Request, Response, StatusCode};
use http_body_util::{BodyExt, Limited};
use hyper::body::Incoming;
use hyper::server::conn::http1;
use hyper::service::service_fn;
use hyper_util::rt::{TokioIo, TokioTimer};
use tokio::net::TcpListener;
use tokio::sync::{Semaphore, oneshot};
use tokio::task::{AbortHandle, yield_now};
use tokio::time::sleep;
use tracing::info;

use self::body::Body;
use crate::config::Endpoints;
use crate::dump;
use crate::log;
use crate::readiness::{Phase, Readiness};

/// For each endpoint, so that idle scrapers cannot fail the readiness probe.
const MAX_CONNECTIONS: usize = 16;
/// For dumps and explanations that are under way. Each has a thread, and holds a version of the mesh.
static TURNS: Semaphore = Semaphore::const_new(4);
/// Each connection serves one request, within this time.
const CONNECTION_TIMEOUT: Duration = Duration::from_secs(30);
const HEADER_TIMEOUT: Duration = Duration::from_secs(5);
const MAX_HEAD: usize = 16 * 1024;
/// Room for the largest request head, as JSON.
const MAX_QUESTION: usize = 256 * 1024;

const ROUTES: &str = "\
GET /config_dump          the mesh, the policies, the certificates and the open connections
GET /debug/pprof/profile  a CPU profile; ?seconds=10&frequency=1000
POST /explain             which rule decides a request
POST /logging             change the log's level; ?level=debug
POST /quitquitquit        drain and stop";

/// What the endpoints show and change.
pub(crate) struct State {
    pub(crate) telemetry: Arc<Telemetry>,
    pub(crate) log_filter: log::Filter,
    pub(crate) readiness: Readiness,
    pub(crate) dump: dump::Sources,
}

/// Binds the endpoints, and serves them on the current runtime until it ends or a successor starts.
pub(crate) async fn start(
    endpoints: Endpoints,
    state: State,
    listeners: &Arc<SharedListeners>,
) -> Result<()> {
    let state = Arc::new(state);
    for (name, address) in endpoints.named() {
        let listener = port::bind(name, address, listeners)
            .await
            .map_err(|error| cannot_listen(name, address, &error))?;
        let (address, state) = (listener.local_addr()?, state.clone());
        log::listening(name, address);
        let listeners = listeners.clone();
        tokio::spawn(async move {
            listeners.accepting().await;
            tokio::select! {
                biased;
                () = listeners.given_away() => {}
                () = serve(listener, name, state.clone()) => {}
                () = port::wanted(address, &state.readiness) => {
                    info!(target: "shutdown", listener = name, %address, "leaving the port to a successor");
                }
            }
        });
    }
    Ok(())
}

async fn serve(listener: TcpListener, name: &'static str, state: Arc<State>) {
    let mut open = Vec::new();
    loop {
        let Ok((stream, peer)) = listener.accept().await else {
            // Out of descriptors, most likely.
            sleep(Duration::from_millis(100)).await;
            continue;
        };
        let state = state.clone();
        let service = service_fn(move |request: Request<_>| {
            let (state, (head, body)) = (state.clone(), request.into_parts());
            let request = Request::from_parts(head, ());
            async move {
                Ok::<_, Infallible>(match name {
                    "admin" => admin(&state, &request, body).await,
                    "metrics" => metrics(&state, &request).await,
                    _ => readiness(&state, &request),
                })
            }
        });
        let connection = http1::Builder::new()
            .timer(TokioTimer::new())
            .header_read_timeout(HEADER_TIMEOUT)
            .max_buf_size(MAX_HEAD)
            .half_close(true)
            .keep_alive(false)
            .serve_connection(TokioIo::new(stream), service);
        open.push((
            peer.ip(),
            tokio::spawn(async move {
                tokio::select! {
                    _ = connection => {}
                    () = deadline(name) => {}
                }
            })
            .abort_handle(),
        ));
        make_room(&mut open);
        // Lets what was cut close its socket, and the new connection have its turn.
        yield_now().await;
    }
}

/// Resolves when a connection has had its time. A profile may take longer.
async fn deadline(endpoint: &str) {
    sleep(CONNECTION_TIMEOUT).await;
    if endpoint == "admin" {
        drop(profile::RUNNING.lock().await);
        sleep(HEADER_TIMEOUT).await;
    }
}

/// Past the limit, cuts the oldest connection of the address that has the most. Any pod can reach
/// these ports, and a queue would let it keep the kubelet and Prometheus waiting.
fn make_room(open: &mut Vec<(IpAddr, AbortHandle)>) {
    open.retain(|(_, task)| !task.is_finished());
    let held = |index: &usize| open.iter().filter(|it| it.0 == open[*index].0).count();
    if open.len() > MAX_CONNECTIONS
        && let Some(index) = (0..open.len()).rev().max_by_key(held)
    {
        open.remove(index).1.abort();
    }
}

async fn admin(state: &State, request: &Request<()>, body: Incoming) -> Response<Body> {
    if is_from_a_web_page(request) {
        return reply(
            StatusCode::FORBIDDEN,
            "refused: a web page or a foreign Host; use curl with 127.0.0.1 or localhost",
        );
    }
    match (request.uri().path(), request.method()) {
        ("/", &Method::GET) => reply(StatusCode::OK, ROUTES),
        ("/debug/pprof/profile", &Method::GET) => cpu_profile(request).await,
        ("/debug/pprof/profile", _) => wrong_method("GET"),
        ("/config_dump", &Method::GET) => or_failure("application/json", config_dump(state).await),
        ("/config_dump", _) => wrong_method("GET"),
        ("/explain", &Method::POST) => match explain(state, body).await {
            Ok(report) => with_type(StatusCode::OK, "application/json", body::full(report)),
            Err(error) => reply(StatusCode::BAD_REQUEST, &format!("{error:#}")),
        },
        ("/explain", _) => wrong_method("POST"),
        ("/quitquitquit", &Method::POST) => {
            state.readiness.start_drain();
            reply(StatusCode::OK, "draining")
        }
        ("/quitquitquit", _) => wrong_method("POST"),
        ("/logging", &Method::POST) => {
            match change_logging(state, request.uri().query().unwrap_or_default()) {
                Ok(()) => log_level(state),
                Err(message) => reply(StatusCode::BAD_REQUEST, &message),
            }
        }
        ("/logging", &Method::GET) if request.uri().query().is_none() => log_level(state),
        ("/logging", _) => wrong_method("POST"),
        _ => reply(
            StatusCode::NOT_FOUND,
            &format!("not found; try one of these\n{ROUTES}"),
        ),
    }
}

async fn cpu_profile(request: &Request<()>) -> Response<Body> {
    let settings = match profile::Settings::parse(request.uri().query().unwrap_or_default()) {
        Ok(settings) => settings,
        Err(error) => return reply(StatusCode::BAD_REQUEST, &error.to_string()),
    };
    let taken = profile::take(settings).await.map_err(io::Error::other);
    or_failure("application/octet-stream", taken.map(body::full))
}

async fn config_dump(state: &State) -> io::Result<Body> {
    let turn = TURNS.acquire().await;
    let dump = state.dump.capture().await;
    body::streamed(body::from_writer(move |out| {
        let _turn = turn;
        dump.write(out)
    })?)
    .await
}

/// Goes through every rule, so it has a thread of its own.
async fn explain(state: &State, body: Incoming) -> Result<String> {
    let body = Limited::new(body, MAX_QUESTION).collect().await;
    let body = body
        .map_err(anyhow::Error::from_boxed)
        .with_context(|| format!("cannot read a question of up to {MAX_QUESTION} bytes"))?;
    let question = serde_json::from_slice(&body.to_bytes())
        .context(r#"the question must be JSON, like {"port": 8080, "path": "/"}"#)?;
    let (turn, views) = (TURNS.acquire().await, state.dump.proxy.views());
    let (sender, receiver) = oneshot::channel();
    thread::Builder::new().name("admin".into()).spawn(move || {
        let _turn = turn;
        let _ = sender.send(explain::answer(question, &views));
    })?;
    let report = receiver.await?.map_err(anyhow::Error::msg)?;
    Ok(serde_json::to_string_pretty(&report)? + "\n")
}

/// Any page in a browser on this machine can post to loopback. It shows in `Origin` or
/// `Sec-Fetch-Site` or, after DNS rebinding, in `Host`.
fn is_from_a_web_page(request: &Request<()>) -> bool {
    let is_loopback = |host: &HeaderValue| {
        Authority::try_from(host.as_bytes()).is_ok_and(|authority| {
            let host = authority.host().trim_matches(['[', ']']);
            host.eq_ignore_ascii_case("localhost")
                || host.parse::<IpAddr>().is_ok_and(|ip| ip.is_loopback())
        })
    };
    let headers = request.headers();
    headers.contains_key(ORIGIN)
        || headers
            .get("sec-fetch-site")
            .is_some_and(|site| site != "none")
        || !headers.get_all(HOST).iter().all(is_loopback)
}

fn change_logging(state: &State, query: &str) -> Result<(), String> {
    let (mut directives, mut reset) = (String::new(), false);
    for parameter in query.split('&').filter(|parameter| !parameter.is_empty()) {
        match parameter.split_once('=').unwrap_or((parameter, "")) {
            // istioctl writes `scope:level`, and clients escape the separators.
            ("level", value) => {
                let value = value
                    .to_ascii_lowercase()
                    .replace("%2c", ",")
                    .replace("%3d", "=")
                    .replace("%3a", ":");
                let parts = value.split("::").map(|part| part.replace(':', "="));
                directives = parts.collect::<Vec<_>>().join("::");
            }
            ("reset", value) => reset = value != "false",
            _ => {
                return Err(
                    "unknown parameter; use ?level=LEVEL, ?level=SCOPE=LEVEL or ?reset".to_owned(),
                );
            }
        }
    }
    state.log_filter.change(&directives, reset)
}

fn log_level(state: &State) -> Response<Body> {
    reply(
        StatusCode::OK,
        &format!("current log level is {}", state.log_filter.describe()),
    )
}

async fn metrics(state: &State, request: &Request<()>) -> Response<Body> {
    if let Some(refusal) = only_get(request, &["/metrics", "/stats/prometheus"]) {
        return refusal;
    }
    let body = match state.telemetry.scrape(body::CHUNK) {
        Ok(scrape) if open_metrics::is_wanted(request.headers()) => {
            let body = body::streamed(body::from_iterator(open_metrics::convert(scrape))).await;
            return or_failure(open_metrics::CONTENT_TYPE, body);
        }
        Ok(scrape) => body::streamed(body::from_iterator(scrape)).await,
        Err(error) => Err(io::Error::other(error)),
    };
    or_failure("text/plain; version=0.0.4; charset=utf-8", body)
}

fn readiness(state: &State, request: &Request<()>) -> Response<Body> {
    only_get(request, &["/healthz/ready"]).unwrap_or_else(|| match state.readiness.phase() {
        Phase::Pending(what) => reply(
            StatusCode::INTERNAL_SERVER_ERROR,
            &format!("not ready, pending: {what}"),
        ),
        Phase::Ready if let Some(error) = out_of_date_certificate(state) => reply(
            StatusCode::INTERNAL_SERVER_ERROR,
            &format!("not ready, pending: a valid certificate: {error}"),
        ),
        Phase::Ready => reply(StatusCode::OK, "ready"),
        Phase::Draining => reply(StatusCode::INTERNAL_SERVER_ERROR, "not ready, draining"),
    })
}

/// Only for a proxy of one workload. One pod's certificate must not make a whole node unready.
fn out_of_date_certificate(state: &State) -> Option<ChainError> {
    let credentials = state.dump.single.as_ref()?.credentials.borrow().clone()?;
    let verified = credentials.verify_chain(SystemTime::now(), Usage::ServerAuth);
    verified.err().filter(ChainError::is_out_of_date)
}

/// The refusal of anything but a GET or HEAD of one of `paths`.
fn only_get(request: &Request<()>, paths: &[&str]) -> Option<Response<Body>> {
    if !paths.contains(&request.uri().path()) {
        let advice = format!("not found; try {}", paths[0]);
        return Some(reply(StatusCode::NOT_FOUND, &advice));
    }
    (!matches!(*request.method(), Method::GET | Method::HEAD)).then(|| wrong_method("GET"))
}

fn wrong_method(allowed: &'static str) -> Response<Body> {
    let mut response = reply(StatusCode::METHOD_NOT_ALLOWED, &format!("use {allowed}"));
    response
        .headers_mut()
        .insert(ALLOW, HeaderValue::from_static(allowed));
    response
}

fn reply(status: StatusCode, line: &str) -> Response<Body> {
    with_type(
        status,
        "text/plain; charset=utf-8",
        body::full(format!("{line}\n")),
    )
}

fn or_failure(content_type: &'static str, body: io::Result<Body>) -> Response<Body> {
    match body {
        Ok(body) => with_type(StatusCode::OK, content_type, body),
        Err(error) => reply(StatusCode::INTERNAL_SERVER_ERROR, &error.to_string()),
    }
}

fn with_type(status: StatusCode, content_type: &'static str, body: Body) -> Response<Body> {
    let mut response = Response::new(body);
    *response.status_mut() = status;
    response
        .headers_mut()
        .insert(CONTENT_TYPE, HeaderValue::from_static(content_type));
    response
        .headers_mut()
        .insert(X_CONTENT_TYPE_OPTIONS, HeaderValue::from_static("nosniff"));
    response
}
