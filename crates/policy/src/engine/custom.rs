//! The stage of CUSTOM policies, which comes before tokens, DENY and ALLOW.

use std::sync::Arc;

use culvert_proto::head::Head;

use super::Engine;
use crate::ext_authz::{Answer, Authorizer, Edit, Outcome, Provider, is_reserved};
use crate::index::Atom;
use crate::index::facts::Facts;
use crate::index::tables::{Group, View};
use crate::normalize::{self, PathKind};
use crate::{CustomRefusal, Reason, RuleRef, Strictness};

impl Engine {
    /// The external authorizer that the workload's CUSTOM policies ask, if they have one that can be.
    pub fn provider(&self) -> Option<&Arc<Provider>> {
        self.parts().find_map(|it| match &it.compiled.authorizer {
            Some(Authorizer::Ready(provider)) => Some(provider),
            _ => None,
        })
    }

    /// Why it refuses all that its CUSTOM policies match, if it does.
    pub fn provider_problem(&self) -> Option<&str> {
        match &self.compiled.authorizer {
            Some(Authorizer::Unusable(why)) => Some(why),
            _ => None,
        }
    }

    /// The same rules, with a provider that allows every request as it is. This is for tools.
    #[must_use]
    pub fn assuming_provider_allows(&self) -> Self {
        Self {
            assumes_provider_allows: true,
            ..self.map_services(Self::assuming_provider_allows)
        }
    }

    /// Lets a request by that no CUSTOM rule matches, or that `answer` allows, and edits it.
    pub(super) fn consult<'e>(
        &'e self,
        facts: Facts<'_>,
        request: &mut Head,
        path: PathKind,
        answer: Option<&'e Answer>,
        atoms: &mut Vec<Atom>,
    ) -> Result<(), Reason<'e>> {
        let facts = Facts {
            request: Some(request),
            ..facts
        };
        let edits = match self.custom_rule(facts, path, atoms) {
            Some(rule) => Some((
                rule,
                self.edits(answer)
                    .map_err(|why| Reason::Custom(rule, why))?,
            )),
            None => None,
        };
        request.retain(|field| !self.is_providers_header(field.name));
        match edits {
            Some((rule, edits)) if !edits.iter().all(|edit| edit.apply_to_request(request)) => Err(
                Reason::Custom(rule, CustomRefusal::Failed("its headers do not fit")),
            ),
            _ => Ok(()),
        }
    }

    /// Whether only the provider may set this header. Istio lets a caller's own through unless the
    /// provider replaces it.
    pub(super) fn is_providers_header(&self, name: &[u8]) -> bool {
        // Credentials are the caller's to send, and the rest the proxy may have added.
        const KEPT: [&[u8]; 5] = [
            b"authorization",
            b"cookie",
            b"x-request-id",
            normalize::X_FORWARDED_PROTO.as_bytes(),
            normalize::X_FORWARDED_FOR.as_bytes(),
        ];
        self.compiled.provider_headers.contains_lookalike(name)
            && self.compiled.strictness == Strictness::Strict
            && !is_reserved(name)
            && !KEPT.iter().any(|it| it.eq_ignore_ascii_case(name))
    }

    /// The first CUSTOM rule that matches the request in any way that it can be read.
    fn custom_rule(
        &self,
        facts: Facts<'_>,
        path: PathKind,
        atoms: &mut Vec<Atom>,
    ) -> Option<RuleRef<'_>> {
        let (tables, readings) = (&self.compiled.tables, self.readings(&facts, path));
        let others = readings.of(facts).map(|(facts, _)| facts);
        std::iter::once(facts).chain(others).find_map(|facts| {
            if self.is_linear {
                return tables.first_linear(Group::Custom, View::Request, &facts);
            }
            tables.find_atoms(&facts, atoms);
            tables.first_indexed(Group::Custom, View::Request, atoms)
        })
    }

    /// The changes with which a request that a rule matches may go on.
    fn edits<'e>(&'e self, answer: Option<&'e Answer>) -> Result<&'e [Edit], CustomRefusal<'e>> {
        if let Some(why) = self.provider_problem() {
            return Err(CustomRefusal::NoProvider(why));
        }
        let answered =
            (self.provider().zip(answer)).filter(|(it, answer)| it.name == answer.provider);
        match answered.map(|(provider, answer)| (&answer.outcome, provider.fail_open)) {
            None if self.assumes_provider_allows => Ok(&[]),
            None => Err(CustomRefusal::Unasked),
            Some((Outcome::Allowed(edits), _)) => Ok(&edits.request),
            Some((Outcome::Denied(denial), _)) => Err(CustomRefusal::Denied(denial)),
            Some((Outcome::Failed(_), true)) => Ok(&[]),
            Some((Outcome::Failed(why) | Outcome::Unusable(why), _)) => {
                Err(CustomRefusal::Failed(why))
            }
        }
    }
}
