//! What answers which path of the HTTP port, and the redirector.

use std::sync::Arc;
use std::time::Instant;

use http::HeaderValue;
use http::header::CONTENT_TYPE;

use super::control::{Control, Runs};
use super::data_dir::DataDir;
use super::debug;
use super::echo::Echo;
use super::guard::{self, Guard};
use super::http::{
    Handler, HttpError, MAX_BODY, Request, Response, TEXT, read_body, reply, see_other, whole,
};
use super::net::Workers;
use crate::cli::Flags;

pub(super) struct Routes {
    echo: Echo,
    debug_path: Option<String>,
    metrics_path: String,
    /// `-ui-path`, without its final slash.
    ui_path: Option<String>,
    saved: Arc<DataDir>,
    control: Control,
    runs: Arc<Runs>,
    guard: Arc<Guard>,
    workers: Workers,
    started: Instant,
}

impl Routes {
    pub(super) fn new(flags: &Flags, workers: Workers, guard: Arc<Guard>, runs: Arc<Runs>) -> Self {
        let server = &flags.server;
        let max_size = flags.request.maxpayloadsizekb as usize * 1024;
        let ui_path = format!("/{}", server.ui_path.trim_matches('/'));
        let ui_path = ui_path.trim_end_matches('/');
        let saved = DataDir::new(flags, &format!("{ui_path}/"), true);
        Self {
            echo: Echo::new(
                max_size,
                server.max_echo_delay,
                server.echo_server_default_params.clone(),
            ),
            debug_path: Some(server.echo_debug_path.clone()).filter(|path| !path.is_empty()),
            metrics_path: format!("{}/metrics", server.echo_debug_path.trim_end_matches('/')),
            ui_path: (!server.ui_path.is_empty()).then(|| ui_path.to_owned()),
            control: Control::new(
                flags,
                Arc::clone(&guard),
                Arc::clone(&runs),
                Arc::clone(&saved),
            ),
            saved,
            runs,
            guard,
            workers,
            started: Instant::now(),
        }
    }

    /// Answers for what follows `-ui-path` in the request's path.
    async fn ui(&self, rest: String, request: Request) -> Result<Response, HttpError> {
        match rest.strip_prefix('/') {
            None => see_other(&format!("{}/", request.head.uri.path())),
            Some(route @ ("browse" | "data")) => self.saved.answer(route, &request).await,
            Some(route) if route.starts_with("data/") => self.saved.answer(route, &request).await,
            Some(route) => self.control.answer(route, request).await,
        }
    }

    async fn debug(&self, mut request: Request) -> Result<Response, HttpError> {
        let with_environment = request
            .query()
            .get("env")
            .is_some_and(|value| value == "dump");
        if with_environment {
            self.guard.check(&request).await?;
        }
        let body = read_body(&mut request.body, MAX_BODY).await?;
        let mut text = debug::describe(&request, &body, self.started.elapsed());
        if with_environment {
            text += &debug::environment();
        }
        let mut headers = self.echo.apply_params(request.query()).await.headers;
        headers
            .entry(CONTENT_TYPE)
            .or_insert(HeaderValue::from_static(TEXT));
        guard::sandbox(&request, &mut headers);
        let mut response = Response::new(whole(text));
        *response.headers_mut() = headers;
        Ok(response)
    }
}

impl Handler for Routes {
    // All but the echo are boxed, to keep the future of the common case small.
    async fn handle(&self, request: Request) -> Result<Response, HttpError> {
        let path = request.head.uri.path();
        if self.debug_path.as_deref() == Some(path) {
            Box::pin(self.debug(request)).await
        } else if path == self.metrics_path {
            let (running, started) = self.runs.counts();
            Ok(reply(
                "text/plain",
                debug::metrics(running, started, self.workers.tasks(), self.echo.requests()),
            ))
        } else if let Some(rest) = self
            .ui_path
            .as_ref()
            .and_then(|root| path.strip_prefix(root))
            && (rest.is_empty() || rest.starts_with('/'))
        {
            Box::pin(self.ui(rest.to_owned(), request)).await
        } else {
            self.echo.answer(request).await
        }
    }
}

/// Sends every request to the same URL on https.
pub(super) struct Redirector;

impl Handler for Redirector {
    async fn handle(&self, request: Request) -> Result<Response, HttpError> {
        match request.host() {
            "" => Err(HttpError::bad_request(
                "the request has no Host header to redirect to",
            )),
            host => see_other(&format!("https://{host}{}", request.target())),
        }
    }
}
