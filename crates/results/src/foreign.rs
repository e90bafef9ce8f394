//! The results of earlier Fortio releases and of Nighthawk, brought to the shape of today's Fortio.

use serde_json::{Map, Value, json};

use crate::StartTime;

type Object = Map<String, Value>;

const HISTOGRAMS: [&str; 5] = [
    "DurationHistogram",
    "ErrorsDurationHistogram",
    "Sizes",
    "HeaderSizes",
    "ConnectionStats",
];

/// Rewrites what it knows, and leaves any other fault for the parser to name.
pub(crate) fn normalise(result: &mut Object) {
    from_protobuf(result);
    from_earlier_fortio(result);
    from_failed_start(result);
    count_unlisted_calls(result);
}

/// Nighthawk writes protobuf's JSON, in which a 64-bit integer is a string.
fn from_protobuf(result: &mut Object) {
    let integer = |value: &mut Value| {
        if let Some(number) = value.as_str().and_then(|text| text.parse::<u64>().ok()) {
            *value = number.into();
        }
    };
    for name in HISTOGRAMS {
        let Some(histogram) = result.get_mut(name) else {
            continue;
        };
        histogram.get_mut("Count").map(integer);
        let buckets = histogram.get_mut("Data").and_then(Value::as_array_mut);
        let counts = buckets.into_iter().flatten();
        counts
            .filter_map(|it| it.get_mut("Count"))
            .for_each(integer);
    }
    if let Some(Value::Object(codes)) = result.get_mut("RetCodes") {
        codes.values_mut().for_each(integer);
    }
    if let Some(rate @ Value::Number(_)) = result.get_mut("RequestedQPS") {
        *rate = rate.to_string().into();
    }
    if let Some(nanos) = result.get_mut("ActualDuration")
        && nanos.is_f64()
        && let Some(fractional @ 0.0..) = nanos.as_f64()
    {
        *nanos = (fractional.round() as u64).into();
    }
}

fn from_earlier_fortio(result: &mut Object) {
    // Before 0.3.7.
    (result.entry("StartTime")).or_insert_with(|| StartTime::default().to_string().into());
    // Before 0.9.0 there were two kinds of run, and only HTTP had these keys.
    let is_http = ["Sizes", "URL"].iter().any(|key| result.contains_key(*key));
    if result.contains_key("RetCodes") {
        let run_type = if is_http { "HTTP" } else { "GRPC Health" };
        result.entry("RunType").or_insert(run_type.into());
    }
    // Before 1.2.0, a gRPC outcome was the number of its health status.
    let run_type = result.get("RunType").and_then(Value::as_str);
    if run_type.is_some_and(|name| name.starts_with("GRPC"))
        && let Some(Value::Object(codes)) = result.get_mut("RetCodes")
    {
        let names = [
            "ERROR",
            "UNKNOWN",
            "SERVING",
            "NOT_SERVING",
            "SERVICE_UNKNOWN",
        ];
        for (number, name) in (-1..).zip(names) {
            if let Some(count) = codes.remove(&number.to_string()) {
                codes.insert(name.into(), count);
            }
        }
    }
    // From 1.21.1 to 1.34, `ID` was the number of a worker.
    if result.get("ID").is_some_and(Value::is_number) {
        result.remove("ID");
    }
}

/// From 1.57.4, a run that could not start is saved with two invented calls, to colour its chart.
fn from_failed_start(result: &mut Object) {
    if result.get("error") != Some(&Value::Bool(true)) || !result.contains_key(HISTOGRAMS[0]) {
        return;
    }
    let message = result.get("message").and_then(Value::as_str);
    // Its `exception` is left out, since that quotes the URL with any secrets.
    let why = format!("It did not start: {}.", message.unwrap_or("an error"));
    result.insert("Unfinished".into(), why.into());
    for name in &HISTOGRAMS[..2] {
        result.insert((*name).into(), json!(crate::HistogramData::default()));
    }
}

/// Nighthawk lists only the replies that succeeded. The others must not pass for successes.
fn count_unlisted_calls(result: &mut Object) {
    let calls = result
        .get(HISTOGRAMS[0])
        .and_then(|it| it["Count"].as_u64());
    let times_errors = result.get(HISTOGRAMS[1]).is_some_and(Value::is_object);
    let codes = result.entry("RetCodes").or_insert(Value::Null);
    if codes.is_null() {
        *codes = json!({});
    }
    // A runner that is built on Fortio's library may have no codes, and tell its errors by their histogram.
    if let Value::Object(codes) = codes
        && !(codes.is_empty() && times_errors)
    {
        let listed = codes.values().filter_map(Value::as_u64);
        if let unlisted @ 1.. = listed.fold(calls.unwrap_or(0), u64::saturating_sub) {
            codes.insert("other".into(), unlisted.into());
        }
    }
}
