//! Refuses a request that policy and the application could read in different ways.

use culvert_proto::head::Head;
use http::Version;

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
}

pub(super) fn request(head: &mut Head) -> Result<(), Invalid> {
    if head.version == Version::HTTP_2 {
        host_to_authority(head)?;
    } else if !head.target().is_ascii() && !head.path().is_ascii() {
        return Err(Invalid::NonAsciiPath);
    }
    if head.method() == b"CONNECT" {
        return Err(Invalid::Connect);
    }
    Ok(())
}

/// Makes sure that `:authority` names the host. An application may go by `host` instead, so the two
/// must not differ.
fn host_to_authority(head: &mut Head) -> Result<(), Invalid> {
    let Some(host) = head.get("host") else {
        return Ok(());
    };
    if head.get_all("host").nth(1).is_some() {
        return Err(Invalid::ConflictingHost);
    }
    match head.authority() {
        Some(authority) if authority.eq_ignore_ascii_case(host) => Ok(()),
        Some(_) => Err(Invalid::ConflictingHost),
        None if host.is_empty() => Err(Invalid::Host),
        None => {
            let host = host.to_vec();
            head.set_authority(&host).map_err(|_| Invalid::Host)
        }
    }
}
