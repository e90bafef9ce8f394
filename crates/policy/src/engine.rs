//! The stages of a decision, in order: peer, clean-up, tokens, DENY, ALLOW.

use std::fmt;
use std::sync::Arc;
use std::time::SystemTime;

use http::HeaderName;
use http::request::Parts;

use crate::compile::{Compiled, compile};
use crate::explain::{self, Explanation};
use crate::facts::Facts;
use crate::index::Atom;
use crate::jwt::{Bearer, Check, KeySet, KeyStore, RemoteKeys};
use crate::resource::Mode;
use crate::tables::{Group, View};
use crate::{
    Connection, Decision, Diagnostics, DryRun, Reason, Resources, RuleRef, Scratch, Verdict,
    Workload, request, ztunnel,
};

/// Everything that applies to one workload, ready to give verdicts. Cloning it is cheap.
#[derive(Clone)]
pub struct Engine {
    compiled: Arc<Compiled>,
    /// For each JWT rule, its keys if it has any yet.
    keys: Arc<[Option<Arc<KeySet>>]>,
    is_linear: bool,
}

/// What to do with a new connection.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Admission<'e> {
    /// Carry its bytes untouched.
    Relay(Verdict<'e>),
    /// Put each request to [`Engine::check_http`], or else ask [`Engine::check_tcp`].
    Inspect,
    /// Close it.
    Refuse(Verdict<'e>),
}

impl Engine {
    /// Compiles those of Istio's resources and of ztunnel's policies that apply to `workload`.
    ///
    /// Fails if a CUSTOM policy applies, since to skip it would let in whom it keeps out.
    pub fn compile(
        resources: &Resources,
        policies: &[ztunnel::Policy],
        workload: &Workload,
    ) -> Result<Self, Diagnostics> {
        let compiled = compile(resources, policies, workload)?;
        let keys = compiled.authenticator.keys(&KeyStore::new());
        Ok(Self {
            compiled: Arc::new(compiled),
            keys,
            is_linear: false,
        })
    }

    /// The key sets that this engine's JWT rules want fetched, each once.
    pub fn remote_keys(&self) -> Vec<RemoteKeys> {
        self.compiled.authenticator.remote_keys()
    }

    /// The same rules with these fetched keys. Tokens are refused while their set is absent.
    #[must_use]
    pub fn with_keys(&self, store: &KeyStore) -> Self {
        Self {
            keys: self.compiled.authenticator.keys(store),
            ..self.clone()
        }
    }

    /// The same rules, tried one by one without the index: the baseline of tests and benchmarks.
    #[must_use]
    pub fn linear(&self) -> Self {
        Self {
            is_linear: true,
            ..self.clone()
        }
    }

    /// Whether a verdict on this port can depend on what an HTTP request says.
    pub fn inspects(&self, port: u16) -> bool {
        self.compiled.inspected_ports.contains(port)
    }

    /// Whether a verdict on this port can depend on the TLS server name.
    pub fn reads_sni(&self, port: u16) -> bool {
        self.compiled.sni_ports.contains(port)
    }

    /// Whether the application trusts this header to come from the proxy, so that a client's
    /// trailer of that name must not reach it.
    pub fn writes_header(&self, name: &HeaderName) -> bool {
        name == request::X_FORWARDED_CLIENT_CERT || self.compiled.authenticator.writes_header(name)
    }

    /// Judges a connection as far as that can be done before reading from it.
    ///
    /// On an inspected port it is refused at once if no request could be allowed, except where
    /// tokens are checked: their failures have answers of their own.
    pub fn admit(&self, connection: &Connection, scratch: &mut Scratch) -> Admission<'_> {
        if !self.inspects(connection.destination.port()) {
            let verdict = self.check_tcp(connection, scratch);
            return if verdict.is_allowed() {
                Admission::Relay(verdict)
            } else {
                Admission::Refuse(verdict)
            };
        }
        let verdict = match self.peer(connection) {
            Err(reason) => reason.into(),
            Ok(_) if !self.compiled.authenticator.is_empty() => return Admission::Inspect,
            Ok(facts) => self.authorize(&facts, View::BestCase, &mut scratch.atoms),
        };
        if verdict.is_allowed() {
            Admission::Inspect
        } else {
            Admission::Refuse(verdict)
        }
    }

    /// The refusal, if the peer may not connect in the way that it has.
    pub fn check_peer(&self, connection: &Connection) -> Option<Verdict<'_>> {
        self.peer(connection).err().map(Verdict::from)
    }

    /// Judges a connection whose bytes are not HTTP.
    pub fn check_tcp(&self, connection: &Connection, scratch: &mut Scratch) -> Verdict<'_> {
        match self.peer(connection) {
            Ok(facts) => self.authorize(&facts, View::Tcp, &mut scratch.atoms),
            Err(reason) => reason.into(),
        }
    }

    /// Judges a request, and edits it into the one that the application must receive.
    pub fn check_http(
        &self,
        connection: &Connection,
        request: &mut Parts,
        now: SystemTime,
        scratch: &mut Scratch,
    ) -> Verdict<'_> {
        match self.prepare(connection, request, now, scratch) {
            Ok((facts, bearer)) => {
                let facts = Facts {
                    request: Some(request),
                    claims: bearer.as_ref().map(Bearer::claims),
                    ..facts
                };
                self.authorize(&facts, View::Request, &mut scratch.atoms)
            }
            Err(reason) => reason.into(),
        }
    }

    /// As [`Self::check_http`], or [`Self::check_tcp`] without a request, with the reasons why no
    /// ALLOW rule matched. This goes through every rule, so it is not for the data path.
    pub fn explain(
        &self,
        connection: &Connection,
        request: Option<&mut Parts>,
        now: SystemTime,
    ) -> Explanation<'_> {
        let mut scratch = Scratch::with_token_cache(0);
        let (prepared, view, request) = match request {
            Some(request) => (
                self.prepare(connection, request, now, &mut scratch),
                View::Request,
                Some(&*request),
            ),
            None => (
                self.peer(connection).map(|facts| (facts, None)),
                View::Tcp,
                None,
            ),
        };
        match prepared {
            Ok((facts, bearer)) => {
                let facts = Facts {
                    request,
                    claims: bearer.as_ref().map(Bearer::claims),
                    ..facts
                };
                explain::explain(
                    self.authorize(&facts, view, &mut scratch.atoms),
                    &self.compiled.tables,
                    &facts,
                )
            }
            Err(reason) => Explanation {
                verdict: reason.into(),
                misses: Vec::new(),
            },
        }
    }

    fn peer<'c>(&self, connection: &'c Connection) -> Result<Facts<'c>, Reason<'_>> {
        let compiled = &*self.compiled;
        if let Some(name) = &compiled.missing_policy {
            return Err(Reason::MissingPolicy(name));
        }
        let mut sni = connection.sni.as_deref();
        match (
            connection.trust_domain(),
            compiled.peers.on(connection.destination.port()),
        ) {
            (Some(domain), _) if domain != &*compiled.trust_domain => {
                return Err(Reason::ForeignTrustDomain(&compiled.trust_domain));
            }
            (Some(_), Some((Mode::Disable, source))) => return Err(Reason::MtlsDisabled(source)),
            (None, Some((Mode::Strict, source))) => return Err(Reason::MtlsRequired(source)),
            (None, Some((Mode::Disable, _))) => sni = None,
            _ => {}
        }
        Ok(Facts {
            connection,
            sni,
            request: None,
            claims: None,
        })
    }

    /// The stages before authorization.
    fn prepare<'c>(
        &self,
        connection: &'c Connection,
        request: &mut Parts,
        now: SystemTime,
        scratch: &mut Scratch,
    ) -> Result<(Facts<'c>, Option<Bearer<'_>>), Reason<'_>> {
        let compiled = &*self.compiled;
        let facts = self.peer(connection)?;
        request::clean(
            request,
            connection,
            compiled.path_normalization,
            &mut scratch.request_ids,
        )
        .map_err(Reason::BadRequest)?;
        if compiled.authenticator.is_empty() {
            return Ok((facts, None));
        }
        let check = Check {
            request,
            keys: &self.keys,
            cache: &mut scratch.tokens,
            now,
            is_linear: self.is_linear,
        };
        Ok((
            facts,
            compiled
                .authenticator
                .authenticate(check)
                .map_err(Reason::Token)?,
        ))
    }

    fn authorize(&self, facts: &Facts<'_>, view: View, atoms: &mut Vec<Atom>) -> Verdict<'_> {
        let tables = &self.compiled.tables;
        if self.is_linear {
            return self.decide(|group| tables.first_linear(group, view, facts));
        }
        tables.find_atoms(facts, atoms);
        self.decide(|group| tables.first_indexed(group, view, atoms))
    }

    fn decide<'e>(&'e self, first: impl Fn(Group) -> Option<RuleRef<'e>>) -> Verdict<'e> {
        let tables = &self.compiled.tables;
        let reason = if let Some(rule) = first(Group::Deny) {
            Reason::Denied(rule)
        } else if tables.has(Group::Allow) {
            first(Group::Allow).map_or(Reason::NotAllowed, Reason::Allowed)
        } else {
            Reason::Open
        };
        let dry_run = match (first(Group::DryRunDeny), reason) {
            (Some(rule), _) => Some(DryRun {
                decision: Decision::Deny,
                rule: Some(rule),
            }),
            (None, Reason::Denied(_)) => None,
            (None, _) => match first(Group::DryRunAllow) {
                Some(rule) => Some(DryRun {
                    decision: Decision::Allow,
                    rule: Some(rule),
                }),
                None if matches!(reason, Reason::Open) && tables.has(Group::DryRunAllow) => {
                    Some(DryRun {
                        decision: Decision::Deny,
                        rule: None,
                    })
                }
                None => None,
            },
        };
        Verdict {
            reason,
            audit: first(Group::Audit),
            dry_run,
        }
    }
}

impl fmt::Debug for Engine {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let rules = self.compiled.tables.all_rules().count();
        f.debug_struct("Engine")
            .field("rules", &rules)
            .field("jwt_rules", &self.keys.len())
            .finish_non_exhaustive()
    }
}
