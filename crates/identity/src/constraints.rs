//! URI name constraints (RFC 5280, section 4.2.1.10).
//!
//! webpki refuses every URI name under a URI constraint. So it is shown each CA with those subtrees
//! masked, makes all of its other checks, and has [`UriConstraints`] check each path that passes.
//! Whatever is not recognised here is left as it is, for webpki to refuse.

use std::iter;

use rustls_pki_types::DnsName;
use x509_parser::asn1_rs::{Any, FromDer};
use x509_parser::extensions::GeneralName;
use x509_parser::oid_registry::OID_X509_EXT_NAME_CONSTRAINTS;
use x509_parser::prelude::X509Certificate;

const SEQUENCE: u8 = 0x30;
const PERMITTED_SUBTREES: u8 = 0xa0;
const EXCLUDED_SUBTREES: u8 = 0xa1;
const URI: u8 = 0x86;
/// `ediPartyName`, which a masked subtree is tagged as. Only the tag changes, so no length does.
/// A certificate that has such a name is refused under a masked subtree.
const MASK: u8 = 0xa5;

/// The URI subtrees of one CA.
#[derive(Debug, Default)]
pub(crate) struct UriConstraints {
    permitted: Vec<Subtree>,
    excluded: Vec<Subtree>,
}

impl UriConstraints {
    /// If `certificate` has URI subtrees, gives them and a copy of it in which they are masked.
    pub(crate) fn mask_certificate(certificate: &[u8]) -> Option<(Self, Vec<u8>)> {
        // Most CAs have no constraints, and are spared the parse.
        let oid = OID_X509_EXT_NAME_CONSTRAINTS;
        let mut windows = certificate.windows(oid.as_bytes().len());
        windows.find(|window| *window == oid.as_bytes())?;

        let (_, parsed) = X509Certificate::from_der(certificate).ok()?;
        let extension = parsed.get_extension_unique(&oid).ok()??;
        let (_, fields) = elements(extension.value).next()?;
        Self::mask(certificate, fields)
    }

    /// The same for a trust anchor's constraints, which lack the outer `SEQUENCE`.
    pub(crate) fn mask_anchor(fields: &[u8]) -> Option<(Self, Vec<u8>)> {
        Self::mask(fields, fields)
    }

    /// `fields` is a part of `whole`.
    fn mask(whole: &[u8], fields: &[u8]) -> Option<(Self, Vec<u8>)> {
        let (mut found, mut masked) = (Self::default(), whole.to_vec());
        for (tag, subtrees) in elements(fields) {
            let list = match tag {
                PERMITTED_SUBTREES => &mut found.permitted,
                EXCLUDED_SUBTREES => &mut found.excluded,
                _ => return None,
            };
            for (tag, subtree) in elements(subtrees) {
                if let (SEQUENCE, Some((URI, base))) = (tag, elements(subtree).next()) {
                    list.push(Subtree::new(base));
                    masked[whole.element_offset(&subtree[0])?] = MASK;
                }
            }
        }
        (masked != whole).then_some((found, masked))
    }

    /// Whether every URI name of `certificate` is within the constraints.
    pub(crate) fn permit(&self, certificate: &webpki::Cert<'_>) -> bool {
        // webpki's list is where identities come from, but it passes over a name that is not text.
        has_readable_names(&certificate.der())
            && (certificate.valid_uri_names()).all(|uri| self.permit_uri(uri))
    }

    /// A subtree that is not understood permits nothing, or excludes everything.
    fn permit_uri(&self, uri: &str) -> bool {
        let Some(host) = host(uri) else {
            return false;
        };
        let is_permitted = self.permitted.is_empty()
            || (self.permitted.iter()).any(|subtree| subtree.contains(host) == Some(true));
        is_permitted && (self.excluded.iter()).all(|subtree| subtree.contains(host) == Some(false))
    }
}

#[derive(Debug)]
enum Subtree {
    /// `example.com`: that host alone.
    Host(String),
    /// `.example.com`, with its dot: every host below it.
    Domain(String),
    Malformed,
}

impl Subtree {
    fn new(base: &[u8]) -> Self {
        match str::from_utf8(base) {
            Ok(base) if is_domain_name(base) => Self::Host(base.to_owned()),
            Ok(base) if base.strip_prefix('.').is_some_and(is_domain_name) => {
                Self::Domain(base.to_owned())
            }
            _ => Self::Malformed,
        }
    }

    fn contains(&self, host: &str) -> Option<bool> {
        match self {
            Self::Host(name) => Some(host.eq_ignore_ascii_case(name)),
            Self::Domain(suffix) => {
                let tail = &host.as_bytes()[host.len().saturating_sub(suffix.len())..];
                Some(tail.eq_ignore_ascii_case(suffix.as_bytes()))
            }
            Self::Malformed => None,
        }
    }
}

/// The host of `uri`, if its authority is a domain name with at most a port.
fn host(uri: &str) -> Option<&str> {
    let (_scheme, rest) = uri.split_once(':')?;
    let authority = rest.strip_prefix("//")?.split('/').next()?;
    let (host, port) = authority.split_once(':').unwrap_or((authority, ""));
    (is_domain_name(host) && port.bytes().all(|byte| byte.is_ascii_digit())).then_some(host)
}

/// An IP address is not one, and a final dot would give a host a second spelling.
fn is_domain_name(text: &str) -> bool {
    DnsName::try_from(text).is_ok() && !text.ends_with('.')
}

fn has_readable_names(certificate: &[u8]) -> bool {
    X509Certificate::from_der(certificate).is_ok_and(|(_, parsed)| {
        parsed.subject_alternative_name().is_ok_and(|extension| {
            let mut names = extension.iter().flat_map(|it| &it.value.general_names);
            !names.any(|name| matches!(name, GeneralName::Invalid(..)))
        })
    })
}

/// The first byte and the contents of each DER value in `der`, up to one that is malformed.
fn elements(mut der: &[u8]) -> impl Iterator<Item = (u8, &[u8])> {
    iter::from_fn(move || {
        let (rest, value) = Any::from_der(der).ok()?;
        Some((std::mem::replace(&mut der, rest)[0], value.data))
    })
}
