//! Results in the formats of other tools: CSV, and HdrHistogram's interval log.

use std::time::{Duration, SystemTime};

use hdrhistogram::serialization::V2DeflateSerializer;
use hdrhistogram::serialization::interval_log::IntervalLogWriterBuilder;

use crate::{
    Figure, HistogramData, Interval, RunResult, StartTime, StreamRate, Streams, Timing, Timings,
};

/// The columns of each latency figure, and their percentiles.
const PERCENTILES: [(&str, f64); 6] = [
    ("p50", 50.0),
    ("p75", 75.0),
    ("p90", 90.0),
    ("p99", 99.0),
    ("p999", 99.9),
    ("max", 100.0),
];

/// A row for each run. Latencies are in milliseconds; a figure that a run lacks is an empty cell.
pub fn runs_csv(results: &[RunResult]) -> String {
    let mut csv = "id,labels,run_type,target,start_time,duration_s,requested_qps,actual_qps,workers,calls,errors,dropped,valid".to_owned();
    for figure in ["service", "schedule", "lateness"] {
        csv += &format!(
            ",{figure}_min_ms,{figure}_mean_ms{}",
            percentile_headings(figure)
        );
    }
    csv += &timing_headings(&Timing::ALL[2..]);
    for result in results {
        let texts = [
            &result.id,
            &result.labels,
            &result.run_type,
            result.target(),
        ];
        let mut cells = texts.map(text).to_vec();
        cells.extend([
            optional(Some(result.start_time).filter(|time| *time != StartTime::default())),
            result.elapsed().as_secs_f64().to_string(),
            result
                .requested_qps
                .parse()
                .ok()
                .filter(|rate: &f64| rate.is_finite())
                .map_or_else(|| text(&result.requested_qps), |rate| rate.to_string()),
            result.actual_qps.to_string(),
            result.num_threads.to_string(),
            result.calls().to_string(),
            result.errors().to_string(),
            optional(result.dropped),
            optional(result.verdict.as_ref().map(|verdict| verdict.valid)),
        ]);
        for histogram in [
            Some(&result.duration_histogram),
            result.schedule_histogram.as_ref(),
            result.lateness_histogram.as_ref(),
        ] {
            cells.extend(latency_cells(
                histogram.filter(|histogram| histogram.count > 0),
            ));
        }
        cells.extend(timing_cells(
            &Timing::ALL[2..],
            &result.times,
            result.streams,
        ));
        csv += &(cells.join(",") + "\r\n");
    }
    csv
}

/// A row for each endpoint of each run.
pub fn endpoints_csv(results: &[RunResult]) -> String {
    let mut csv = "id,endpoint,calls,errors".to_owned() + &timing_headings(&Timing::ALL);
    for result in results {
        for endpoint in &result.endpoints {
            let mut cells = vec![text(&result.id), text(&endpoint.name)];
            cells.extend([endpoint.calls, endpoint.errors].map(|count| count.to_string()));
            cells.extend(timing_cells(
                &Timing::ALL,
                &endpoint.times,
                endpoint.streams,
            ));
            csv += &(cells.join(",") + "\r\n");
        }
    }
    csv
}

/// The last headings of a line.
fn timing_headings(timings: &[Timing]) -> String {
    let times = timings.iter().map(|it| percentile_headings(it.key()));
    let rates = StreamRate::ALL.map(|rate| format!(",{}_per_s", rate.key()));
    String::from_iter(times.chain(rates)) + "\r\n"
}

fn timing_cells(timings: &[Timing], measured: &Timings, streams: Option<Streams>) -> Vec<String> {
    let times = timings.iter().flat_map(|&timing| {
        PERCENTILES
            .map(|(_, percent)| Some(milliseconds(measured.get(timing)?.percentile(percent)?)))
    });
    let rates = StreamRate::ALL.map(|rate| rate.of(&streams?));
    times.chain(rates).map(optional).collect()
}

fn milliseconds(seconds: f64) -> f64 {
    (seconds * 1e9).round() / 1e6
}

