//! Reading and writing result files.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::{self, Read};
use std::path::{Path, PathBuf};

use serde::de::{DeserializeOwned, IgnoredAny};
use serde::{Deserialize, Serialize};
use serde_json::ser::{Formatter, PrettyFormatter};
use serde_json::{Map, Value};

use crate::buckets::HistogramData;
use crate::details::Details;
use crate::foreign;
use crate::histogram::Unit;
use crate::packed::Packed;
use crate::result::RunResult;

/// The version of our keys. It rises only when a reader of the previous one would go wrong.
pub const FORMAT_VERSION: u32 = 1;

/// Far above any real result, whose bulk is a timeline of a few megabytes at most.
const MAX_FILE_LEN: u64 = 64 << 20;

/// A result file that cannot be used.
#[derive(Debug, thiserror::Error)]
#[error("{}: {problem}", path.display())]
pub struct ReadError {
    /// The file.
    pub path: PathBuf,
    /// What is wrong with it.
    pub problem: ParseError,
}

/// What is wrong with a result.
#[derive(Debug, thiserror::Error)]
pub enum ParseError {
    /// The file cannot be read.
    #[error("cannot read the file: {0}")]
    Io(io::Error),
    /// It is larger than any result.
    #[error("larger than 64 MiB; give a file written by `loadgen load -json` or by Fortio")]
    TooLarge,
    /// It is not text.
    #[error("not UTF-8 text; give a file written by `loadgen load -json` or by Fortio")]
    Encoding,
    /// It is not JSON, or not a result.
    #[error("not a result ({0}); give a file written by `loadgen load -json` or by Fortio")]
    Json(serde_json::Error),
    /// A later loadgen wrote it.
    #[error("format version {0} is newer than {FORMAT_VERSION}; read it with a newer loadgen")]
    Version(u32),
    /// A histogram contradicts itself.
    #[error("the counts of {0} do not add up; the file was edited or damaged, so use the original")]
    Counts(&'static str),
}

impl From<serde_json::Error> for ParseError {
    fn from(error: serde_json::Error) -> Self {
        Self::Json(error)
    }
}

/// The keys that lie outside [`RunResult`]'s own serde form.
#[derive(Serialize)]
struct Document<'a> {
    #[serde(flatten)]
    result: &'a RunResult,
    #[serde(rename = "HDR", skip_serializing_if = "BTreeMap::is_empty")]
    hdr: BTreeMap<&'static str, Packed>,
}

/// JSON from which several structs each take their keys.
trait Source {
    fn part<T: DeserializeOwned>(&self) -> serde_json::Result<T>;
}

impl Source for str {
    fn part<T: DeserializeOwned>(&self) -> serde_json::Result<T> {
        serde_json::from_str(self)
    }
}

impl Source for Map<String, Value> {
    fn part<T: DeserializeOwned>(&self) -> serde_json::Result<T> {
        T::deserialize(self)
    }
}

impl RunResult {
    /// Reads a file written by loadgen or by Fortio.
    pub fn read(path: impl AsRef<Path>) -> Result<Self, ReadError> {
        let path = path.as_ref();
        let mut bytes = Vec::new();
        let length = File::open(path).and_then(|f| f.take(MAX_FILE_LEN).read_to_end(&mut bytes));
        match length {
            Ok(length) if length as u64 == MAX_FILE_LEN => Err(ParseError::TooLarge),
            Ok(_) => Self::from_json(&bytes),
            Err(error) => Err(ParseError::Io(error)),
        }
        .map_err(|problem| ReadError {
            path: path.to_owned(),
            problem,
        })
    }

    /// Parses what [`Self::to_json`], any Fortio or Nighthawk wrote, in UTF-8 or marked UTF-16.
    /// Unknown keys are ignored, and secrets in the target are dropped.
    pub fn from_json(json: &[u8]) -> Result<Self, ParseError> {
        #[derive(Deserialize)]
        struct Outline {
            #[serde(rename = "FormatVersion")]
            version: Option<u32>,
            #[serde(rename = "DurationHistogram")]
            histogram: Option<IgnoredAny>,
        }

        let (text, _, is_malformed) = encoding_rs::UTF_8.decode(json);
        if is_malformed {
            return Err(ParseError::Encoding);
        }
        let outline: Outline = serde_json::from_str(&text)?;
        match (outline.version, outline.histogram) {
            (Some(newer), _) if newer > FORMAT_VERSION => Err(ParseError::Version(newer)),
            (None, Some(_)) => {
                let mut object = serde_json::from_str(&text)?;
                foreign::normalise(&mut object);
                Self::parse(&object).map_err(|error| Self::locate(error, &text))
            }
            _ => Self::parse(&*text),
        }
    }

