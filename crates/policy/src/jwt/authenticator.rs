//! Puts a request to all of a workload's JWT rules, as the filter that Istio gives Envoy does.
//!
//! The rules are tried in order, and the first to accept all the tokens that it finds ends the
//! stage. If none does, they are run again on what is left of the request, and any failure refuses
//! it. A rule that finds no token, or whose first token is another issuer's, changes nothing in the
//! first round. So rules are indexed by where they look and by issuer, and the rest are skipped.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::{SystemTime, UNIX_EPOCH};

use culvert_proto::head::Head;
use foldhash::{HashMap, HashSet};
use smallvec::SmallVec;

use super::cache::Presented;
use super::token::Token;
use super::{
    JwtRule, KeySet, KeySource, KeyStore, Keys, RemoteKeys, TokenCache, TokenError, TokenLocation,
    location,
};
use crate::index::facts::Claims;
use crate::normalize::lower_case;

/// Up to this many families are all searched, rather than looked up by the request's names.
const FEW_FAMILIES: usize = 2;

#[derive(Default)]
pub(crate) struct Authenticator {
    /// Sorted by issuer.
    rules: Vec<Arc<JwtRule>>,
    families: Vec<Family>,
    by_header: HashMap<Box<[u8]>, Vec<usize>>,
    by_parameter: HashMap<Box<[u8]>, Vec<usize>>,
    by_cookie: HashMap<Box<[u8]>, Vec<usize>>,
    output_headers: HashSet<Box<[u8]>>,
}

/// The rules that look in the same places, as ascending positions in `rules`.
#[derive(Default)]
struct Family {
    all: Vec<usize>,
    by_issuer: HashMap<Box<str>, Vec<usize>>,
    any_issuer: Vec<usize>,
}

/// A request, and what is needed to check its tokens.
pub(crate) struct Check<'a> {
    pub request: &'a mut Head,
    /// In the order of the rules.
    pub keys: &'a [Option<Arc<KeySet>>],
    pub cache: &'a mut TokenCache,
    pub now: SystemTime,
    /// Whether to run every rule, skipping none.
    pub is_linear: bool,
    /// Whether to leave every token in the request, for other rules that have yet to see it.
    pub keeps_tokens: bool,
}

/// The last token that was accepted.
pub(crate) struct Bearer<'r> {
    token: Arc<Token>,
    rule: &'r JwtRule,
}

impl Bearer<'_> {
    pub(crate) fn claims(&self) -> Claims<'_> {
        Claims {
            object: &self.token.claims,
            spaced: &self.rule.spaced_claims,
        }
    }
}

/// Tokens in the order of checking, each with the position of its location. `None` is a malformed one.
type Tokens = SmallVec<[(usize, Option<Presented>); 1]>;

/// The next rule worth running.
#[derive(Default)]
struct Next {
    rule: Option<(usize, Tokens)>,
    /// Whether a rule that was skipped on the way would have met a malformed token.
    skipped_malformed: bool,
    saw_tokens: bool,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Round {
    First,
    Second,
}

impl Authenticator {
    pub(crate) fn new(mut rules: Vec<Arc<JwtRule>>) -> Self {
        rules.sort_by(|a, b| a.issuer.cmp(&b.issuer));
        let mut this = Self::default();
        let mut known = HashMap::default();
        for (position, rule) in rules.iter().enumerate() {
            let family = *known
                .entry(&rule.locations)
                .or_insert_with(|| this.add_family(&rule.locations));
            let family = &mut this.families[family];
            family.all.push(position);
            match &rule.issuer {
                Some(issuer) => family
                    .by_issuer
                    .entry(issuer.clone())
                    .or_default()
                    .push(position),
                None => family.any_issuer.push(position),
            }
            let outputs = rule.output_headers().map(|name| name.as_str().as_bytes());
            this.output_headers.extend(outputs.map(Box::from));
        }
        Self { rules, ..this }
    }

    fn add_family(&mut self, locations: &[TokenLocation]) -> usize {
        let family = self.families.len();
        self.families.push(Family::default());
        for location in locations {
            match location {
                TokenLocation::Header { name, .. } => self
                    .by_header
                    .entry(name.as_str().as_bytes().into())
                    .or_default(),
                TokenLocation::Parameter(name) => {
                    self.by_parameter.entry(name.as_bytes().into()).or_default()
                }
                TokenLocation::Cookie(name) => {
                    self.by_cookie.entry(name.as_bytes().into()).or_default()
                }
            }
            .push(family);
        }
        family
    }

