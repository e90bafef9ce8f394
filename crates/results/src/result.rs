//! The result of a run: Fortio's keys, then ours.

use std::collections::BTreeMap;
use std::fmt;
use std::time::Duration;

use jiff::Timestamp;
use jiff::tz::{Offset, TimeZone};
use serde::{Deserialize, Serialize};

use crate::buckets::HistogramData;
use crate::details::{Details, RetCodes};
use crate::endpoint::Endpoint;
use crate::null::null_as_default;
use crate::stream::Streams;
use crate::timeline::Timeline;
use crate::times::Timings;

/// One run of loadgen or of Fortio.
///
/// Use [`Self::read`], [`Self::from_json`] and [`Self::to_json`]: the serde implementations alone
/// leave out the details and the HDR data.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "PascalCase")]
pub struct RunResult {
    /// `HTTP`, `TCP`, `UDP`, or a text that starts with `GRPC` or `Custom GRPC`.
    #[serde(default)]
    pub run_type: String,
    /// The user's text.
    #[serde(default)]
    pub labels: String,
    /// When the measured calls began.
    pub start_time: StartTime,
    /// A number, or `max`.
    #[serde(default, rename = "RequestedQPS")]
    pub requested_qps: String,
    /// `4m0s`, `exactly 10 calls` or `until stop`.
    #[serde(default)]
    pub requested_duration: String,
    /// Calls per second, failed ones included.
    #[serde(rename = "ActualQPS")]
    pub actual_qps: f64,
    /// Nanoseconds.
    pub actual_duration: u64,
    /// Workers.
    #[serde(default)]
    pub num_threads: u64,
    /// The generator's version.
    #[serde(default)]
    pub version: String,
    /// Service time: from the actual send to the end of the reply, failed calls included.
    pub duration_histogram: HistogramData,
    /// The service time of the failed calls.
    #[serde(default, deserialize_with = "null_as_default")]
    pub errors_duration_histogram: HistogramData,
    /// `-n`.
    #[serde(default)]
    pub exactly: i64,
    /// `-jitter`.
    #[serde(default)]
    pub jitter: bool,
    /// `-uniform`.
    #[serde(default)]
    pub uniform: bool,
    /// `-nocatchup`.
    #[serde(default)]
    pub no_catch_up: bool,
    /// `-runid`.
    #[serde(default, rename = "RunID")]
    pub run_id: i64,
    /// Where the access log went.
    #[serde(default)]
    pub access_logger_info: String,
    /// The stem of the file's name under `-a`. See [`Self::make_id`].
    #[serde(default, rename = "ID")]
    pub id: String,
    /// The keys of the run's protocol.
    #[serde(flatten, skip_deserializing)]
    pub details: Details,

    /// [`crate::FORMAT_VERSION`] in our files. Fortio's have neither this key nor any below.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub format_version: Option<u32>,
    /// Latency from the intended send to the end of the reply.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub schedule_histogram: Option<HistogramData>,
    /// How much later each call was sent than by a perfect generator with the same workers and
    /// service times. Empty at maximum speed.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub lateness_histogram: Option<HistogramData>,
    /// The service time of the calls that succeeded.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub success_duration_histogram: Option<HistogramData>,
    /// Their latency from the schedule.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub success_schedule_histogram: Option<HistogramData>,
    /// The times that only some protocols have, such as that to the first byte.
    #[serde(default, skip_serializing_if = "Timings::is_empty")]
    pub times: Timings,
    /// If the calls are streams. `Streams` is one of Fortio's keys.
    #[serde(default, rename = "Streaming", skip_serializing_if = "Option::is_none")]
    pub streams: Option<Streams>,
    /// What was asked of each reply. With any, a status does not tell whether its call succeeded.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub checks: Vec<String>,
    /// `closed`, or the open loop's `even` or `poisson`.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub arrivals: Option<String>,
    /// Calls that were due and never sent.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub dropped: Option<u64>,
    /// Failed calls by cause, such as `connect`, `timeout`, `http-503` or `grpc-unavailable`.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub error_causes: Option<BTreeMap<String, u64>>,
    /// Whether the run applied the load that was asked for.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub verdict: Option<Verdict>,
    /// What the run cost the generator.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub generator: Option<Generator>,
    /// What ended the run before its time, its count, its last step or the end of its search.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub unfinished: Option<String>,
    /// The limits that the run was checked against.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub thresholds: Vec<Threshold>,
    /// Each rate of a stepped run or a search, in the order run.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub steps: Vec<Step>,
    /// The outcome of a search for the highest rate.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub search: Option<Search>,
    /// The outcome of a bulk transfer.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub bulk: Option<Bulk>,
    /// The pods that shared the load, if it came from a cluster.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub pods: Option<Pods>,
    /// In a merge: a name for each run that is in it, those of earlier merges included.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub parts: Vec<String>,
    /// In a mix of requests, or a merge of runs that called different endpoints: the figures of each.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub endpoints: Vec<Endpoint>,
    /// The run over time.
    #[serde(default, skip_serializing_if = "Timeline::is_empty")]
    pub timeline: Timeline,
}

