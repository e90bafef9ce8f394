//! The endpoints of a merge: those of each mix, and one for each run of a single request.

use std::borrow::Cow;
use std::collections::BTreeMap;

use super::sums::{sum, sum_counts};
use crate::{Endpoint, Figure, RunResult, Streams, Times, Timing, Timings};

/// The names of the endpoints that `run` called.
pub(super) fn names(run: &RunResult) -> Vec<String> {
    match &run.endpoints[..] {
        [] => vec![name(run)],
        several => several.iter().map(|it| it.name.clone()).collect(),
    }
}

/// The endpoints of all `runs`, with rates over `nanos`; none if they all made one and the same request.
pub(super) fn merge(runs: &[&RunResult], percentiles: &[f64], nanos: u64) -> Vec<Endpoint> {
    if (runs.iter()).all(|run| run.endpoints.is_empty() && name(run) == name(runs[0])) {
        return Vec::new();
    }
    let of_each = Vec::from_iter(runs.iter().map(|run| of_run(run)));
    let (mut order, mut by_name) = (Vec::new(), BTreeMap::<&str, Vec<&Endpoint>>::new());
    for endpoint in of_each.iter().flat_map(|endpoints| endpoints.iter()) {
        let parts = by_name.entry(&endpoint.name).or_default();
        order.extend(parts.is_empty().then_some(&*endpoint.name));
        parts.push(endpoint);
    }
    if runs.iter().any(|run| run.endpoints.is_empty()) {
        order.sort_unstable();
    }
    let join = |name| {
        let parts: &[&Endpoint] = &by_name[name];
        let is_one_mix =
            parts.len() == runs.len() && parts.iter().all(|it| it.share == parts[0].share);
        let times = Vec::from_iter(parts.iter().map(|it| &it.times));
        Endpoint {
            name: parts[0].name.clone(),
            request: parts[0].request.clone(),
            share: parts[0].share.filter(|_| is_one_mix),
            calls: sum(parts.iter().map(|it| it.calls)),
            errors: sum(parts.iter().map(|it| it.errors)),
            error_causes: sum_counts(parts.iter().map(|it| &it.error_causes)),
            times: Timings::merge(&times, percentiles),
            streams: Streams::merge(parts.iter().flat_map(|it| &it.streams), nanos),
        }
    };
    order.into_iter().map(join).collect()
}

fn of_run(run: &RunResult) -> Cow<'_, [Endpoint]> {
    if !run.endpoints.is_empty() {
        return Cow::Borrowed(&run.endpoints);
    }
    let whole_calls = [Figure::Schedule, Figure::Service].map(|figure| {
        let all = figure.of(run).histogram().unwrap_or_default();
        // Release 0.1.0 did not time the successes apart, so they stay unknown.
        let successes = figure.of_successes(run).and_then(|it| it.histogram());
        let successes = (run.errors() > 0).then(|| successes.unwrap_or_default());
        let times = Times::new(&all, successes.as_ref(), &[]);
        (Timing::Call(figure), times)
    });
    let others = run.times.iter().map(|(timing, it)| (timing, it.clone()));
    Cow::Owned(vec![Endpoint {
        name: name(run),
        calls: run.calls(),
        errors: run.errors(),
        error_causes: run.error_causes.clone().unwrap_or_default(),
        times: whole_calls.into_iter().chain(others).collect(),
        streams: run.streams,
        ..Endpoint::default()
    }])
}

fn name(run: &RunResult) -> String {
    let name = format!("{} {} ({})", run.method(), run.target(), run.protocol());
    name.trim_start().to_owned()
}
