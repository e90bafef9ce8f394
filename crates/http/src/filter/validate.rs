//! Refuses a request that policy and the application could read in different ways.

use http::header::HOST;
use http::request::Parts;
use http::uri::{Authority, Scheme};
use http::{Method, Uri, Version};

/// Why a request gets 400 before policy is asked.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub(super) enum Invalid {
    #[error("CONNECT would open a tunnel past every rule")]
    Connect,
    #[error("the path is not ASCII")]
    NonAsciiPath,
    #[error("an invalid Host")]
    Host,
    #[error("a Host that differs from :authority")]
    ConflictingHost,
    #[error("no :path")]
    NoPath,
}

pub(super) fn request(head: &mut Parts) -> Result<(), Invalid> {
    if head.version == Version::HTTP_2 {
        host_to_authority(head)?;
    } else if !head.uri.path().is_ascii() {
        return Err(Invalid::NonAsciiPath);
    }
    if head.method == Method::CONNECT {
        return Err(Invalid::Connect);
    }
    Ok(())
}

/// Makes sure that `:authority` names the host. An application may go by `host` instead, so the two
/// must not differ.
fn host_to_authority(head: &mut Parts) -> Result<(), Invalid> {
    let mut hosts = head.headers.get_all(HOST).into_iter();
    let Some(host) = hosts.next() else {
        return Ok(());
    };
    let host = Authority::try_from(host.as_bytes()).map_err(|_| Invalid::Host)?;
    let authority = head.uri.authority();
    if hosts.next().is_some() || authority.is_some_and(|authority| *authority != host) {
        return Err(Invalid::ConflictingHost);
    }
    if authority.is_none() {
        let mut parts = std::mem::take(&mut head.uri).into_parts();
        (parts.scheme, parts.authority) = (Some(Scheme::HTTP), Some(host));
        head.uri = Uri::from_parts(parts).map_err(|_| Invalid::NoPath)?;
    }
    Ok(())
}
