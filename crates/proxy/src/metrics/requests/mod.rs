//! `istio_requests_total` and its three histograms.
//!
//! A label set prints as 67 lines, so these have a table of their own. Each worker counts in its own
//! [`Counts`](histogram::Counts), and a connection remembers those that it has used.

mod histogram;
mod labels;
mod log;
mod scrape;
mod table;
#[cfg(test)]
mod tests;

pub(super) use self::log::RequestLog;
pub(super) use self::scrape::RequestScrape;
pub(super) use self::table::RequestCounters;
