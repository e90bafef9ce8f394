//! The proxy's own HTTP endpoints: admin, metrics and readiness.

use std::convert::Infallible;
use std::net::IpAddr;
use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use http::header::{ALLOW, CONTENT_TYPE, HOST, ORIGIN, X_CONTENT_TYPE_OPTIONS};
use http::uri::Authority;
use http::{HeaderValue, Method, Request, Response, StatusCode};
use hyper::server::conn::http1;
use hyper::service::service_fn;
use hyper_util::rt::{TokioIo, TokioTimer};
use tokio::net::TcpListener;
use tokio::sync::Semaphore;
use tokio::time::{sleep, timeout};

use crate::config::{Endpoints, cannot_listen};
use crate::dump;
use crate::readiness::{Phase, Readiness};
use crate::telemetry::{self, Telemetry, log};

/// For each endpoint, so that idle scrapers cannot fail the readiness probe.
const MAX_CONNECTIONS: usize = 128;
/// Each connection serves one request, within this time.
const CONNECTION_TIMEOUT: Duration = Duration::from_secs(30);
const HEADER_TIMEOUT: Duration = Duration::from_secs(5);
const MAX_HEAD: usize = 16 * 1024;

/// What the endpoints show and change.
pub(crate) struct State {
    pub(crate) telemetry: Arc<Telemetry>,
    pub(crate) log_filter: log::Filter,
    pub(crate) readiness: Readiness,
    pub(crate) dump: dump::Sources,
}

/// Binds the endpoints, and serves them on the current runtime for as long as it lasts.
pub(crate) async fn start(endpoints: Endpoints, state: State) -> Result<()> {
    let state = Arc::new(state);
    for (name, address) in endpoints.named() {
        let listener = TcpListener::bind(address)
            .await
            .map_err(|error| cannot_listen(name, address, &error))?;
        telemetry::listening(name, listener.local_addr()?);
        tokio::spawn(serve(listener, name, state.clone()));
    }
    Ok(())
}

async fn serve(listener: TcpListener, name: &'static str, state: Arc<State>) {
    let slots = Arc::new(Semaphore::new(MAX_CONNECTIONS));
    while let Ok(slot) = slots.clone().acquire_owned().await {
        let Ok((stream, _)) = listener.accept().await else {
            // Out of descriptors, most likely.
            sleep(Duration::from_millis(100)).await;
            continue;
        };
        let state = state.clone();
        let service = service_fn(move |request: Request<_>| {
            let (state, request) = (state.clone(), request.map(drop));
            async move {
                Ok::<_, Infallible>(match name {
                    "admin" => admin(&state, &request).await,
                    "metrics" => metrics(&state, &request),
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
        tokio::spawn(async move {
            let _ = timeout(CONNECTION_TIMEOUT, connection).await;
            drop(slot);
        });
    }
}

async fn admin(state: &State, request: &Request<()>) -> Response<String> {
    if is_from_a_web_page(request) {
        return reply(
            StatusCode::FORBIDDEN,
            "refused: a web page or a foreign Host; use curl with 127.0.0.1 or localhost",
        );
    }
    match (request.uri().path(), request.method()) {
        ("/config_dump", &Method::GET) => match state.dump.render().await {
            Ok(json) => with_type(StatusCode::OK, "application/json", json),
            Err(error) => reply(StatusCode::INTERNAL_SERVER_ERROR, &error.to_string()),
        },
        ("/config_dump", _) => wrong_method("GET"),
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
            "not found; try GET /config_dump, POST /logging?level=debug or POST /quitquitquit",
        ),
    }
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

fn log_level(state: &State) -> Response<String> {
    reply(
        StatusCode::OK,
        &format!("current log level is {}", state.log_filter.describe()),
    )
}

fn metrics(state: &State, request: &Request<()>) -> Response<String> {
    only_get(
        request,
        &["/metrics", "/stats/prometheus"],
        || match state.telemetry.render() {
            Ok(text) => with_type(
                StatusCode::OK,
                "text/plain; version=0.0.4; charset=utf-8",
                text,
            ),
            Err(error) => reply(StatusCode::INTERNAL_SERVER_ERROR, &error.to_string()),
        },
    )
}

fn readiness(state: &State, request: &Request<()>) -> Response<String> {
    only_get(request, &["/healthz/ready"], || {
        match state.readiness.phase() {
            Phase::Pending(what) => reply(
                StatusCode::INTERNAL_SERVER_ERROR,
                &format!("not ready, pending: {what}"),
            ),
            Phase::Ready => reply(StatusCode::OK, "ready"),
            Phase::Draining => reply(StatusCode::INTERNAL_SERVER_ERROR, "not ready, draining"),
        }
    })
}

fn only_get(
    request: &Request<()>,
    paths: &[&str],
    answer: impl FnOnce() -> Response<String>,
) -> Response<String> {
    if !paths.contains(&request.uri().path()) {
        return reply(
            StatusCode::NOT_FOUND,
            &format!("not found; try {}", paths[0]),
        );
    }
    match *request.method() {
        Method::GET | Method::HEAD => answer(),
        _ => wrong_method("GET"),
    }
}

fn wrong_method(allowed: &'static str) -> Response<String> {
    let mut response = reply(StatusCode::METHOD_NOT_ALLOWED, &format!("use {allowed}"));
    response
        .headers_mut()
        .insert(ALLOW, HeaderValue::from_static(allowed));
    response
}

fn reply(status: StatusCode, line: &str) -> Response<String> {
    with_type(status, "text/plain; charset=utf-8", format!("{line}\n"))
}

fn with_type(status: StatusCode, content_type: &'static str, body: String) -> Response<String> {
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
