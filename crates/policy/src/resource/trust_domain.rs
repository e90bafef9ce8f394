//! Trust domain aliases, applied to the values of rules as Istio applies them.

use std::iter;

use super::rule::Pattern;
use crate::Options;

impl Options {
    /// The trust domain, and then its aliases.
    pub(crate) fn trust_domains(&self) -> impl Iterator<Item = &str> {
        iter::once(&self.trust_domain)
            .chain(&self.trust_domain_aliases)
            .map(String::as_str)
    }

    pub(crate) fn is_own_trust_domain(&self, name: &str) -> bool {
        self.trust_domains().any(|own| own == name)
    }
}

/// What a value of `principals` stands for. A whole identity in `cluster.local`, or in a domain
/// that matches one of the mesh's, is that identity in each of the mesh's.
pub(crate) fn principals(text: &str, options: &Options) -> Vec<Pattern> {
    let Some((domain, rest)) = split_identity(text).filter(|(domain, _)| *domain != "*") else {
        return vec![Pattern::parse(text)];
    };
    let is_suffix_of = |own: &str| domain.strip_prefix('*').is_some_and(|it| own.ends_with(it));
    let is_prefix_of = |own: &str| {
        domain
            .strip_suffix('*')
            .is_some_and(|it| own.starts_with(it))
    };
    let matches = |own| own == domain || is_suffix_of(own) || is_prefix_of(own);
    if domain != "cluster.local" && !options.trust_domains().any(matches) {
        return vec![Pattern::parse(text)];
    }
    let in_domain = |own| match is_suffix_of(own) {
        true => Pattern::parse(text),
        false => Pattern::parse(&format!("{own}/{rest}")),
    };
    options.trust_domains().map(in_domain).collect()
}

/// What a value of `trustDomains` stands for. One of the mesh's, named exactly, is all of them.
pub(crate) fn domains(pattern: Pattern, options: &Options) -> Vec<Pattern> {
    match &pattern {
        Pattern::Exact(name) if options.is_own_trust_domain(name) => {
            let exact = |own: &str| Pattern::Exact(own.into());
            options.trust_domains().map(exact).collect()
        }
        _ => vec![pattern],
    }
}

/// `identity` in each of the mesh's trust domains if it is in one, and otherwise as it is.
pub(crate) fn aliases(identity: &str, options: &Options) -> Vec<String> {
    match split_identity(identity) {
        Some((domain, rest)) if options.is_own_trust_domain(domain) => {
            let in_domain = |own| format!("{own}/{rest}");
            options.trust_domains().map(in_domain).collect()
        }
        _ => vec![identity.to_owned()],
    }
}

/// The trust domain and the rest, of a text with the five segments of an identity.
fn split_identity(text: &str) -> Option<(&str, &str)> {
    text.split_once('/')
        .filter(|(_, rest)| rest.matches('/').count() == 3)
}
