//! The figures of each endpoint, in a merge of runs that called several.

use std::collections::BTreeMap;

use crate::result::Endpoint;
use crate::{Figure, RunResult};

impl Endpoint {
    /// The names of the endpoints that `run` called.
    pub(crate) fn names(run: &RunResult) -> Vec<String> {
        match &run.endpoints[..] {
            [] => vec![name(run)],
            several => several.iter().map(|it| it.name.clone()).collect(),
        }
    }

    /// The endpoints of all `runs`, in order of name; none if there is only one.
    pub(crate) fn of(runs: &[&RunResult]) -> Vec<Self> {
        let mut all = BTreeMap::<String, Self>::new();
        for endpoint in runs.iter().flat_map(|run| Self::of_one(run)) {
            (all.entry(endpoint.name.clone()))
                .and_modify(|sum| sum.add(&endpoint))
                .or_insert(endpoint);
        }
        if all.len() == 1 {
            all.clear();
        }
        all.into_values().collect()
    }

    fn of_one(run: &RunResult) -> Vec<Self> {
        if !run.endpoints.is_empty() {
            return run.endpoints.clone();
        }
        let packed = |figure: Figure| figure.of(run).histogram().unwrap_or_default().pack();
        vec![Self {
            name: name(run),
            calls: run.calls(),
            errors: run.errors(),
            service: packed(Figure::Service),
            schedule: packed(Figure::Schedule),
        }]
    }

    fn add(&mut self, other: &Self) {
        self.calls = self.calls.saturating_add(other.calls);
        self.errors = self.errors.saturating_add(other.errors);
        for (ours, theirs) in [
            (&mut self.service, &other.service),
            (&mut self.schedule, &other.schedule),
        ] {
            let mut sum = ours.unpack();
            sum.merge(&theirs.unpack());
            *ours = sum.pack();
        }
    }
}

pub(crate) fn name(run: &RunResult) -> String {
    let name = format!("{} {} ({})", run.method(), run.target(), run.protocol());
    name.trim_start().to_owned()
}
