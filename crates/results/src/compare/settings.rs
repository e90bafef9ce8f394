//! What must hold of runs before their figures can be set against each other.

use std::fmt;
use std::str::FromStr;

use base64::Engine;
use base64::engine::general_purpose::STANDARD;

use crate::{Details, RunResult, go};

/// Fortio gives no verdict. Its run counts if it had this share of the time and the rate asked for.
const ENOUGH: f64 = 0.9;
/// So few calls are no load, whatever share of a small run they are.
const FEW_CALLS: u64 = 10;
/// Between the items of a setting that is a list.
const AND: &str = " and ";

/// A part of the load in which two runs can differ.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Setting {
    /// The URL or address, and where it was reached.
    Target,
    /// HTTP's version and keep-alive, gRPC, TCP or UDP.
    Protocol,
    /// The HTTP or gRPC method.
    Method,
    /// The size of the request's body.
    Payload,
    /// The rate, the rates of the steps, or the rules of a search.
    Rate,
    /// How many workers there were.
    Workers,
    /// The arrivals, `-uniform`, `-jitter` and `-nocatchup`.
    Pacing,
    /// The endpoints of a mix, and their shares.
    Mix,
    /// What was asked of each reply.
    Checks,
}

impl Setting {
    pub(super) const ALL: [Self; 9] = [
        Self::Target,
        Self::Protocol,
        Self::Method,
        Self::Payload,
        Self::Rate,
        Self::Workers,
        Self::Pacing,
        Self::Mix,
        Self::Checks,
    ];

    /// Its value in `run`, in words that are equal if the values are.
    pub(super) fn of(self, run: &RunResult) -> String {
        let value = match self {
            Self::Target => target(run),
            Self::Protocol => run.protocol(),
            Self::Method => run.method(),
            Self::Payload => payload(run),
            Self::Rate => rate(run),
            Self::Workers => run.num_threads.to_string(),
            Self::Pacing => run.pacing(),
            Self::Mix => mix(run),
            Self::Checks => run.checks.join(AND),
        };
        if value.is_empty() {
            "none".to_owned()
        } else {
            value
        }
    }
}

impl fmt::Display for Setting {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Target => "target",
            Self::Protocol => "protocol",
            Self::Method => "method",
            Self::Payload => "payload",
            Self::Rate => "rate",
            Self::Workers => "workers",
            Self::Pacing => "pacing",
            Self::Mix => "mix",
            Self::Checks => "checks",
        })
    }
}

impl FromStr for Setting {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let found = Self::ALL
            .into_iter()
            .find(|it| it.to_string() == text.trim());
        found.ok_or_else(|| {
            format!(
                "choose from {}",
                Self::ALL.map(|it| it.to_string()).join(", ")
            )
        })
    }
}

/// What to show of two values that differ: of long lists, the first items that do.
pub(super) fn difference(ours: &str, theirs: &str) -> (String, String) {
    const READABLE: usize = 200;
    let same = ours.split(AND).zip(theirs.split(AND));
    let same = same.take_while(|(ours, theirs)| ours == theirs).count();
    let show = |list: &str| match list.split(AND).nth(same) {
        _ if ours.len().max(theirs.len()) <= READABLE => list.to_owned(),
        item => item.unwrap_or("nothing more").to_owned(),
    };
    (show(ours), show(theirs))
}

fn mix(run: &RunResult) -> String {
    let mut items = Vec::from_iter(run.endpoints.iter().filter_map(|it| {
        let share = go::float_digits(it.share? * 100.0, 4);
        Some(
            format!("{share}% {} {}", it.name, it.request)
                .trim_end()
                .to_owned(),
        )
    }));
    items.sort_unstable();
    items.join(AND)
}

fn target(run: &RunResult) -> String {
    if run.endpoints.iter().any(|it| it.share.is_none()) {
        return Vec::from_iter(run.endpoints.iter().map(|it| &*it.name)).join(AND);
    }
    let given = run.target().trim_end_matches('/');
    let (url, route) = match &run.details {
        Details::Http(http) => (
            given.strip_prefix("http://").unwrap_or(given),
            [&*http.unix_domain_socket, &http.resolve].concat(),
        ),
        Details::Grpc(_) => (given, String::new()),
        Details::Socket(socket) => (given, socket.unix_domain_socket.clone().unwrap_or_default()),
    };
    match &*route {
        "" => url.to_owned(),
        _ => format!("{url} at {route}"),
    }
}

fn payload(run: &RunResult) -> String {
    let length = match &run.details {
        Details::Http(http) => STANDARD
            .decode(&http.payload)
            .unwrap_or_default()
            .len()
            .to_string(),
        _ => (run.run_type.rsplit_once(" PayloadLength="))
            .map_or("0", |(_, length)| length)
            .to_owned(),
    };
    format!("{length} bytes")
}

fn rate(run: &RunResult) -> String {
    if run.search.is_some() {
        let mut rules = Vec::from_iter(run.thresholds.iter().map(|it| &*it.rule));
        rules.sort_unstable();
        return format!("a search for {}", rules.join(","));
    }
    if !run.steps.is_empty() {
        let rates = Vec::from_iter(run.steps.iter().map(|step| step.rate.to_string()));
        return format!("steps of {} calls/s", rates.join(", "));
    }
    match run.requested_qps.parse::<f64>() {
        Ok(rate) => format!("{rate} calls/s"),
        Err(_) => run.requested_qps.clone(),
    }
}

/// Why the run's figures do not describe all of the load that was asked for, if they do not.
pub(super) fn why_incomplete(run: &RunResult) -> Option<String> {
    if let Some(why) = run.unfinished.clone().or_else(|| cut_short(run)) {
        return Some(format!("an unfinished run. {why}"));
    }
    let why = match &run.verdict {
        Some(verdict) => (!verdict.valid).then(|| verdict.explanation.clone()),
        None => {
            let asked: f64 = run.requested_qps.parse().ok()?;
            (rate_without_idling(run) < ENOUGH * asked)
                .then(|| format!("It made {:.1} of {asked} calls a second.", run.actual_qps))
        }
    };
    why.map(|why| format!("a run that is not valid. {why}"))
}

/// The rate of Fortio's run, had its own pacing left no turn unused where that does not lighten
/// the load. The first worker makes the remainder of `-n` alone, and `-uniform` staggers the ends.
fn rate_without_idling(run: &RunResult) -> f64 {
    let (calls, workers) = (run.calls().max(1), run.num_threads.max(1));
    let remainder = if run.exactly > 0 { calls % workers } else { 0 };
    let unused = remainder
        .max(run.uniform.into())
        .saturating_mul(workers - 1);
    let is_slight = unused <= FEW_CALLS || (1..=calls / 20).contains(&remainder);
    match is_slight {
        true => run.actual_qps * (1.0 + unused as f64 / calls as f64),
        false => run.actual_qps,
    }
}

/// Fortio's files show an interruption only in their durations.
fn cut_short(run: &RunResult) -> Option<String> {
    let asked = &run.requested_duration;
    if run.format_version.is_some() {
        None
    } else if asked.contains("interrupted") {
        Some(format!("It was asked for {asked}."))
    } else {
        let (took, whole) = (run.elapsed().as_secs_f64(), go::parse_duration(asked).ok()?);
        (took < ENOUGH * whole.as_secs_f64()).then(|| format!("It lasted {took:.1}s of {asked}."))
    }
}