    pub(crate) fn rules(&self) -> &[Arc<JwtRule>] {
        &self.rules
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.rules.is_empty()
    }

    pub(crate) fn writes_header(&self, name: &[u8]) -> bool {
        self.output_headers.contains(&*lower_case(name))
    }

    pub(crate) fn remote_keys(&self) -> Vec<RemoteKeys> {
        let mut all = BTreeMap::new();
        for rule in &self.rules {
            if let Keys::Remote(remote) = &rule.keys {
                let merged = all.entry(&remote.source).or_insert_with(|| remote.clone());
                merged.timeout = merged.timeout.max(remote.timeout);
                merged.files.extend(remote.files.iter().cloned());
            }
        }
        all.into_values().collect()
    }

    pub(crate) fn keys(&self, store: &KeyStore) -> Arc<[Option<Arc<KeySet>>]> {
        let keys = self.rules.iter().map(|rule| match &rule.keys {
            Keys::Inline(keys) => Some(keys.clone()),
            Keys::Remote(remote) => store.get(&remote.source).cloned(),
        });
        keys.collect()
    }

    /// Whether `request` has a token for a rule that has no keys.
    pub(crate) fn lacks_keys_for(
        &self,
        request: &Head,
        keys: &[Option<Arc<KeySet>>],
        cache: &mut TokenCache,
    ) -> bool {
        let mut is_found = false;
        for (rule, _) in (self.rules.iter().zip(keys)).filter(|(_, keys)| keys.is_none()) {
            let is_for_rule =
                |it: Presented| (rule.issuer.as_deref()).is_none_or(|own| *own == *it.token.issuer);
            for location in &rule.locations {
                location.find(request, |text| {
                    is_found |= cache.read(text).is_some_and(is_for_rule)
                });
            }
        }
        is_found
    }

    /// A refusal names a source whose keys lacked the token's, and might have it if fetched again.
    pub(crate) fn authenticate(
        &self,
        mut check: Check<'_>,
    ) -> Result<Option<Bearer<'_>>, (TokenError, Option<&KeySource>)> {
        self.remove_forged_outputs(check.request);
        if is_preflight(check.request) {
            return Ok(None);
        }
        let mut bearer = None;
        // Another issuer's token is the least telling of failures, so any other replaces it.
        let mut failure = TokenError::Issuer;
        // The rules whose keys did not verify a token. That is no news if another rule's do.
        let mut missed = SmallVec::<[usize; 4]>::new();
        for round in [Round::First, Round::Second] {
            let mut from = 0;
            loop {
                let next = self.next(from, round, &mut check);
                if from == 0 && !next.saw_tokens {
                    return Ok(bearer);
                }
                if next.skipped_malformed {
                    failure = TokenError::Malformed;
                }
                let Some((position, tokens)) = next.rule else {
                    break;
                };
                let outcome = self.run(position, tokens, &mut check, &mut bearer);
                failure = outcome
                    .err()
                    .filter(|error| *error != TokenError::Issuer)
                    .unwrap_or(failure);
                if let Err(TokenError::UnknownKey | TokenError::Signature) = outcome {
                    missed.push(position);
                }
                let refusal = match (outcome, round) {
                    (Ok(()), Round::First) => return Ok(bearer),
                    (Err(_), Round::Second) => failure,
                    (Err(error), Round::First) if self.rules.len() == 1 => error,
                    _ => {
                        from = position + 1;
                        continue;
                    }
                };
                let source = missed.iter().find_map(|&it| match &self.rules[it].keys {
                    Keys::Remote(remote) => Some(&remote.source),
                    Keys::Inline(_) => None,
                });
                let missed = missed.iter().flat_map(|&position| &check.keys[position]);
                missed.for_each(|keys| keys.note_miss());
                return Err((refusal, source));
            }
        }
        Ok(bearer)
    }

