//! The `forwarded` header of a CONNECT request.

use std::net::SocketAddr;

use crate::metadata::is_plain;

/// Far more than one proxy writes. A longer header is not read.
const MAX_LEN: usize = 1024;

/// The header for a connection from `client`, naming the host that it addressed.
pub fn forwarded(client: SocketAddr, host: Option<&str>) -> String {
    match host {
        Some(host) if is_plain(host) => format!("for=\"{client}\";host={host}"),
        _ => format!("for=\"{client}\""),
    }
}

/// The `host` parameter of the header's first element.
pub fn host(header: &[u8]) -> Option<&str> {
    let header = str::from_utf8(header)
        .ok()
        .filter(|header| header.len() <= MAX_LEN)?;
    header.split(',').next()?.split(';').find_map(|pair| {
        let (key, value) = pair.split_once('=')?;
        key.trim()
            .eq_ignore_ascii_case("host")
            .then(|| value.trim().trim_matches('"'))
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn finds_only_the_first_elements_host() {
        assert_eq!(host(b"for=\"[::1]:80\";host=a.example"), Some("a.example"));
        assert_eq!(
            host(b"Host=\"a.example\" ; for=x, host=b.example"),
            Some("a.example")
        );
        assert_eq!(host(b"for=x, host=b.example"), None);
        assert_eq!(host(b"host=\xff"), None);
        assert_eq!(
            host(format!("host={}", "a".repeat(MAX_LEN)).as_bytes()),
            None
        );
    }
}
