//! The query parameters with which a request shapes its echo.

use std::borrow::Cow;
use std::time::Duration;

use culvert_results::go;
use http::header::{CONNECTION, CONTENT_LENGTH, TRANSFER_ENCODING};
use http::{HeaderMap, HeaderName, HeaderValue, StatusCode};

use super::http::Query;

/// What one request asks for, once its random choices are made.
#[derive(Debug, Default, PartialEq)]
pub(super) struct EchoParams {
    pub(super) status: StatusCode,
    pub(super) delay: Duration,
    /// The length of a body to send in place of the echo.
    pub(super) size: Option<usize>,
    pub(super) gzip: bool,
    /// For the reply; `close` is among them.
    pub(super) headers: HeaderMap,
}

impl EchoParams {
    /// Reads `query`. `roll` gives a new number from 0 up to 100 for each choice.
    pub(super) fn new(query: Query<'_>, mut roll: impl FnMut() -> f64) -> Self {
        let mut params = Self::default();
        let [mut status, mut delay, mut size, mut close, mut gzip] =
            [const { None::<Cow<'_, str>> }; 5];
        for (name, value) in query.pairs().filter(|(_, value)| !value.is_empty()) {
            let slot = match &*name {
                "status" => &mut status,
                "delay" => &mut delay,
                "size" => &mut size,
                "close" => &mut close,
                "gzip" => &mut gzip,
                "header" => {
                    params.headers.extend(header(&value));
                    continue;
                }
                _ => continue,
            };
            slot.get_or_insert(value);
        }
        if let Some(list) = status {
            params.status = choose(&list, roll(), final_status)
                .map_or(StatusCode::BAD_REQUEST, Option::unwrap_or_default);
        }
        if let Some(list) = delay {
            params.delay = choose(&list, roll(), |text| go::parse_duration(text).ok())
                .flatten()
                .unwrap_or_default();
        }
        params.size = size.and_then(|list| choose(&list, roll(), |text| text.parse().ok())?);
        params.gzip = gzip.is_some_and(|chance| happens(&chance, roll()));
        if close.is_some_and(|chance| happens(&chance, roll())) {
            params
                .headers
                .insert(CONNECTION, HeaderValue::from_static("close"));
        }
        params
    }
}

/// Picks from `a` or `a:20,b:0.5`. `None` if the list is malformed or exceeds 100%, and
/// `Some(None)` if the roll falls in the share that it leaves over.
fn choose<T>(list: &str, roll: f64, parse: impl Fn(&str) -> Option<T>) -> Option<Option<T>> {
    if !list.contains([':', ',']) {
        return parse(list).map(Some);
    }
    let (mut total, mut chosen) = (0.0, None);
    for entry in list.split(',') {
        let (value, share) = entry.split_once(':')?;
        let value = parse(value)?;
        total += share
            .trim_end_matches('%')
            .parse()
            .ok()
            .filter(|share: &f64| *share >= 0.0)?;
        if chosen.is_none() && roll < total {
            chosen = Some(value);
        }
    }
    // Decimal shares that make 100 can add up to slightly more in binary.
    (total <= 100.000_05).then_some(chosen)
}

/// `false`, a percentage, or anything else for always.
fn happens(chance: &str, roll: f64) -> bool {
    chance != "false" && chance.parse().map_or(true, |percent| roll < percent)
}

fn final_status(text: &str) -> Option<StatusCode> {
    text.parse()
        .ok()
        .filter(|status: &StatusCode| !status.is_informational())
}

/// Parses `Name:value`. The framing headers are the server's: a wrong one would corrupt the reply.
pub(super) fn header(text: &str) -> Option<(HeaderName, HeaderValue)> {
    let (name, value) = text.split_once(':')?;
    let name: HeaderName = name.trim().parse().ok()?;
    (name != CONTENT_LENGTH && name != TRANSFER_ENCODING)
        .then_some((name, value.trim().parse().ok()?))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_status_is_chosen_by_its_share() {
        for (list, roll, expected) in [
            ("503", 99.0, 503),
            ("503:20,404:0.5", 19.9, 503),
            ("503:20,404:0.5%25", 20.4, 404),
            ("503:20,404:0.5", 20.5, 200),
            ("500:0", 0.0, 200),
            ("500:33.3,501:33.3,502:33.4", 99.99, 502),
            ("503:60,404:50", 0.0, 400),
            ("503,404", 0.0, 400),
            ("503:NaN", 0.0, 400),
            ("99", 0.0, 400),
            ("101", 0.0, 400),
        ] {
            assert_eq!(
                EchoParams::new(Query(&format!("status={list}")), || roll).status,
                expected,
                "{list}"
            );
        }
    }

    #[test]
    fn malformed_parameters_are_dropped() {
        let query = "delay=5&size=x&close=false&gzip=0&header=X&header=A:b%0D%0AB:c&header=Content-Length:9";
        assert_eq!(EchoParams::new(Query(query), || 0.0), EchoParams::default());
    }

    #[test]
    fn the_first_value_wins_and_headers_add_up() {
        let query = "delay=10ms:20,1s:5&size=7&size=8&close=30&gzip=true&header=X-A:b&header=X-A:c";
        let params = EchoParams::new(Query(query), || 22.0);
        assert_eq!(
            (params.delay, params.size, params.gzip),
            (Duration::from_secs(1), Some(7), true)
        );
        assert_eq!(
            params.headers.get_all("x-a").iter().collect::<Vec<_>>(),
            ["b", "c"]
        );
        assert_eq!(params.headers[CONNECTION], "close");
    }
}
