//! The dates, warnings and caveats that every report words alike.

use crate::page::{Html, Tone};
use crate::{RunResult, StartTime};

pub(super) fn started(result: &RunResult) -> String {
    if result.start_time == StartTime::default() {
        return "an unknown date".to_owned();
    }
    result
        .start_time
        .timestamp
        .strftime("%F %T UTC")
        .to_string()
}

/// Why a run's figures cannot be taken at face value, if they cannot.
pub(super) fn warnings(result: &RunResult, subject: &str) -> Html {
    let invalid = result.verdict.as_ref().filter(|verdict| !verdict.valid);
    let invalid = invalid.map(|verdict| {
        Html::notice(
            Tone::Bad,
            &format!("{subject} is not valid."),
            &verdict.explanation,
        )
    });
    let unfinished = (result.unfinished.as_ref())
        .map(|why| Html::notice(Tone::Warning, &format!("{subject} is unfinished."), why));
    let broken: Vec<&str> = result
        .thresholds
        .iter()
        .filter(|limit| !limit.passed)
        .map(|limit| &*limit.rule)
        .collect();
    let broken = (!broken.is_empty()).then(|| {
        Html::notice(
            Tone::Bad,
            &format!("{subject} missed its thresholds:"),
            &broken.join(", "),
        )
    });
    let failing = (result.errors() > 0).then(|| {
        let heading = format!("{subject} had errors.");
        let share = crate::format::Unit::Share.format(result.error_share());
        Html::notice(
            Tone::Warning,
            &heading,
            &format!("{share} of the calls failed. The latency figures include them."),
        )
    });
    [invalid, unfinished, broken, failing]
        .into_iter()
        .flatten()
        .collect()
}

/// What a reader must know about a file that Fortio wrote.
pub(super) const FORTIO_CAVEAT: &str = "Fortio times a call from when it was sent, so calls that waited behind a stall look fast. \
    Its percentiles are estimates from coarse buckets, and it keeps no timeline.";
