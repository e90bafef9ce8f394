//! The forms in which results are exported.

use culvert_results::{Figure, RunResult, export, report};

use crate::cli::Flags;

/// A form in which results are written, each with a flag for its path.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Format {
    Html,
    Csv,
    TimelineCsv,
    EndpointsCsv,
    IntervalLog(Figure),
}

impl Format {
    /// The formats that `flags` ask for, with their flags' names and their paths.
    pub(crate) fn requested(flags: &Flags) -> impl Iterator<Item = (Self, &'static str, &str)> {
        let tools = &flags.tools;
        let all = [
            (Self::Html, "-html", &*flags.output.html),
            (Self::Csv, "-csv", &tools.csv),
            (Self::TimelineCsv, "-timeline-csv", &tools.timeline_csv),
            (Self::EndpointsCsv, "-endpoints-csv", &tools.endpoints_csv),
            (
                Self::IntervalLog(Figure::Schedule),
                "-hdr-log",
                &tools.hdr_log,
            ),
            (
                Self::IntervalLog(Figure::Service),
                "-service-hdr-log",
                &tools.service_hdr_log,
            ),
        ];
        all.into_iter().filter(|(.., path)| !path.is_empty())
    }

    pub(crate) fn render(self, results: &[RunResult]) -> String {
        match self {
            Self::Html => report::html(results),
            Self::Csv => export::runs_csv(results),
            Self::TimelineCsv => export::timeline_csv(results),
            Self::EndpointsCsv => export::endpoints_csv(results),
            Self::IntervalLog(figure) => results
                .iter()
                .map(|result| export::interval_log(result, figure))
                .collect(),
        }
    }
}
