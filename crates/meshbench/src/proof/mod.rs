//! Shows that a variant does what its name says, before any of it is timed.

mod balance;
pub(crate) mod exchange;
pub(crate) mod link;
mod url;

use std::net::IpAddr;

use anyhow::{Context, Result, bail, ensure};
use culvert_results::format::Unit;
use exchange::{MARKER, Outcome, exchange};

use crate::bench::Bench;
use crate::place::{Place, Side, Testbed};
use crate::plane::{Pair, Plane, Variant};

/// Small enough for the tap to hold and for a refused request to be sent whole.
pub(crate) const SMALL: usize = 16 << 10;
/// Many times any flow-control window.
const LARGE: usize = 32 << 20;

/// Proves `variant`, with a large transfer too if `with_large_transfer`, and says what was seen.
pub(crate) fn prove(
    bench: &Bench,
    place: Place,
    variant: &Variant,
    with_large_transfer: bool,
) -> Result<Vec<String>> {
    match variant.plane {
        Plane::Url(url) => return url::prove(url),
        // They may refuse the proof's request, and cannot be turned round to refuse the client.
        Plane::Proxies(
            pair @ Pair {
                policy_files: Some(files),
                ..
            },
        ) => {
            files.check()?;
            let plane = Plane::Proxies(Pair {
                policy_files: None,
                ..pair
            });
            let generated = Variant {
                plane,
                ..variant.clone()
            };
            let mut seen = prove(bench, place, &generated, with_large_transfer)?;
            seen[0].insert_str(0, "under a generated policy, ");
            seen.insert(0, "its policy files apply to the server".to_owned());
            return Ok(seen);
        }
        _ => {}
    }
    let open = |purpose| {
        Testbed::open(
            bench,
            place,
            variant,
            &format!("{}/{purpose}", variant.id),
            None,
        )
    };
    let testbed = open("proof")?.tapped()?;
    let (carried, source) = carries(&testbed, variant, SMALL)?;
    let mut seen = vec![carried];
    let wire = testbed.recording();
    let expected = match variant.plane {
        Plane::Command(_) => Wire::Either,
        plane => Wire::of(plane.encrypts(), plane.has_shortcut()),
    };
    seen.push(check_encryption(wire.len(), is_readable(&wire), expected)?.to_owned());
    if let Plane::Egress(egress) = variant.plane {
        let side = if egress.mode.has_gateway() {
            Side::Gateway
        } else {
            Side::Client
        };
        let name = side.name();
        ensure!(
            source == testbed.ip(side),
            "the request came from {source}, which is not the {name}"
        );
        seen.push(format!("arrived from the {name}'s address"));
    }
    if let Plane::Waypoint(_) = variant.plane {
        seen.push(balance::check(&open("balance")?, variant)?);
    }
    if with_large_transfer {
        (seen[0], _) = carries(&open("proof")?, variant, LARGE)?;
    }

    if let Some((plane, case)) = variant.plane.refusing() {
        let denying = Variant {
            plane,
            ..variant.clone()
        };
        match exchange(&open("refusal")?, &denying, SMALL)
            .with_context(|| format!("with {case}"))?
        {
            Outcome::Carried(_) => bail!("{case} reached the application"),
            Outcome::Refused(how) => seen.push(format!("refused {case} ({how})")),
        }
    }
    Ok(seen)
}

fn carries(testbed: &Testbed, variant: &Variant, size: usize) -> Result<(String, IpAddr)> {
    match exchange(testbed, variant, size)? {
        Outcome::Carried(source) => Ok((carried(size), source)),
        Outcome::Refused(how) => bail!("a request that should pass was refused ({how})"),
    }
}

pub(crate) fn carried(size: usize) -> String {
    let size = Unit::Bytes.brief(size as f64);
    format!("carried {size} each way, byte for byte")
}

pub(crate) fn is_readable(wire: &[u8]) -> bool {
    wire.windows(MARKER.len()).any(|at| at == MARKER)
}

/// What a variant should put between the two pods.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Wire {
    Plaintext,
    Ciphertext,
    /// One proxy serves both pods, and may keep the payload to itself.
    CiphertextOrNoPayload,
    /// A user's command makes no claim, so the report says what was seen.
    Either,
}

impl Wire {
    pub(crate) fn of(encrypts: bool, may_have_shortcut: bool) -> Self {
        match (encrypts, may_have_shortcut) {
            (false, _) => Self::Plaintext,
            (true, false) => Self::Ciphertext,
            (true, true) => Self::CiphertextOrNoPayload,
        }
    }
}

/// Without proxies the marker must be found, which shows that the tap would find it.
pub(crate) fn check_encryption(
    bytes: usize,
    readable: bool,
    expected: Wire,
) -> Result<&'static str> {
    let sent = 2 * SMALL;
    // The tunnel's handshake shows that the tap works, and is smaller than either body.
    if expected == Wire::CiphertextOrNoPayload && !readable && (1..SMALL).contains(&bytes) {
        return Ok("payload not encrypted, and not on the wire: it stayed inside the node proxy");
    }
    ensure!(
        bytes >= sent,
        "only {bytes} of {sent} bytes were seen between the two sides"
    );
    match (expected != Wire::Plaintext, readable) {
        (_, true) if expected == Wire::Either => Ok("readable on the wire"),
        (true, false) => Ok("unreadable on the wire"),
        (false, true) => Ok("readable on the wire, as expected"),
        (true, true) => bail!("the traffic on the wire is not encrypted"),
        (false, false) => bail!("the recording does not hold the traffic that was sent"),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_wire_must_show_all_the_traffic_and_no_plaintext() {
        let check_encryption = |wire: &[u8], encrypted| {
            check_encryption(wire.len(), is_readable(wire), Wire::of(encrypted, false))
        };
        let sealed = vec![0x17; 2 * SMALL];
        let plain = [&sealed, MARKER].concat();
        assert!(check_encryption(&sealed, true).is_ok());
        assert!(check_encryption(&plain, false).is_ok());
        assert!(check_encryption(&plain, true).is_err());
        assert!(check_encryption(&sealed, false).is_err());
        assert!(check_encryption(&[], true).is_err());
        assert!(check_encryption(&sealed[..4096], true).is_err());
    }

    #[test]
    fn a_payload_that_stayed_in_a_node_proxy_is_not_called_encrypted() {
        let check = |bytes, readable| check_encryption(bytes, readable, Wire::of(true, true)).ok();
        assert!(
            check(4096, false)
                .unwrap()
                .starts_with("payload not encrypted")
        );
        assert_eq!(check(2 * SMALL, false), Some("unreadable on the wire"));
        for (bytes, readable) in [(0, false), (4096, true), (SMALL, false), (2 * SMALL, true)] {
            assert_eq!(check(bytes, readable), None);
        }
    }
}
