//! The warnings and notes that every form of the report gives.

use std::collections::BTreeSet;

use super::tables;
use crate::load::RunFlag;
use crate::results::{Results, Run};

/// The share of the machine that other work may take before the reader is warned.
const NOISY: f64 = 0.1;

/// What a reader must know before trusting the figures.
pub(super) fn warnings(results: &Results) -> Vec<String> {
    let stopped = results.stopped.iter();
    let mut warnings: Vec<_> = stopped
        .map(|why| format!("The study stopped early: {why}."))
        .collect();
    if results.environment.debug_build {
        warnings.push("meshbench is a debug build; if the programs are too, the figures say nothing about speed.".to_owned());
    }
    if let Some(cluster) = &results.environment.cluster {
        if cluster.nodes_share_a_machine() {
            warnings.push("The nodes share one machine, so traffic between them crosses no network, and they compete for its cores. The figures say little about real nodes, and the nodes' CPU leaves out kernel threads, such as WireGuard's.".to_owned());
        }
        if let Some(name) = &cluster.cni_encryption {
            warnings.push(format!("The cluster is set to encrypt between nodes ({name}). So across nodes the baseline is on the nodes' own network, and every other figure includes that encryption and the pod network."));
        }
    }
    if let Some(share @ NOISY..) = results.environment.other_work {
        let percent = share * 100.0;
        warnings.push(format!(
            "Other work took {percent:.0}% of the machine; repeat the study when it is quiet."
        ));
    }
    if let count @ 1.. = results.flagged_runs().count() {
        let all = results.runs.len();
        warnings.push(format!(
            "Flagged, and left out of every figure: {count} of {all} runs."
        ));
    }
    let mut unread = results.runs.iter().filter(|run| run.latency.is_none());
    if let Some(Run { file, .. }) = unread.next() {
        let others = match unread.count() {
            0 => String::new(),
            count => format!(" and {count} more"),
        };
        warnings.push(format!(
            "Cannot read {file}{others}. Every figure stands, but a trial that lacks a run has no percentile curve."
        ));
    }
    warnings
}

/// What could not run, and why.
pub(super) fn not_run(results: &Results) -> BTreeSet<String> {
    let lines = results.study.trials().filter_map(|(measure, trial)| {
        let reason = results.not_run.get(&(measure.id, trial.id))?;
        Some(format!("{}, not run: {reason}.", trial.series().1))
    });
    lines.collect()
}

pub(super) fn flagged(results: &Results) -> Vec<String> {
    let line = |(run, flag): (&Run, &RunFlag)| format!("{}: {}.", run.file, flag.reason());
    results.flagged_runs().map(line).collect()
}

/// Says what the figures are, at the confidence that the number of rounds allows.
pub(super) fn legend(results: &Results) -> String {
    let rounds = results
        .runs
        .iter()
        .map(|run| run.round)
        .collect::<BTreeSet<_>>();
    match tables::confidence(rounds.len()) {
        None => "With one round there are no intervals.".to_owned(),
        Some(level) => format!(
            "Figures are medians of {} rounds, with {level} intervals.",
            rounds.len()
        ),
    }
}