impl RunResult {
    /// Calls made, failed ones included.
    pub fn calls(&self) -> u64 {
        self.duration_histogram.count
    }

    /// Calls that failed.
    pub fn errors(&self) -> u64 {
        if !self.checks.is_empty() || self.ret_codes().is_empty() {
            return self.errors_duration_histogram.count;
        }
        let succeeded = |code: &str| match &self.details {
            Details::Http(_) => matches!(code.parse(), Ok(200..=299 | 418)),
            Details::Grpc(_) => code == "SERVING",
            Details::Socket(_) => code == "OK",
        };
        // Old versions of Fortio have no histogram of errors, so the codes are the source.
        let failed = self.ret_codes().iter().filter(|(code, _)| !succeeded(code));
        failed.fold(0, |sum, (_, count)| count.saturating_add(sum))
    }

    /// Calls by outcome.
    pub fn ret_codes(&self) -> &RetCodes {
        match &self.details {
            Details::Http(http) => &http.ret_codes,
            Details::Grpc(grpc) => &grpc.ret_codes,
            Details::Socket(socket) => &socket.ret_codes,
        }
    }

    /// The URL or address that was called.
    pub fn target(&self) -> &str {
        match &self.details {
            Details::Http(http) => &http.url,
            Details::Grpc(grpc) => &grpc.destination,
            Details::Socket(socket) => &socket.destination,
        }
    }

    /// Calls per second: `ActualQPS`, or for streams, over the same time as their other rates.
    pub fn rate(&self) -> f64 {
        match self.streams.map(|it| it.duration) {
            Some(nanos @ 1..) => self.calls() as f64 * 1e9 / nanos as f64,
            _ => self.actual_qps,
        }
    }

    /// How long the run took.
    pub fn elapsed(&self) -> Duration {
        Duration::from_nanos(self.actual_duration)
    }

    /// The position of the step that was cut short, if one was.
    pub fn cut_step(&self) -> Option<usize> {
        self.unfinished
            .as_ref()
            .and(self.steps.len().checked_sub(1))
    }

    /// The `RequestedDuration` of a run that was asked for a number of calls.
    pub fn exact_duration(asked: u64, made: u64) -> String {
        match asked == made {
            true => format!("exactly {asked} calls"),
            false => format!("exactly {asked} calls, interrupted after {made}"),
        }
    }

    /// Fortio's `ID`: the time, the run's number unless 0, and the labels as a file name.
    pub fn make_id(time: StartTime, run_id: i64, labels: &str) -> String {
        let local = time.offset.to_datetime(time.timestamp);
        let mut id = local.strftime("%Y-%m-%d-%H%M%S").to_string();
        if run_id != 0 {
            id += &format!("_{run_id}");
        }
        let words = labels.split(|c: char| !c.is_ascii_alphanumeric());
        for word in words.filter(|word| !word.is_empty()) {
            id.extend(["_", word]);
        }
        id.truncate(96);
        id
    }
}

/// An instant, and the offset from UTC in which it is written.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct StartTime {
    /// The instant.
    pub timestamp: Timestamp,
    offset: Offset,
}

impl StartTime {
    /// Now, in the local zone.
    pub fn now() -> Self {
        let timestamp = Timestamp::now();
        let offset = TimeZone::system().to_offset(timestamp);
        Self { timestamp, offset }
    }
}

impl Default for StartTime {
    fn default() -> Self {
        Self {
            timestamp: Timestamp::UNIX_EPOCH,
            offset: Offset::UTC,
        }
    }
}

impl fmt::Display for StartTime {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.offset == Offset::UTC {
            true => self.timestamp.fmt(f),
            false => self.timestamp.display_with_offset(self.offset).fmt(f),
        }
    }
}

