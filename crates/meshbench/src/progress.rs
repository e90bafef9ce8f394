//! Progress on standard error: a bar on a terminal, and a line per run elsewhere.

use std::collections::{BTreeMap, BTreeSet};
use std::io::{self, Write};

use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};

use crate::results::{Proof, Run};
use crate::study::{Measure, Trial};

/// Redrawn only between runs, so that it takes no CPU from them.
pub(crate) struct Progress(ProgressBar);

impl Progress {
    /// Says at the start what will be left out, with each reason once.
    pub(crate) fn not_running<'a>(
        checks: impl Iterator<Item = (&'a Trial, &'a anyhow::Result<()>)>,
    ) {
        let mut labels = BTreeMap::<_, BTreeSet<_>>::new();
        for (trial, check) in checks {
            if let Err(reason) = check {
                labels
                    .entry(reason.to_string())
                    .or_default()
                    .insert(trial.series().1);
            }
        }
        for (reason, labels) in labels {
            say(&format!(
                "Not running {}: {reason}",
                Vec::from_iter(labels).join("; ")
            ));
        }
    }

    pub(crate) fn proved(label: &str, proof: &Proof) {
        say(&match proof {
            Proof::Passed(seen) => format!("Proved {label}: {}", seen.join("; ")),
            Proof::Failed(reason) => format!("Could not prove {label}: {reason}"),
            Proof::NotRun(reason) => format!("Not proving {label}: {reason}"),
        });
    }

    pub(crate) fn new(runs: usize) -> Self {
        let style =
            ProgressStyle::with_template("{bar:30} {pos}/{len} runs, {eta} left  {wide_msg}");
        let bar = ProgressBar::new(runs as u64).with_finish(ProgressFinish::AndClear);
        Self(bar.with_style(style.expect("the template is valid")))
    }

    pub(crate) fn starting(&self, label: &str) {
        self.0.set_message(label.to_owned());
    }

    pub(crate) fn finished(&self, label: &str, measure: &Measure, run: &Run) {
        let bar = &self.0;
        bar.inc(1);
        if !bar.is_hidden() {
            return;
        }
        let values = measure.figures.iter().filter_map(|figure| {
            let value = figure
                .metric
                .unit()
                .format(*run.values.get(&figure.metric)?);
            let sign = if run.lower_bounds.contains(&figure.metric) {
                "≥"
            } else {
                ""
            };
            Some(format!("{sign}{value}"))
        });
        let outcome = match &run.flag {
            Some(flag) => format!("flagged: {}", flag.reason()),
            None => values.collect::<Vec<_>>().join(", "),
        };
        let (done, all) = (bar.position(), bar.length().unwrap_or_default());
        let left = bar.elapsed().as_secs_f64() * (all - done) as f64 / done as f64;
        say(&format!(
            "[{done}/{all}, {left:.0} s left] {label}: {outcome}"
        ));
    }
}

/// Like `eprintln!`, but a closed pipe does not end the study.
pub(crate) fn say(line: &str) {
    let _ = writeln!(io::stderr(), "{line}");
}

/// Like `print!`, but a closed pipe is not an error.
pub(crate) fn print(text: &str) {
    let _ = io::stdout().write_all(text.as_bytes());
}
