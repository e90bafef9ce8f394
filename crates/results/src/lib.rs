//! Histograms, Fortio's result format, statistics and HTML reports.
//!
//! A run records into [`Histogram`]s and a [`Timeline`], and ends as a [`RunResult`]: Fortio's
//! JSON with our keys after Fortio's. [`RunResult::read`] opens the files of both programs.

mod buckets;
pub mod chart;
pub mod compare;
mod details;
mod endpoint;
pub mod export;
mod file;
mod foreign;
pub mod format;
pub mod go;
mod histogram;
pub mod merge;
mod moments;
mod null;
mod packed;
pub mod page;
pub mod redact;
pub mod report;
mod request;
mod result;
pub mod selector;
mod sparse;
pub mod stats;
mod stream;
mod summary;
mod timeline;
mod times;
mod timing;

pub use buckets::{Bucket, Buckets, HistogramData, Percentile, Scale};
pub use details::{Details, GrpcDetails, HttpDetails, RetCodes, SocketDetails};
pub use endpoint::{Endpoint, MAX_ENDPOINTS};
pub use file::{FORMAT_VERSION, ParseError, ReadError};
pub use histogram::{Histogram, Unit};
pub use moments::Moments;
pub use packed::Packed;
pub use result::{
    Bulk, Generator, Limit, Pods, RunResult, Search, StartTime, Step, Threshold, Verdict,
};
pub use sparse::SparseHistogram;
pub use stream::{StreamRate, Streams};
pub use timeline::{Interval, Timeline, TimelineRecorder};
pub use times::{Times, Timings};
pub use timing::{Figure, Timing};
