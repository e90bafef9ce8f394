//! Result files: Fortio's own, ours, and damaged ones.

use std::fs;
use std::path::{Path, PathBuf};

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use culvert_results::{Histogram, ParseError, RunResult, Scale, Unit};
use hdrhistogram::serialization::{Deserializer, Serializer, V2DeflateSerializer};
use serde_json::Value;

fn golden() -> Vec<PathBuf> {
    let folder = Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/golden");
    let paths = fs::read_dir(folder)
        .unwrap()
        .map(|entry| entry.unwrap().path());
    let files = Vec::from_iter(paths.filter(|path| path.extension().is_some_and(|e| e == "json")));
    assert_eq!(files.len(), 11);
    files
}

/// `text` with its fractions rounded, since reading one may change its last bit.
fn rounded(text: &str) -> String {
    let round = |word: &str| match word.trim_end_matches([',', '\n']).parse::<f64>() {
        Ok(number) if word.contains('.') && number.fract() != 0.0 => {
            format!("{:.6e}", number * (1.0 + 1e-11))
        }
        _ => word.to_owned(),
    };
    text.split_inclusive([' ', '\n'])
        .map(|word| round(word.trim_end_matches(' ')) + " ")
        .collect()
}

fn ours() -> RunResult {
    let mut histogram = Histogram::new();
    (1..=1000).for_each(|n| histogram.record(n * n * 997));
    RunResult {
        format_version: Some(1),
        duration_histogram: histogram.export(Unit::Seconds, Scale::DURATIONS, &[50.0]),
        ..RunResult::default()
    }
}

#[test]
fn fortios_files_are_written_back_line_for_line() {
    for path in golden() {
        let result = RunResult::read(&path).unwrap();
        assert_eq!(
            rounded(&result.to_json()),
            rounded(&fs::read_to_string(&path).unwrap())
        );
        assert_eq!(result.errors(), result.errors_duration_histogram.count);
        assert_eq!(
            result.id,
            RunResult::make_id(result.start_time, 0, "golden")
        );
    }
}

#[test]
fn fortios_text_and_percentiles_follow_from_its_buckets() {
    // The one was printed with -quiet. The other's mean is a tie, which its last bit decides.
    let unfit = ["http-exactly.json", "h2c.json"];
    for path in golden()
        .iter()
        .filter(|path| !unfit.iter().any(|name| path.ends_with(name)))
    {
        let mut data = RunResult::read(path).unwrap().duration_histogram;
        let text = fs::read_to_string(path.with_extension("txt")).unwrap();
        assert!(
            text.contains(&format!("Aggregated Function Time : {data}\n")),
            "{path:?}: {data}"
        );
        for stated in std::mem::take(&mut data.percentiles) {
            assert!((data.percentile(stated.percentile).unwrap() - stated.value).abs() < 1e-12);
        }
    }
}

#[test]
fn our_files_keep_their_hdr_data_in_the_standard_encoding() {
    let json = ours().to_json();
    assert_eq!(RunResult::from_json(json.as_bytes()).unwrap(), ours());
    let value: Value = serde_json::from_str(&json).unwrap();
    let bytes = STANDARD.decode(value["HDR"]["DurationHistogram"].as_str().unwrap());
    let hdr = Deserializer::new().deserialize::<u64, _>(&mut &*bytes.unwrap());
    assert_eq!(hdr.unwrap().len(), 1000);
}

#[test]
fn a_zone_survives_and_names_the_file() {
    let json = ours()
        .to_json()
        .replace("1970-01-01T00:00:00Z", "2026-01-02T03:04:05.5-08:00");
    let result = RunResult::from_json(json.as_bytes()).unwrap();
    assert_eq!(result.to_json(), json);
    let id = |labels: &str| RunResult::make_id(result.start_time, 7, labels);
    assert_eq!(id("../a:80/é , b!"), "2026-01-02-030405_7_a_80_b");
    assert_eq!(id(&"x".repeat(200)).len(), 96);
}

#[test]
fn a_label_in_another_encoding_is_refused_and_not_altered() {
    let mut result = ours();
    result.labels = "caf#".into();
    let latin_1 = Vec::from_iter(
        result
            .to_json()
            .replace("caf#", "caf\0")
            .bytes()
            .map(|byte| match byte {
                0 => 0xE9,
                _ => byte,
            }),
    );
    let problem = RunResult::from_json(&latin_1).unwrap_err();
    assert!(matches!(problem, ParseError::Encoding), "{problem}");
}

#[test]
fn damaged_files_are_refused() {
    let mut five_digits = Vec::new();
    let huge = hdrhistogram::Histogram::<u64>::new_with_max(1 << 30, 5).unwrap();
    V2DeflateSerializer::new()
        .serialize(&huge, &mut five_digits)
        .unwrap();
    let problem = |pointer: &str, value: Value| {
        let mut json: Value = serde_json::from_str(&ours().to_json()).unwrap();
        *json.pointer_mut(pointer).unwrap() = value;
        RunResult::from_json(json.to_string().as_bytes()).unwrap_err()
    };
    assert!(matches!(
        problem("/FormatVersion", 2.into()),
        ParseError::Version(2)
    ));
    assert!(matches!(
        problem("/DurationHistogram/Count", 9.into()),
        ParseError::Counts(_)
    ));
    for (pointer, value) in [
        ("", Value::Array(Vec::new())),
        ("/StartTime", "yesterday".into()),
        ("/DurationHistogram", Value::Null),
        ("/HDR/DurationHistogram", "HISTFP////8=".into()),
        (
            "/HDR/DurationHistogram",
            STANDARD.encode(five_digits).into(),
        ),
    ] {
        assert!(
            matches!(problem(pointer, value), ParseError::Json(_)),
            "{pointer}"
        );
    }
    let missing = RunResult::read("no/such.json").unwrap_err().to_string();
    assert!(
        missing.starts_with("no/such.json: cannot read"),
        "{missing}"
    );
}

#[test]
fn a_result_without_codes_passes_no_failure_for_a_success() {
    let errors = |file: &Value| {
        let result = RunResult::from_json(file.to_string().as_bytes()).unwrap();
        let saved = RunResult::from_json(result.to_json().as_bytes()).unwrap();
        assert_eq!(saved.errors(), result.errors());
        result.errors()
    };
    let mut file: Value = serde_json::from_str(&ours().to_json()).unwrap();
    let object = file.as_object_mut().unwrap();
    object.retain(|key, _| !["FormatVersion", "RetCodes", "HDR"].contains(&key.as_str()));
    assert_eq!(errors(&file), 0);
    file["ErrorsDurationHistogram"] = file["DurationHistogram"].clone();
    assert_eq!(errors(&file), 1000);
    file["ErrorsDurationHistogram"] = Value::Null;
    assert_eq!(errors(&file), 1000);
}
