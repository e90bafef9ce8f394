//! `/debug/pprof/profile`: where the CPU's time goes, in the format that `go tool pprof` reads.

use std::collections::HashMap;
use std::ops::RangeInclusive;
use std::thread;
use std::time::Duration;

use anyhow::{Context, Result, bail};
use pprof::{ProfilerGuardBuilder, Report};
use prost::Message;
use tokio::sync::{Mutex, oneshot};

/// Held while a profile is taken. The process has one timer for that.
pub(super) static RUNNING: Mutex<()> = Mutex::const_new(());

/// Unwinding through these could take a lock that the sampled thread holds.
const UNSAFE_TO_UNWIND: [&str; 4] = ["libc", "libgcc", "pthread", "vdso"];

/// What a request asks for.
#[derive(Debug, PartialEq)]
pub(super) struct Settings {
    seconds: u32,
    /// Samples for each second of CPU.
    frequency: u32,
}

impl Settings {
    pub(super) fn parse(query: &str) -> Result<Self> {
        let mut settings = Self {
            seconds: 10,
            frequency: 1000,
        };
        for parameter in query.split('&').filter(|it| !it.is_empty()) {
            let (name, value) = parameter.split_once('=').unwrap_or((parameter, ""));
            let within = |range: RangeInclusive<u32>| {
                let number = value.parse().ok().filter(|it| range.contains(it));
                number.with_context(|| format!("give {name} from 1 to {}", range.end()))
            };
            match name {
                "seconds" => settings.seconds = within(1..=300)?,
                "frequency" => settings.frequency = within(1..=1000)?,
                _ => bail!("unknown parameter; use ?seconds=N&frequency=HERTZ"),
            }
        }
        Ok(settings)
    }
}

/// Samples every thread. Reading the symbols is slow, so it has a thread of its own.
pub(super) async fn take(settings: Settings) -> Result<Vec<u8>> {
    let running = RUNNING
        .try_lock()
        .context("a profile is being taken already")?;
    let (sender, receiver) = oneshot::channel();
    thread::Builder::new().name("admin".into()).spawn(move || {
        let _ = sender.send(sample(&settings).map(|report| encode(&report, &settings)));
        drop(running);
    })?;
    Ok(receiver.await??)
}

fn sample(settings: &Settings) -> pprof::Result<Report> {
    let profiler = ProfilerGuardBuilder::default()
        .frequency(settings.frequency.cast_signed())
        .blocklist(&UNSAFE_TO_UNWIND)
        .build()?;
    thread::sleep(Duration::from_secs(settings.seconds.into()));
    profiler.report().build()
}

/// Each function has one location, and both have the index of its name as their id.
fn encode(report: &Report, settings: &Settings) -> Vec<u8> {
    let mut profile = Profile {
        sample_type: vec![ValueType { kind: 1, unit: 2 }],
        string_table: ["", "samples", "count"].map(String::from).into(),
        duration_nanos: u64::from(settings.seconds) * 1_000_000_000,
        ..Profile::default()
    };
    let mut ids = HashMap::new();
    for (stack, &count) in &report.data {
        let functions = stack.frames.iter().flatten().map(|symbol| symbol.name());
        let location_id =
            Vec::from_iter(functions.chain([stack.thread_name_or_id()]).map(|name| {
                *ids.entry(name).or_insert_with_key(|name| {
                    let id = profile.string_table.len() as u64;
                    profile.string_table.push(name.clone());
                    profile.function.push(Function { id, name: id });
                    let line = vec![Line { function_id: id }];
                    profile.location.push(Location { id, line });
                    id
                })
            }));
        let value = vec![count as i64];
        profile.sample.push(Sample { location_id, value });
    }
    profile.encode_to_vec()
}

/// The part of `perftools.profiles.Profile` that is filled.
#[derive(Message)]
struct Profile {
    #[prost(message, repeated, tag = "1")]
    sample_type: Vec<ValueType>,
    #[prost(message, repeated, tag = "2")]
    sample: Vec<Sample>,
    #[prost(message, repeated, tag = "4")]
    location: Vec<Location>,
    #[prost(message, repeated, tag = "5")]
    function: Vec<Function>,
    #[prost(string, repeated, tag = "6")]
    string_table: Vec<String>,
    #[prost(uint64, tag = "10")]
    duration_nanos: u64,
}

#[derive(Message)]
struct ValueType {
    #[prost(uint64, tag = "1")]
    kind: u64,
    #[prost(uint64, tag = "2")]
    unit: u64,
}

#[derive(Message)]
struct Sample {
    #[prost(uint64, repeated, tag = "1")]
    location_id: Vec<u64>,
    #[prost(int64, repeated, tag = "2")]
    value: Vec<i64>,
}

#[derive(Message)]
struct Location {
    #[prost(uint64, tag = "1")]
    id: u64,
    #[prost(message, repeated, tag = "4")]
    line: Vec<Line>,
}

#[derive(Message)]
struct Line {
    #[prost(uint64, tag = "1")]
    function_id: u64,
}

#[derive(Message)]
struct Function {
    #[prost(uint64, tag = "1")]
    id: u64,
    #[prost(uint64, tag = "2")]
    name: u64,
}