    /// The first rule at or after `from` whose run could matter, with the tokens that it finds.
    fn next(&self, from: usize, round: Round, check: &mut Check<'_>) -> Next {
        let mut next = Next::default();
        if check.is_linear {
            let found =
                (from..self.rules.len()).map(|position| (position, self.tokens(position, check)));
            next.rule = found.into_iter().find(|(_, tokens)| !tokens.is_empty());
            next.saw_tokens = next.rule.is_some();
            return next;
        }
        let onward = |positions: &[usize]| {
            positions
                .get(positions.partition_point(|&p| p < from))
                .copied()
        };
        let mut first_malformed = None;
        for family in self.families_in(check.request) {
            let family = &self.families[family];
            let tokens = self.tokens(family.all[0], check);
            let position = match (tokens.first(), round) {
                (None, _) => continue,
                (Some(_), Round::Second) => onward(&family.all),
                (Some((_, None)), Round::First) => {
                    first_malformed = earliest(first_malformed, onward(&family.all));
                    None
                }
                (Some((_, Some(first))), Round::First) => {
                    let of_issuer = family
                        .by_issuer
                        .get(&first.token.issuer)
                        .and_then(|rules| onward(rules));
                    earliest(of_issuer, onward(&family.any_issuer))
                }
            };
            next.saw_tokens = true;
            if let Some(position) = position
                && next.rule.as_ref().is_none_or(|(best, _)| position < *best)
            {
                next.rule = Some((position, tokens));
            }
        }
        next.skipped_malformed = first_malformed
            .is_some_and(|first| next.rule.as_ref().is_none_or(|(best, _)| first < *best));
        next
    }

    /// The families that may find a token in `request`.
    fn families_in(&self, request: &Head) -> SmallVec<[usize; 4]> {
        if self.families.len() <= FEW_FAMILIES {
            return (0..self.families.len()).collect();
        }
        let headers = request
            .fields()
            .filter_map(|field| self.by_header.get(&*lower_case(field.name)));
        let parameters =
            location::parameters(request).filter_map(|(name, _)| self.by_parameter.get(&*name));
        let cookies = location::cookies(request).filter_map(|(name, _)| self.by_cookie.get(name));
        // A client may repeat a name, but its families are gone through once.
        let mut lists: SmallVec<[_; 4]> = headers.chain(parameters).chain(cookies).collect();
        lists.sort_unstable_by_key(|list| list.as_ptr());
        lists.dedup_by_key(|list| list.as_ptr());
        let mut families: SmallVec<_> = lists.into_iter().flatten().copied().collect();
        families.sort_unstable();
        families.dedup();
        families
    }

    fn tokens(&self, position: usize, check: &mut Check<'_>) -> Tokens {
        let mut tokens = Tokens::new();
        for (index, location) in self.rules[position].locations.iter().enumerate() {
            location.find(check.request, |text| {
                tokens.push((index, check.cache.read(text)))
            });
        }
        tokens
    }

    /// Checks a rule's tokens up to the first bad one. The good ones before it still take effect.
    fn run<'r>(
        &'r self,
        position: usize,
        tokens: Tokens,
        check: &mut Check<'_>,
        bearer: &mut Option<Bearer<'r>>,
    ) -> Result<(), TokenError> {
        let rule = &*self.rules[position];
        let now = check
            .now
            .duration_since(UNIX_EPOCH)
            .map_or(0, |elapsed| elapsed.as_secs());
        for (location, presented) in tokens {
            let Presented { token, verified_by } = presented.ok_or(TokenError::Malformed)?;
            rule.check_claims(&token, now)?;
            let keys = check.keys[position].as_ref().ok_or(TokenError::NoKeys)?;
            if verified_by != Some(keys.fingerprint) {
                keys.verify(&token)?;
                check.cache.remember(Presented {
                    token: token.clone(),
                    verified_by: Some(keys.fingerprint),
                });
            }
            rule.write_headers(&token, check.request);
            if !rule.forward_token && !check.keeps_tokens {
                rule.locations[location].remove(check.request);
            }
            *bearer = Some(Bearer { token, rule });
        }
        Ok(())
    }

    fn remove_forged_outputs(&self, request: &mut Head) {
        if !self.output_headers.is_empty() {
            request.retain(|field| !self.writes_header(field.name));
        }
    }
}

/// Browsers send no credentials with a CORS preflight, so it is let past this stage without claims.
fn is_preflight(request: &Head) -> bool {
    let has = |name| request.get(name).is_some_and(|value| !value.is_empty());
    request.method() == b"OPTIONS" && has("origin") && has("access-control-request-method")
}

fn earliest(a: Option<usize>, b: Option<usize>) -> Option<usize> {
    a.into_iter().chain(b).min()
}