    /// Adds a line and a column to an error in the rewritten `text`, if the original has it too.
    fn locate(error: ParseError, text: &str) -> ParseError {
        match (&error, Self::parse(text)) {
            (ParseError::Json(bare), Err(ParseError::Json(placed)))
                if placed.to_string().starts_with(&bare.to_string()) =>
            {
                placed.into()
            }
            _ => error,
        }
    }

    fn parse(json: &(impl Source + ?Sized)) -> Result<Self, ParseError> {
        #[derive(Deserialize)]
        struct Hdr {
            #[serde(default, rename = "HDR")]
            by_name: BTreeMap<String, Packed>,
        }

        let mut result: Self = json.part()?;
        result.details = match result.run_type.split(' ').next() {
            Some("GRPC" | "Custom") => Details::Grpc(json.part()?),
            Some("TCP" | "UDP") => Details::Socket(json.part()?),
            _ => Details::Http(json.part()?),
        };
        result.redact();
        let mut hdr = json.part::<Hdr>()?.by_name;
        for (name, unit, data) in result.histograms() {
            data.hdr = hdr.remove(name).map(|packed| (packed, unit));
            let mut counts = data.data.iter().map(|bucket| bucket.count);
            let in_buckets = counts.try_fold(0, u64::checked_add);
            let in_hdr = data.hdr.as_ref().map(|(packed, _)| packed.unpack().count());
            if in_buckets != Some(data.count) || in_hdr.is_some_and(|n| n != data.count) {
                return Err(ParseError::Counts(name));
            }
        }
        if !result.times.add_up() {
            return Err(ParseError::Counts("Times"));
        }
        if !result.endpoints.iter().all(|it| it.times.add_up()) {
            return Err(ParseError::Counts("Endpoints"));
        }
        Ok(result)
    }

    /// The file's content, laid out as Go would, with a final newline.
    pub fn to_json(&self) -> String {
        let mut result = self.clone();
        let histograms = result.histograms().into_iter();
        let hdr = histograms.filter_map(|(name, _, data)| Some((name, data.hdr.take()?.0)));
        let document = Document {
            hdr: hdr.collect(),
            result: &result,
        };
        let mut json = Vec::new();
        let formatter = GoFormatter(PrettyFormatter::new());
        document
            .serialize(&mut serde_json::Serializer::with_formatter(
                &mut json, formatter,
            ))
            .expect("every key is a string, and a vector takes any write");
        json.push(b'\n');
        String::from_utf8(json).expect("JSON is UTF-8")
    }

    /// Every histogram that can have HDR data, under its key.
    fn histograms(&mut self) -> Vec<(&'static str, Unit, &mut HistogramData)> {
        use Unit::{Bytes, Seconds};
        let errors = &mut self.errors_duration_histogram;
        let mut all = vec![
            ("DurationHistogram", Seconds, &mut self.duration_histogram),
            ("ErrorsDurationHistogram", Seconds, errors),
        ];
        if let Some(schedule) = &mut self.schedule_histogram {
            all.push(("ScheduleHistogram", Seconds, schedule));
        }
        if let Some(lateness) = &mut self.lateness_histogram {
            all.push(("LatenessHistogram", Seconds, lateness));
        }
        if let Some(service) = &mut self.success_duration_histogram {
            all.push(("SuccessDurationHistogram", Seconds, service));
        }
        if let Some(schedule) = &mut self.success_schedule_histogram {
            all.push(("SuccessScheduleHistogram", Seconds, schedule));
        }
        if let Details::Http(http) = &mut self.details {
            all.push(("Sizes", Bytes, &mut http.sizes));
            all.push(("HeaderSizes", Bytes, &mut http.header_sizes));
            all.push(("ConnectionStats", Seconds, &mut http.connection_stats));
        }
        all
    }
}

/// Two-space indentation, and floats as `encoding/json` writes them. Istio's scripts name their
/// columns after the text of a percentile, so `50` must not become `50.0`.
struct GoFormatter(PrettyFormatter<'static>);

macro_rules! delegate {
    ($($method:ident($($first:ident)?)),*) => {$(
        fn $method<W: ?Sized + io::Write>(&mut self, out: &mut W $(, $first: bool)?) -> io::Result<()> {
            self.0.$method(out $(, $first)?)
        }
    )*};
}

impl Formatter for GoFormatter {
    fn write_f64<W: ?Sized + io::Write>(&mut self, out: &mut W, value: f64) -> io::Result<()> {
        match value.abs() {
            0.0 | 1e-6..1e21 => write!(out, "{value}"),
            _ => write!(out, "{value:e}"),
        }
    }

    delegate! {
        begin_array(), end_array(), begin_array_value(first), end_array_value(),
        begin_object(), end_object(), begin_object_key(first),
        begin_object_value(), end_object_value()
    }
}