/// A row for each interval of each run.
pub fn timeline_csv(results: &[RunResult]) -> String {
    let mut csv = format!(
        "id,offset_s,length_s,calls,errors,dropped{}{}\r\n",
        percentile_headings("service"),
        percentile_headings("schedule")
    );
    for result in results {
        for interval in &result.timeline.intervals {
            let mut cells = vec![text(&result.id)];
            cells.extend(
                [interval.offset, interval.length].map(|nanos| (nanos as f64 / 1e9).to_string()),
            );
            cells.extend(
                [interval.calls, interval.errors, interval.dropped].map(|count| count.to_string()),
            );
            for figure in [Figure::Service, Figure::Schedule] {
                let histogram = interval.latencies(figure).unpack();
                let at = |percent| {
                    (histogram.count() > 0).then(|| histogram.percentile(percent) as f64 / 1e6)
                };
                cells.extend(PERCENTILES.map(|(_, percent)| optional(at(percent))));
            }
            csv += &(cells.join(",") + "\r\n");
        }
    }
    csv
}

/// One figure of a run as an interval log, in nanoseconds. Each call is in exactly one untagged
/// line, so a reader that adds up all lines gets the run's own histogram.
pub fn interval_log(result: &RunResult, figure: Figure) -> String {
    let millis = u64::try_from(result.start_time.timestamp.as_millisecond()).unwrap_or(0);
    let start = SystemTime::UNIX_EPOCH + Duration::from_millis(millis);
    let (mut log, mut serializer) = (Vec::new(), V2DeflateSerializer::new());
    let mut writer = IntervalLogWriterBuilder::new()
        .add_comment("[Histogram log format version 1.3]")
        .add_comment(&format!(
            "{}, in nanoseconds; Interval_Max is in milliseconds",
            figure.name()
        ))
        .with_start_time(start)
        .with_base_time(start)
        .with_max_value_divisor(1e6)
        .begin_log_with(&mut log, &mut serializer)
        .expect("a vector takes any write");
    for interval @ Interval { offset, length, .. } in &result.timeline.intervals {
        let histogram = interval.latencies(figure).unpack();
        writer
            .write_histogram(
                histogram.hdr(),
                Duration::from_nanos(*offset),
                Duration::from_nanos(*length),
                None,
            )
            .expect("counts are below 2^63, and a vector takes any write");
    }
    String::from_utf8(log).expect("the log is text")
}

fn percentile_headings(figure: &str) -> String {
    PERCENTILES
        .map(|(name, _)| format!(",{figure}_{name}_ms"))
        .concat()
}

fn latency_cells(histogram: Option<&HistogramData>) -> Vec<String> {
    let Some(histogram) = histogram else {
        return vec![String::new(); 2 + PERCENTILES.len()];
    };
    let percentiles = histogram.percentiles_at(&PERCENTILES.map(|(_, percent)| percent));
    let seconds = [histogram.min, histogram.avg]
        .into_iter()
        .chain(percentiles.iter().map(|entry| entry.value));
    seconds
        .map(|value| milliseconds(value).to_string())
        .collect()
}

fn optional(value: Option<impl ToString>) -> String {
    value.map(|value| value.to_string()).unwrap_or_default()
}

/// Quotes a text cell, and puts an apostrophe before anything that a spreadsheet would run as a
/// formula. That includes what follows a semicolon, where a spreadsheet that expects that separator
/// starts a new cell in spite of the quotes. Tabs and line breaks become spaces for the same reason.
fn text(value: &str) -> String {
    let mut cell = String::from('"');
    let mut starts_cell = true;
    for character in value.chars() {
        if starts_cell && "=+-@＝＋－＠".contains(character) {
            cell.push('\'');
        }
        match character {
            '"' => cell.push_str("\"\""),
            _ if character.is_control() => cell.push(' '),
            _ => cell.push(character),
        }
        starts_cell = character == ';'
            || (starts_cell
                && (character == '"' || character.is_whitespace() || character.is_control()));
    }
    cell + "\""
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn no_cell_starts_a_formula() {
        assert_eq!(text("=1+1"), r#""'=1+1""#);
        assert_eq!(text("\t@SUM(A1)"), r#"" '@SUM(A1)""#);
        assert_eq!(text("a;-2\r\n=3"), r#""a;'-2  =3""#);
        assert_eq!(text(r#"say "a-b", x=1"#), r#""say ""a-b"", x=1""#);
    }
}
