//! The other ways in which a request can be read. By default it must be admitted under each.

use culvert_proto::head::Head;
use ipnet::IpNet;

use super::{decode_slashes, join_target, merge_slashes, resolve_dots, strip_parameters};
use crate::index::facts::Facts;
use crate::index::linear::pattern_matches;
use crate::resource::rule::Pattern;
use crate::resource::trust_domain;
use crate::{Connection, Options};

/// A reading of a request other than Istio's.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Reading {
    /// Its path with slashes merged, without `;` parameters, or both.
    Path,
    /// Its path with `%2F` decoded. Only DENY and AUDIT rules see this, since an escaped slash is
    /// often plain data in a segment that an ALLOW rule covers.
    DecodedPath,
    /// From the caller's own address, whatever `x-forwarded-for` says.
    OwnAddress,
}

/// The readings of one request. The default, which holds none, is that of an ordinary request.
#[derive(Default)]
pub(crate) struct Readings {
    /// Each a path and the query.
    targets: Vec<(Vec<u8>, Reading)>,
    own_address: bool,
}

impl Readings {
    /// Adds what servers may make of the normalised path of `request`. They take these steps in
    /// several orders and combinations, so each step is tried on every earlier result.
    pub(crate) fn add_paths(&mut self, request: &Head) {
        type Step = fn(&str) -> String;
        const COMMON: [Step; 2] = [strip_parameters, merge_slashes];
        const DECODING: [Step; 5] = [
            decode_slashes,
            strip_parameters,
            merge_slashes,
            |path| resolve_dots(path, false),
            merge_slashes,
        ];
        let mut paths = vec![String::from_utf8_lossy(request.path())];
        for (steps, reading) in [
            (&COMMON[..], Reading::Path),
            (&DECODING, Reading::DecodedPath),
        ] {
            for step in steps {
                for index in 0..paths.len() {
                    let path = step(&paths[index]);
                    if paths.iter().any(|known| *known == path) {
                        continue;
                    }
                    let target = join_target(path.clone().into(), request.query());
                    self.targets.push((target, reading));
                    paths.push(path.into());
                }
            }
        }
    }

    pub(crate) fn add_own_address(&mut self) {
        self.own_address = true;
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.targets.is_empty() && !self.own_address
    }

    /// `facts` under each other reading: every path, from every address.
    pub(crate) fn of<'a>(&'a self, facts: Facts<'a>) -> impl Iterator<Item = (Facts<'a>, Reading)> {
        let paths = |facts: Facts<'a>| {
            self.targets.iter().map(move |(target, reading)| {
                let target = Some(target.as_slice());
                (Facts { target, ..facts }, *reading)
            })
        };
        let own = self.own_address.then_some(Facts {
            ignores_forwarded_for: true,
            ..facts
        });
        paths(facts)
            .chain(own.map(|own| (own, Reading::OwnAddress)))
            .chain(own.into_iter().flat_map(paths))
    }
}

/// [`TrustedProxies`](crate::TrustedProxies), ready to be asked.
pub(crate) struct Proxies {
    addresses: Vec<IpNet>,
    principals: Option<Vec<Pattern>>,
}

impl Proxies {
    pub(crate) fn new(options: &Options) -> Self {
        let patterns = |text: &String| trust_domain::principals(text, options);
        let listed = &options.trusted_proxies;
        Self {
            addresses: listed.addresses.clone(),
            principals: (listed.principals.as_ref())
                .map(|texts| texts.iter().flat_map(patterns).collect()),
        }
    }

    pub(crate) fn contains(&self, caller: &Connection) -> bool {
        match (&caller.principal, &self.principals) {
            (None, _) => self.addresses.iter().any(|it| it.contains(&caller.source)),
            (Some(_), None) => true,
            (Some(principal), Some(listed)) => listed
                .iter()
                .any(|it| pattern_matches(it, principal.as_bytes())),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn read(target: &str, wanted: Reading) -> Vec<String> {
        let mut readings = Readings::default();
        let mut request = Head::default();
        request.set_target(target.as_bytes()).unwrap();
        readings.add_paths(&request);
        let targets = readings.targets.into_iter();
        let mut found = Vec::from_iter(
            targets
                .filter(|it| it.1 == wanted)
                .map(|it| String::from_utf8(it.0).unwrap()),
        );
        found.sort();
        found
    }

    #[test]
    fn steps_combine_and_leave_the_query_alone() {
        assert_eq!(
            read("/;x/admin?a;b//c", Reading::Path),
            ["//admin?a;b//c", "/admin?a;b//c"]
        );
        assert_eq!(read("/;x/admin", Reading::DecodedPath), [""; 0]);
    }

    #[test]
    fn a_decoded_path_is_seen_before_and_after_its_dots_are_resolved() {
        assert_eq!(
            read("/public%2f..%2Fadmin", Reading::DecodedPath),
            ["/admin", "/public/../admin"]
        );
        assert_eq!(read("/public%2f..%2Fadmin", Reading::Path), [""; 0]);
    }

    #[test]
    fn other_escapes_have_one_reading() {
        assert_eq!(read("/a%20b/%252F", Reading::DecodedPath), [""; 0]);
    }
}
