//! The values of `includeAdditionalHeadersInCheck`, which are Envoy's format strings.

use http::HeaderValue;

/// A part of a header's value.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Segment {
    /// This text.
    Text(String),
    /// The first of these headers or pseudo-headers that the request has, in lower case.
    Header(Vec<String>),
    /// The caller's address.
    SourceIp,
    /// The caller's SPIFFE id.
    SourcePrincipal,
}

pub(super) fn parse(mut text: &str) -> Result<Vec<Segment>, String> {
    HeaderValue::from_str(text).map_err(|_| "a value has a control character")?;
    let mut segments = Vec::new();
    while let Some((before, rest)) = text.split_once('%') {
        let (operator, after) = (rest.split_once('%')).ok_or("write a lone `%` as `%%`")?;
        segments.extend([Segment::Text(before.to_owned()), segment(operator)?]);
        text = after;
    }
    segments.push(Segment::Text(text.to_owned()));
    Ok(segments)
}

fn segment(operator: &str) -> Result<Segment, String> {
    let call = operator.strip_suffix(')').and_then(|it| it.split_once('('));
    Ok(match (operator, call) {
        ("", _) => Segment::Text("%".to_owned()),
        ("DOWNSTREAM_DIRECT_REMOTE_ADDRESS_WITHOUT_PORT", _)
        | ("DOWNSTREAM_REMOTE_ADDRESS_WITHOUT_PORT", _) => Segment::SourceIp,
        ("DOWNSTREAM_PEER_URI_SAN", _) => Segment::SourcePrincipal,
        (_, Some(("REQ" | "REQUEST_HEADER", names))) => {
            Segment::Header(names.split('?').map(str::to_ascii_lowercase).collect())
        }
        _ => {
            return Err(format!(
                "the operator {operator:?} is not supported; use %REQ(name)%, \
                 %DOWNSTREAM_REMOTE_ADDRESS_WITHOUT_PORT% or %DOWNSTREAM_PEER_URI_SAN%"
            ));
        }
    })
}
