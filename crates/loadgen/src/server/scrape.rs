//! `load -prometheus-addr`: a run's metrics, served from a thread of their own.

use std::sync::Arc;
use std::time::Duration;

use anyhow::Context;

use super::http::{Handler, HttpError, HttpServer, Request, Response, reply};
use super::net::{Listener, Port, Workers};
use crate::log::{self, Level};

const IDLE_TIMEOUT: Duration = Duration::from_secs(120);

/// Serves what `text` gives, until the process ends.
pub(crate) fn serve_metrics(
    port: &Port,
    text: impl Fn() -> String + Send + Sync + 'static,
) -> anyhow::Result<()> {
    let runtime = tokio::runtime::Builder::new_current_thread()
        .enable_all()
        .build()?;
    let context = runtime.enter();
    let listener = Listener::bind(port).with_context(|| {
        format!("cannot listen on {port} (choose another with -prometheus-addr)")
    })?;
    // At every level, because scripts read the port from it.
    log::write(
        Level::Info,
        format_args!("Metrics are at /metrics on {}", listener.address()?),
        &[],
    );
    let server = HttpServer::new(Scrape(text), None, IDLE_TIMEOUT);
    Workers::start(1)?.accept(listener, move |stream| Arc::clone(&server).serve(stream));
    drop(context);
    let thread = std::thread::Builder::new().name("metrics".into());
    thread.spawn(move || runtime.block_on(std::future::pending::<()>()))?;
    Ok(())
}

struct Scrape<F>(F);

impl<F: Fn() -> String + Send + Sync + 'static> Handler for Scrape<F> {
    async fn handle(&self, request: Request) -> Result<Response, HttpError> {
        match request.head.uri.path() {
            "/metrics" | "/" => Ok(reply("text/plain; version=0.0.4; charset=utf-8", self.0())),
            _ => Err(HttpError::not_found("the metrics are at /metrics")),
        }
    }
}
