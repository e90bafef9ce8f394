//! The fields of requests and responses (RFC 9113, sections 8.2 and 8.3).

use http::{HeaderMap, HeaderName, HeaderValue, StatusCode, header};

use super::hpack;

/// The head of a response.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Response {
    /// Its status.
    pub status: StatusCode,
    /// Other fields, such as `baggage`.
    pub headers: HeaderMap,
}

impl From<StatusCode> for Response {
    fn from(status: StatusCode) -> Self {
        Self {
            status,
            headers: HeaderMap::new(),
        }
    }
}

pub(super) fn encode(pseudo: &[(&str, &str)], headers: &HeaderMap) -> Vec<u8> {
    let mut block = Vec::with_capacity(512);
    block.push(hpack::NO_TABLE);
    for (name, value) in pseudo {
        hpack::encode(name.as_bytes(), value.as_bytes(), &mut block);
    }
    for (name, value) in headers {
        hpack::encode(name.as_ref(), value.as_bytes(), &mut block);
    }
    block
}

/// The fields of one header block, checked as they are added.
#[derive(Debug, Default, PartialEq)]
pub struct Fields {
    is_connect: Option<bool>,
    authority: Option<String>,
    status: Option<StatusCode>,
    has_scheme: bool,
    /// Whether the path is empty, if there is one.
    empty_path: Option<bool>,
    headers: HeaderMap,
    malformed: bool,
}

impl Fields {
    pub(super) fn add(&mut self, name: &[u8], value: &[u8]) {
        self.malformed = self.malformed || self.try_add(name, value).is_none();
    }

    fn try_add(&mut self, name: &[u8], value: &[u8]) -> Option<()> {
        let repeated = match name {
            [b':', ..] if !self.headers.is_empty() => return None,
            b":method" => self.is_connect.replace(value == b"CONNECT").is_some(),
            b":authority" if value.iter().all(u8::is_ascii_graphic) => self
                .authority
                .replace(str::from_utf8(value).ok()?.to_owned())
                .is_some(),
            b":status" => self
                .status
                .replace(StatusCode::from_bytes(value).ok()?)
                .is_some(),
            b":scheme" => std::mem::replace(&mut self.has_scheme, true),
            b":path" => self.empty_path.replace(value.is_empty()).is_some(),
            b"connection" | b"keep-alive" | b"proxy-connection" | b"transfer-encoding"
            | b"upgrade" => return None,
            _ => {
                // This refuses capitals, and any other pseudo-header.
                let name = HeaderName::from_lowercase(name).ok()?;
                if name == header::TE && value != b"trailers" {
                    return None;
                }
                self.headers
                    .try_append(name, HeaderValue::from_bytes(value).ok()?)
                    .ok()?;
                false
            }
        };
        (!repeated).then_some(())
    }

    /// Whether the method is CONNECT.
    pub fn is_connect(&self) -> bool {
        self.is_connect == Some(true)
    }

    /// The authority, which is visible ASCII, and the fields that are not pseudo-headers.
    pub fn into_parts(self) -> (Option<String>, HeaderMap) {
        (self.authority, self.headers)
    }

    /// Whether these are the fields of a well-formed request.
    pub(super) fn is_request(&self) -> bool {
        match self.is_connect {
            _ if self.malformed || self.status.is_some() => false,
            Some(true) => !self.has_scheme && self.empty_path.is_none(),
            Some(false) => self.has_scheme && self.empty_path == Some(false),
            None => false,
        }
    }

    pub(super) fn into_response(self) -> Option<Response> {
        let is_request = self.is_connect.is_some()
            || self.authority.is_some()
            || self.has_scheme
            || self.empty_path.is_some();
        let status = self.status.filter(|_| !self.malformed && !is_request)?;
        Some(Response {
            status,
            headers: self.headers,
        })
    }
}