impl Serialize for StartTime {
    fn serialize<S: serde::Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_str(self)
    }
}

impl<'de> Deserialize<'de> for StartTime {
    fn deserialize<D: serde::Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let text = String::deserialize(deserializer)?;
        let pieces = jiff::fmt::temporal::Pieces::parse(&text).map_err(serde::de::Error::custom)?;
        Ok(Self {
            timestamp: text.parse().map_err(serde::de::Error::custom)?,
            offset: pieces.to_numeric_offset().unwrap_or(Offset::UTC),
        })
    }
}

/// Whether a run applied the load that was asked for, and if not, why.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "PascalCase")]
pub struct Verdict {
    /// Whether the figures describe the target under the requested load.
    pub valid: bool,
    /// What held the run back, when it is not valid and made a call.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub limit: Option<Limit>,
    /// The reason and the remedy, in a sentence or two.
    pub explanation: String,
    /// How many calls must be in flight to hold the rate, when the limit is the connections.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub connections_needed: Option<u64>,
}

/// What held a run back.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Limit {
    /// The generator sent late, ran out of processor time, or paced fewer calls than were asked for.
    Generator,
    /// There were too few connections for the rate, at the target's usual service time.
    Connections,
    /// The target stalled, fell behind or did not answer.
    Target,
}

/// What a run cost the generator.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "PascalCase")]
pub struct Generator {
    /// Operating-system threads that made calls.
    pub threads: u64,
    /// Processor time of those threads, in user and kernel mode.
    #[serde(rename = "CPUSeconds")]
    pub cpu_seconds: f64,
}

/// A limit that a run was checked against.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "PascalCase")]
pub struct Threshold {
    /// As given, such as `p99<20ms`.
    pub rule: String,
    /// Seconds, percent or calls per second. Null when it could not be measured.
    pub measured: Option<f64>,
    /// Whether the rule held.
    pub passed: bool,
}

/// One rate of a stepped run or a search.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "PascalCase")]
pub struct Step {
    /// Calls per second asked for.
    pub rate: f64,
    /// Calls per second made.
    pub achieved: f64,
    /// Calls made, failed ones included.
    pub calls: u64,
    /// Calls that failed.
    pub errors: u64,
    /// Calls that were due and never sent.
    pub dropped: u64,
    /// Service time, in Fortio's buckets and with the run's percentiles, p50 and p99.
    pub service: HistogramData,
    /// Latency from the schedule, likewise.
    pub schedule: HistogramData,
    /// Whether the step applied its load.
    pub verdict: Verdict,
    /// Whether it ran to its end, was valid and met every threshold, and no longer trial refuted it.
    pub passed: bool,
    /// As in the whole result, but without HDR data.
    #[serde(default, skip_serializing_if = "Timings::is_empty")]
    pub times: Timings,
    /// If the calls are streams.
    #[serde(default, rename = "Streaming", skip_serializing_if = "Option::is_none")]
    pub streams: Option<Streams>,
    /// In a mix: the figures of each endpoint, without HDR data.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub endpoints: Vec<Endpoint>,
}

/// The outcome of a search for the highest rate.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "PascalCase")]
pub struct Search {
    /// The highest rate that passed a long trial, if any did. The rest of the result describes that.
    pub highest_rate: Option<f64>,
    /// The lowest rate that failed, if any did.
    pub lowest_failed_rate: Option<f64>,
}

/// The outcome of a bulk transfer.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "PascalCase")]
pub struct Bulk {
    /// Bytes carried to the target.
    pub bytes: u64,
    /// Those bytes over the run's time, in 10^9 bits per second.
    pub gbit_per_second: f64,
}

/// The pods whose results were merged into one. They are named by their index, from 0.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "PascalCase")]
pub struct Pods {
    /// How many were to send.
    pub count: u32,
    /// Those that gave no result.
    pub lost: Vec<u32>,
    /// Those that missed the common start.
    pub late: Vec<u32>,
    /// Seconds from the first start to the last, by the pods' own clocks.
    pub start_skew: f64,
}

impl fmt::Display for Pods {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (lost, late) = (self.lost.len(), self.late.len());
        let skew = crate::format::Unit::Seconds.format(self.start_skew);
        write!(
            f,
            "{}, of which {lost} lost and {late} late; start skew {skew}",
            self.count
        )
    }
}
