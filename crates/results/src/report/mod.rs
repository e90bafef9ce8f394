//! The HTML report of one run or several, from loadgen's result files or Fortio's.

mod charts;
mod notes;
mod several;
mod single;
mod tables;

use crate::RunResult;
use crate::page::{Html, Page, Tone};
use notes::started;

/// The name above the title of loadgen's pages.
pub const PROGRAM: &str = concat!("loadgen ", env!("CARGO_PKG_VERSION"));

/// The report as a self-contained document.
pub fn html(results: &[RunResult]) -> String {
    html_without(results, &[])
}

/// The report, with a notice of each file that was left out of it.
pub fn html_without(results: &[RunResult], left_out: &[String]) -> String {
    let mut page = page(results);
    for why in left_out {
        page.push(Html::notice(Tone::Warning, "Left out.", why));
    }
    append(&mut page, results);
    page.to_string()
}

/// A page with only the report's heading.
pub fn page(results: &[RunResult]) -> Page {
    let (title, subtitle) = heading(results);
    Page::new(PROGRAM, title, subtitle)
}

/// Adds the report's content to a page that has its own heading.
pub fn append(page: &mut Page, results: &[RunResult]) {
    match results {
        [] => {}
        [result] => single::append(page, result),
        _ => several::append(page, results),
    }
}

fn heading(results: &[RunResult]) -> (String, String) {
    let [result] = results else {
        let first = results
            .iter()
            .min_by_key(|result| result.start_time.timestamp);
        let subtitle = first.map(|result| format!("The first began on {}", started(result)));
        return (
            format!("{} load tests side by side", results.len()),
            subtitle.unwrap_or_default(),
        );
    };
    let subtitle = format!(
        "{} load on {}, {}",
        match result.protocol() {
            name if name == "WebSocket" => name,
            _ => result.run_type.clone(),
        },
        result.target(),
        started(result)
    );
    (result.title(), subtitle)
}
