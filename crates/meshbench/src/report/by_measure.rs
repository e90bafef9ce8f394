//! The tables of one measure, for studies whose measures differ too much to share any.

use std::ptr;

use culvert_results::format::{MISSING, Unit, count};
use culvert_results::stats::Estimate;

use super::tables::{Cell, Table, estimate, judged, must, value};
use crate::load::Metric;
use crate::plane::{Plane, Proxy, Variant};
use crate::results::{Results, Row};
use crate::study::{Measure, Trial};

/// Its figures, then its comparisons.
pub(super) fn tables(results: &Results, measure: &Measure) -> Vec<Table> {
    if !results.study.tables_by_measure {
        return Vec::new();
    }
    let row = |trial: &Trial| {
        let values = (measure.figures.iter()).map(|figure| value(results, measure, figure, trial));
        [Cell::text(&trial.label)]
            .into_iter()
            .chain(values)
            .collect()
    };
    let titles = measure.figures.iter().map(|figure| figure.title);
    let figures = Table {
        headings: ["Variant"]
            .into_iter()
            .chain(titles)
            .map(Into::into)
            .collect(),
        rows: measure.trials.iter().map(row).collect(),
    };
    let mut rows = results.rows();
    rows.retain(|row| ptr::eq(row.measure, measure));
    [figures]
        .into_iter()
        .chain(comparisons(results, &rows))
        .collect()
}

pub(super) fn comparisons(results: &Results, rows: &[Row]) -> Option<Table> {
    let line = |row: &Row| {
        let title = Cell {
            note: format!("{}; {}", row.figure.title, row.measure.title),
            ..Cell::text(format!(
                "{} against {}",
                row.subject.label, row.reference.label
            ))
        };
        let [ratio, mut verdict] = judged(results, row);
        if let Some(goal) = row.goal {
            verdict.text += &format!(" ({})", must(row, goal));
        }
        let own = |trial| Cell {
            note: String::new(),
            ..value(results, row.measure, row.figure, trial)
        };
        vec![title, ratio, verdict, own(row.subject), own(row.reference)]
    };
    // What did not run has a list of its own.
    let is_missing =
        |row: &Row, trial: &Trial| results.not_run.contains_key(&(row.measure.id, trial.id));
    let made = rows
        .iter()
        .filter(|row| !(is_missing(row, row.subject) || is_missing(row, row.reference)));
    let rows = Vec::from_iter(made.map(line));
    (!rows.is_empty()).then(|| Table {
        headings: ["Comparison", "Ratio", "Verdict", "First", "Second"]
            .map(Into::into)
            .into(),
        rows,
    })
}

/// The measure's proxies multiplied up to a fleet, after a sentence that says how.
pub(super) fn fleet(results: &Results, measure: &Measure) -> Option<(String, Table)> {
    let pods = measure.fleet?;
    let cell = |trial: &Trial, metric, factor: f64, unit| {
        let figure = measure
            .figures
            .iter()
            .find(|figure| figure.metric == metric);
        let Some(Ok(pair)) = figure.map(|figure| results.estimate(measure, figure, trial.id))
        else {
            return Cell::number(MISSING, "");
        };
        let [value, low, high] = [pair.value, pair.low, pair.high].map(|it| it * factor);
        estimate(
            results,
            Estimate {
                value,
                low,
                high,
                ..pair
            },
            unit,
        )
    };
    let row = |trial: &Trial| {
        vec![
            Cell::text(&trial.label),
            cell(trial, Metric::ProxyCpu, pods.into(), Unit::Count),
            cell(
                trial,
                Metric::ResidentMemory,
                f64::from(pods) / 2.0,
                Unit::Bytes,
            ),
        ]
    };
    let in_cluster = results.environment.cluster.is_some();
    let is_pair = |trial: &&Trial| has_a_proxy_for_each_pod(&trial.variant, in_cluster);
    let mut note = format!(
        "A projection, not a measurement: {} pods with a proxy each, every one sending this load and \
         receiving it. A pod then costs both proxies' CPU and half their memory. It leaves out the \
         mesh's configuration, and the pages that proxies on one node would share.",
        count(pods.into())
    );
    if in_cluster {
        note += " A node proxy is left out, since its cost does not grow by the pod.";
    }
    let table = Table {
        headings: ["Fleet", "Cores", "Memory"].map(Into::into).into(),
        rows: measure.trials.iter().filter(is_pair).map(row).collect(),
    };
    (!table.rows.is_empty()).then_some((note, table))
}

/// Whether what was measured is two pods' own proxies, and nothing more.
fn has_a_proxy_for_each_pod(variant: &Variant, in_cluster: bool) -> bool {
    let Plane::Proxies(pair) = variant.plane else {
        return false;
    };
    pair.client.is_some() && variant.clients == 1 && !(in_cluster && pair.server == Proxy::Ztunnel)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::plane::Policy;

    #[test]
    fn a_node_proxy_is_not_multiplied_by_the_pods() {
        let pair = |proxy| Variant::new("a", "A", [proxy; 2], Policy::CLIENT_ONLY);
        assert!(has_a_proxy_for_each_pod(&pair(Proxy::Culvert), true));
        assert!(has_a_proxy_for_each_pod(&pair(Proxy::Ztunnel), false));
        assert!(!has_a_proxy_for_each_pod(&pair(Proxy::Ztunnel), true));
        let many = Variant {
            clients: 4,
            ..pair(Proxy::Culvert)
        };
        assert!(!has_a_proxy_for_each_pod(&many, true));
    }
}
