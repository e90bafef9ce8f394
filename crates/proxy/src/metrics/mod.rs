//! The data path's metrics and its access log.
//!
//! A connection that has a route gets a `ConnectionLog`. What goes wrong before that is counted as an
//! early failure.

mod connection_log;
mod exposition;
mod handover;
mod limits;
mod per_worker;
mod requests;
mod runtime;
mod scrape;
mod series;
mod telemetry;

pub use self::connection_log::OpenConnection;
pub(crate) use self::connection_log::{ConnectionLog, SavedLog};
pub use self::exposition::{Family, Samples, describe, pairs};
pub(crate) use self::handover::HandoverMetrics;
pub(crate) use self::limits::LimitMetrics;
pub(crate) use self::runtime::RuntimeCollector;
pub use self::scrape::Scrape;
pub(crate) use self::series::{EgressRefusal, Reporter, ResponseFlag};
pub(crate) use self::telemetry::WaypointEnds;
pub use self::telemetry::{Reporting, Telemetry};
