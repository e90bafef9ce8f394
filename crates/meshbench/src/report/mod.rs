//! Results for people, on the terminal and as a page, and for programs, as JSON and CSV.

mod by_measure;
mod charts;
mod csv;
mod headline;
mod html;
mod joined;
mod json;
mod markdown;
mod method;
mod notes;
mod paths;
mod tables;
mod text;
mod variants;

pub(crate) use csv::csv;
pub(crate) use html::html;
pub(crate) use joined::Joined;
pub(crate) use json::json;
pub(crate) use markdown::markdown;
pub(crate) use text::text;

const PROGRAM: &str = concat!("meshbench ", env!("CARGO_PKG_VERSION"));
