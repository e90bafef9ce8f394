//! The finding of a study file, drawn from its comparisons.

use std::fmt::Write;

use culvert_results::format::Unit;
use culvert_results::stats::Estimate;

use crate::results::{Results, Row, Verdict};

const MAX_SENTENCES: usize = 4;

/// A sentence for each pair of variants that the headlines compare.
pub(super) fn from_comparisons(results: &Results) -> String {
    let rows = results.headlines();
    let key = |row: &Row| {
        (
            row.subject.series().0,
            row.reference.series().0,
            row.figure.metric,
        )
    };
    let mut groups = Vec::<Vec<Measured>>::new();
    for row in &rows {
        let Ok((ratio, verdict)) = row.outcome else {
            continue;
        };
        let measured = Measured {
            row,
            ratio,
            verdict,
        };
        match groups.iter_mut().find(|it| key(it[0].row) == key(row)) {
            Some(group) => group.push(measured),
            None => groups.push(vec![measured]),
        }
    }
    let sentences = groups.iter().take(MAX_SENTENCES).map(|it| sentence(it));
    match (rows.is_empty(), groups.is_empty()) {
        (true, _) => {
            "The measures that were taken compare nothing; their figures follow.".to_owned()
        }
        (_, true) => "None of the study's comparisons could be made.".to_owned(),
        _ => Vec::from_iter(sentences).join(" "),
    }
}

struct Measured<'a> {
    row: &'a Row<'a>,
    ratio: Estimate,
    verdict: Verdict,
}

/// Gives the range of the group's ratios, so that no single case is picked to speak for it.
fn sentence(group: &[Measured]) -> String {
    let Measured {
        row,
        ratio,
        verdict,
    } = group[0];
    let (title, times) = (row.figure.title, |value| Unit::Ratio.format(value));
    let (subject, reference) = match group.len() == 1 || row.subject.shares_series(row.reference) {
        true => (row.subject.label.as_str(), row.reference.label.as_str()),
        false => (row.subject.series().1, row.reference.series().1),
    };
    let mut text = format!("{title} of “{subject}” was ");
    if group.len() == 1 {
        let _ = write!(
            text,
            "{} that of “{reference}” ({}).",
            times(ratio.value),
            verdict.words()
        );
        return text;
    }
    let ratios = || group.iter().map(|it| it.ratio.value);
    let (least, most) = (
        ratios().fold(f64::MAX, f64::min),
        ratios().fold(f64::MIN, f64::max),
    );
    let mut verdicts = Vec::from_iter(group.iter().map(|it| it.verdict.words()));
    verdicts.sort_unstable();
    let tally = verdicts
        .chunk_by(PartialEq::eq)
        .map(|same| format!("{}: {}", same[0], same.len()));
    let tally = Vec::from_iter(tally).join(", ");
    let _ = write!(
        text,
        "{} to {} that of “{reference}” over {} cases ({tally}).",
        times(least),
        times(most),
        group.len()
    );
    text
}
