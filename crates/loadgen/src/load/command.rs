//! The `load` command.

use std::sync::Arc;

use anyhow::Context;

use super::access_log::{self, AccessLog};
use super::output::Outputs;
use super::{Live, Plan, Stop, session, text};
use crate::cli::{self, Fatal, Flags};
use crate::log;
use crate::server::{self, Port};

pub(crate) fn command(flags: &Flags, args: &[String]) -> Result<(), Fatal> {
    let target = match args {
        [] if !flags.mix.targets.is_empty() => "",
        _ => cli::one_target(args, "a URL, host:port with -grpc, or a file in -targets")?,
    };
    let plan = Plan::new(flags, target)?;
    let outputs = Outputs::check(&plan)?;
    let access_log = AccessLog::open(&plan)?;
    let port = &flags.watch.prometheus_addr;
    let live = (*port != Port::Disabled).then(|| Arc::new(Live::with_metrics(&plan)));
    if let Some(live) = live.clone() {
        server::serve_metrics(port, move || live.metrics_text())?;
    }
    let stop = Stop::new();
    stop.on_signals().context("cannot watch for signals")?;

    text::banner(&plan);
    let finished = session::run(&plan, &stop, &outputs, live.as_deref(), access_log, true)
        .map_err(|error| {
            for line in outputs.stale() {
                log::plain(&format!("{line}\n"));
            }
            log::plain(&format!(
                "Aborting because of {}\n",
                log::printable(&format!("{error:#}"))
            ));
            Fatal::new(1, "")
        })?;
    log::plain(&text::report(&plan, &finished));

    let mut result = finished.result;
    outputs.write_or_rescue(&mut result)?;
    if result.access_logger_info.ends_with(access_log::INCOMPLETE) {
        return Err(Fatal::new(
            2,
            "-access-log-file could not be written to its end",
        ));
    }
    let found = result
        .search
        .is_none_or(|search| search.highest_rate.is_some());
    match found && result.thresholds.iter().all(|threshold| threshold.passed) {
        true => Ok(()),
        false => Err(Fatal::new(Fatal::CHECK_FAILED, "")),
    }
}
