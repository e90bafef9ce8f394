//! A scrape in the OpenMetrics format.

use std::iter;

use http::HeaderMap;
use http::header::ACCEPT;

pub(super) const CONTENT_TYPE: &str = "application/openmetrics-text; version=1.0.0; charset=utf-8";

/// Whether the scraper lists it first, as Prometheus does.
pub(super) fn is_wanted(headers: &HeaderMap) -> bool {
    let accept = headers.get(ACCEPT).map(|it| it.as_bytes());
    accept.is_some_and(|it| it.starts_with(b"application/openmetrics-text"))
}

/// Converts chunks of whole lines in Prometheus's text format. There, a counter's family has the
/// name of its samples, and nothing marks the end.
pub(super) fn convert(chunks: impl Iterator<Item = String>) -> impl Iterator<Item = String> {
    let converted = chunks.map(|chunk| {
        let mut out = String::with_capacity(chunk.len());
        for line in chunk.split_inclusive('\n') {
            let heading = (line.starts_with("# HELP ") || line.starts_with("# TYPE ")).then(|| {
                let name_end = 7 + line[7..].find(' ')?;
                Some([line[..name_end].strip_suffix("_total")?, &line[name_end..]])
            });
            out.extend(heading.flatten().unwrap_or([line, ""]));
        }
        out
    });
    converted.chain(iter::once("# EOF\n".to_owned()))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_counters_heading_changes() {
        let text =
            "# HELP a_total b_total c\n# TYPE a_total counter\na_total 1\n# TYPE g gauge\ng 2\n";
        assert_eq!(
            String::from_iter(convert(iter::once(text.to_owned()))),
            "# HELP a b_total c\n# TYPE a counter\na_total 1\n# TYPE g gauge\ng 2\n# EOF\n"
        );
    }
}
