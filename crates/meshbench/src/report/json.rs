//! `summary.json`: every run's figures, and the estimates drawn from them.

use culvert_results::stats::Estimate;
use serde_json::{Value, json};

use crate::load::RunFlag;
use crate::results::{Proof, Results, Row, Run};

/// Rises only when a reader of the previous version would go wrong.
const VERSION: u32 = 1;

pub(crate) fn json(results: &Results) -> String {
    let study = results.study;
    let proofs = results.proofs.iter().map(|(variant, proof)| {
        let (key, detail) = outcome(proof);
        json!({"variant": variant.id, key: detail})
    });
    let links = results.link_proofs.iter().map(|(link, proof)| {
        let (shape, (key, detail)) = (link.shape(0), outcome(proof));
        let measures = study.measures.iter().filter(|it| it.link == Some(*link));
        json!({
            "measures": Value::from_iter(measures.map(|measure| measure.id)),
            "rate": shape.rate,
            "delay": shape.delay.as_secs_f64(),
            "loss": shape.loss,
            key: detail,
        })
    });
    let figures = study.figures().flat_map(|(measure, figure)| {
        measure.trials.iter().map(move |trial| {
            let outcome = results.estimate(measure, figure, trial.id);
            json!({
                "measure": measure.id,
                "figure": figure.metric,
                "trial": trial.id,
                "variant": trial.series().0,
                "step": trial.point.as_ref().map(|point| point.value),
                "baseline": figure.baseline.filter(|baseline| *baseline != trial.id),
                "estimate": outcome.as_ref().ok().map(estimate),
                "lowerBound": results.is_lower_bound(measure, figure, trial.id),
                "missing": outcome.err(),
            })
        })
    });
    let summary = json!({
        "version": VERSION,
        "meshbench": env!("CARGO_PKG_VERSION"),
        "study": study.name,
        "rounds": study.rounds,
        "finding": results.finding(),
        "stopped": results.stopped,
        "environment": results.environment,
        "proofs": Value::from_iter(proofs),
        "links": Value::from_iter(links),
        "figures": Value::from_iter(figures),
        "comparisons": Value::from_iter(results.rows().iter().map(comparison)),
        "runs": Value::from_iter(results.runs.iter().map(run)),
    });
    format!("{summary:#}\n")
}

fn outcome(proof: &Proof) -> (&'static str, Value) {
    match proof {
        Proof::Passed(seen) => ("passed", json!(seen)),
        Proof::Failed(reason) => ("failed", json!(reason)),
        Proof::NotRun(reason) => ("notRun", json!(reason)),
    }
}

fn comparison(row: &Row) -> Value {
    let outcome = row.outcome.as_ref();
    json!({
        "measure": row.measure.id,
        "figure": row.figure.metric,
        "trial": row.subject.id,
        "against": row.reference.id,
        "must": row.goal.map(|goal| goal.must),
        "slack": row.goal.and_then(|goal| goal.slack),
        "aim": row.goal.and_then(|goal| goal.aim),
        "ratio": outcome.ok().map(|(ratio, _)| estimate(ratio)),
        "verdict": outcome.ok().map(|(_, verdict)| verdict),
        "missing": outcome.err(),
    })
}

fn run(run: &Run) -> Value {
    json!({
        "measure": run.measure,
        "trial": run.trial,
        "round": run.round,
        "file": run.file,
        "values": run.values,
        "lowerBounds": run.lower_bounds,
        "flag": run.flag.as_ref().map(RunFlag::reason),
    })
}

fn estimate(estimate: &Estimate) -> Value {
    json!({
        "median": estimate.value,
        "low": estimate.low,
        "high": estimate.high,
        "rounds": estimate.runs,
        "confidence": estimate.confidence(),
    })
}
