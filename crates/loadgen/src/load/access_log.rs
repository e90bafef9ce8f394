//! `-access-log-file`: a line for every call, in Fortio's two formats.

use std::fmt::Write as _;
use std::fs::File;
use std::io::Write;

use anyhow::{Context, bail};

use super::Plan;
use super::ledger::Sample;
use super::result::ret_code;
use crate::client::Protocol;
use crate::clock::{self, Nanos};

pub(super) struct AccessLog {
    /// `None` after a write has failed.
    file: Option<File>,
    influx: bool,
    /// For the result's `AccessLoggerInfo`.
    pub(super) info: String,
    protocol: Protocol,
    /// Turns an instant of the monotonic clock into Unix time.
    epoch: Nanos,
    lines: String,
}

impl AccessLog {
    pub(super) fn open(plan: &Plan) -> anyhow::Result<Option<Self>> {
        let path = &plan.flags.output.access_log_file;
        let format = plan.flags.output.access_log_format.to_lowercase();
        let influx = match &*format {
            _ if path.is_empty() => return Ok(None),
            "json" => false,
            "influx" => true,
            _ => bail!("bad -access-log-format {format:?}: expected json or influx"),
        };
        let file = File::options().append(true).create(true).open(path);
        Ok(Some(Self {
            file: Some(file.with_context(|| format!("cannot open -access-log-file {path}"))?),
            influx,
            info: format!("mode {format} to {path}"),
            protocol: plan.target.protocol.clone(),
            epoch: clock::unix().wrapping_sub(clock::now()),
            lines: String::new(),
        }))
    }

    pub(super) fn write(&mut self, samples: &[Sample]) {
        let Some(file) = &mut self.file else { return };
        self.lines.clear();
        for sample in samples {
            let Sample { worker, index, .. } = sample;
            let latency = clock::seconds(sample.service);
            let time = (sample.end - sample.service).wrapping_add(self.epoch);
            let ok = sample.reply.outcome.is_success();
            let details = ret_code(&self.protocol, sample.reply.outcome);
            let _ = match self.influx {
                true => writeln!(
                    self.lines,
                    r#"latency,thread={worker},ok={ok} value={latency:.6},details="{details}" {time}"#
                ),
                false => writeln!(
                    self.lines,
                    r#"{{"latency":{latency:.6},"timestamp":{time},"thread":{worker},"iter":{index},"ok":{ok},"details":"{details}"}}"#
                ),
            };
        }
        if let Err(error) = file.write_all(self.lines.as_bytes()) {
            log!(
                Error,
                "The access log ends here, and the run goes on: {error}"
            );
            self.info += " (incomplete)";
            self.file = None;
        }
    }

    pub(super) fn finish(self) -> String {
        self.info
    }
}
