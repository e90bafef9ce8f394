//! `-access-log-file`: a line for every call, in Fortio's two formats.

use std::fmt::Write as _;
use std::fs::{self, File};
use std::io::Write;

use anyhow::{Context, bail};

use super::Plan;
use super::recorder::Sample;
use super::result::ret_code;
use crate::client::Protocol;
use crate::clock::{self, Nanos};

/// Ends the `AccessLoggerInfo` of a log that could not be written whole.
pub(super) const INCOMPLETE: &str = " (incomplete)";

pub(super) struct AccessLog {
    /// `None` after a write has failed.
    file: Option<File>,
    /// The file's path if this run made it, so that it is not left behind empty.
    created: Option<String>,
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
        let created = fs::symlink_metadata(path).is_err().then(|| path.clone());
        let file = File::options().append(true).create(true).open(path);
        Ok(Some(Self {
            file: Some(file.with_context(|| format!("cannot open -access-log-file {path}"))?),
            created,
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
        let before = file.metadata();
        if let Err(error) = file.write_all(self.lines.as_bytes()) {
            // Half a line would spoil the next run's first one too.
            let _ = before.and_then(|before| file.set_len(before.len()));
            log!(
                Error,
                "The access log ends here, and the run goes on: {error}"
            );
            self.info += INCOMPLETE;
            self.file = None;
        }
    }

    pub(super) fn finish(mut self) -> String {
        std::mem::take(&mut self.info)
    }
}

impl Drop for AccessLog {
    fn drop(&mut self) {
        if let Some(path) = &self.created
            && fs::metadata(path).is_ok_and(|file| file.len() == 0)
        {
            let _ = fs::remove_file(path);
        }
    }
}
