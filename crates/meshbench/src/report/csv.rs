//! `figures.csv`: a row for each figure of each trial. It holds only ids and numbers, so nothing is quoted.

use serde_json::json;

use crate::results::Results;

pub(crate) fn csv(results: &Results) -> String {
    let mut text = "measure,variant,step,figure,baseline,median,low,high,rounds\n".to_owned();
    for (measure, figure) in results.study.figures() {
        for trial in &measure.trials {
            let numbers = match results.estimate(measure, figure, trial.id) {
                Ok(it) if results.is_lower_bound(measure, figure, trial.id) => {
                    format!("{},{},inf,{}", it.value, it.low, it.runs)
                }
                Ok(it) => format!("{},{},{},{}", it.value, it.low, it.high, it.runs),
                Err(_) => ",,,0".to_owned(),
            };
            let step = trial.point.as_ref().map(|point| point.value.to_string());
            let baseline = figure.baseline.filter(|baseline| *baseline != trial.id);
            let metric = json!(figure.metric);
            let cells = [
                measure.id,
                trial.series().0,
                step.as_deref().unwrap_or_default(),
                metric.as_str().unwrap_or_default(),
                baseline.unwrap_or_default(),
                &numbers,
            ];
            text += &(cells.join(",") + "\n");
        }
    }
    text
}
