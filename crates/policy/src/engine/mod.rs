//! The stages of a decision, in order: peer, clean-up, CUSTOM, tokens, DENY, ALLOW.

mod admission;
mod authorize;
mod compile;
mod connection;
mod custom;
mod dump;
mod explain;
mod scratch;
mod service;
mod verdict;

use std::fmt;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::SystemTime;

use culvert_proto::head::Head;

pub use self::admission::{Admission, Traffic};
use self::compile::{Compiled, compile};
pub use self::connection::Connection;
pub use self::explain::{Explanation, Miss, Unmet};
pub use self::scratch::Scratch;
pub use self::verdict::{CustomRefusal, Decision, DryRun, Reason, RuleRef, Verdict};
use crate::ext_authz::Answer;
use crate::index::facts::Facts;
use crate::index::linear::rule_matches_assuming;
use crate::index::tables::{Group, View};
use crate::jwt::{Bearer, Check, KeySet, KeyStore, RemoteKeys, TokenError};
use crate::normalize::{self, PathKind};
use crate::resource::Mode;
use crate::resource::rule::{Attribute, Layer, Text};
use crate::{Resources, Workload, ztunnel};

/// Everything that applies to one workload, ready to give verdicts. Cloning it is cheap.
#[derive(Clone)]
pub struct Engine {
    compiled: Arc<Compiled>,
    /// For each JWT rule, its keys if it has any yet.
    keys: Arc<[Option<Arc<KeySet>>]>,
    services: Option<Arc<[ServicePolicy]>>,
    is_linear: bool,
    assumes_provider_allows: bool,
}

/// The policies that a waypoint would apply to one port of a Service.
#[derive(Clone, Debug)]
pub struct ServicePolicy {
    /// Compiled for the Service's targets alone.
    pub engine: Engine,
    /// The destination as those policies see it.
    pub address: SocketAddr,
    /// The workload's port that this leads to.
    pub target_port: u16,
    /// The identities of the Service's waypoints, without `spiffe://`. They have judged already.
    pub waypoints: Arc<[String]>,
}

impl Engine {
    /// Compiles those of Istio's resources and of ztunnel's policies that apply to `workload`.
    pub fn compile(
        resources: &Resources,
        policies: &[ztunnel::Policy],
        workload: &Workload,
    ) -> Self {
        Self::recompile(resources, policies, workload, &[])
    }

    /// As [`Self::compile`], but builds no index if one of the `earlier` engines has the same rules.
    pub fn recompile(
        resources: &Resources,
        policies: &[ztunnel::Policy],
        workload: &Workload,
        earlier: &[Self],
    ) -> Self {
        let earlier = earlier.iter().map(|it| &it.compiled.tables);
        let compiled = compile(resources, policies, workload, earlier);
        let keys = compiled.authenticator.keys(&KeyStore::new());
        Self {
            compiled: Arc::new(compiled),
            keys,
            services: None,
            is_linear: false,
            assumes_provider_allows: false,
        }
    }

    /// The key sets that this engine's JWT rules want fetched. Those of its Services may repeat them.
    pub fn remote_keys(&self) -> Vec<RemoteKeys> {
        let all = self
            .parts()
            .flat_map(|it| it.compiled.authenticator.remote_keys());
        all.collect()
    }

    /// The same rules with these fetched keys. Tokens are refused while their set is absent.
    #[must_use]
    pub fn with_keys(&self, store: &KeyStore) -> Self {
        Self {
            keys: self.compiled.authenticator.keys(store),
            ..self.map_services(|it| it.with_keys(store))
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

    /// All that it enforces, for people to read. Keys, and the values that headers must have, are
    /// left out.
    pub fn dump(&self) -> impl serde::Serialize {
        dump::Dump {
            compiled: &self.compiled,
            keys: self.keys.iter().map(Option::as_deref).collect(),
        }
    }

    /// Whether both come from one compilation, as the engines of replicas do.
    pub fn shares_rules_with(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.compiled, &other.compiled)
    }

    /// Whether the workload's port is declared to carry something other than HTTP.
    pub fn is_declared_tcp(&self, port: u16) -> bool {
        self.compiled.tcp_ports.contains(&port)
    }

    /// The other trust domains whose peers are the mesh's own.
    pub fn trust_domain_aliases(&self) -> &[String] {
        &self.compiled.trust_domain_aliases
    }

    /// The protocols besides WebSocket to which a request may upgrade.
    pub fn upgrades(&self) -> &[String] {
        &self.compiled.upgrades
    }

    /// Whether it refuses an issuer's tokens, for want of its keys.
    pub fn lacks_keys(&self) -> bool {
        self.parts().any(|it| it.keys.iter().any(Option::is_none))
    }

    /// Whether `request` has a token of such an issuer.
    pub fn lacks_keys_for(&self, request: &Head, scratch: &mut Scratch) -> bool {
        (self.parts()).any(|it| {
            (it.compiled.authenticator).lacks_keys_for(request, &it.keys, &mut scratch.tokens)
        })
    }

    /// Whether a decision on this port can depend on what an HTTP request says.
    pub fn inspects(&self, port: u16) -> bool {
        self.compiled.inspected_ports.contains(port) || self.any_service(port, Self::inspects)
    }

    /// Whether a decision on this port can depend on the TLS server name.
    pub fn reads_sni(&self, port: u16) -> bool {
        self.compiled.sni_ports.contains(port) || self.any_service(port, Self::reads_sni)
    }

    /// Whether a decision on this port can depend on the destination's address.
    pub fn reads_destination_ip(&self, port: u16) -> bool {
        self.compiled.destination_ip_ports.contains(port)
    }

    /// Whether a dry-run or AUDIT rule for this port tests what an HTTP request says.
    pub fn reports_requests(&self, port: u16) -> bool {
        self.compiled.reported_ports.contains(port)
    }

    /// Whether a dry-run or AUDIT rule for this port tests the TLS server name.
    pub fn reports_sni(&self, port: u16) -> bool {
        self.compiled.reported_sni_ports.contains(port)
    }

    /// Whether the application trusts this header to come from the proxy, so that a client's
    /// trailer of that name must not reach it.
    pub fn writes_header(&self, name: &[u8]) -> bool {
        name.eq_ignore_ascii_case(normalize::X_FORWARDED_CLIENT_CERT.as_bytes())
            || (self.parts()).any(|it| {
                it.compiled.authenticator.writes_header(name) || it.is_providers_header(name)
            })
    }

    /// The refusal, if the peer may not connect in the way that it has.
    pub fn check_peer(&self, connection: &Connection) -> Option<Verdict<'_>> {
        self.peer(connection).err().map(Verdict::from)
    }

    /// Checks a connection whose bytes are not HTTP.
    pub fn check_tcp(&self, connection: &Connection, scratch: &mut Scratch) -> Verdict<'_> {
        let own = self.check_own_tcp(connection, scratch);
        self.and_services(own, connection, |it, connection| {
            it.check_tcp(connection, scratch)
        })
    }

    fn check_own_tcp(&self, connection: &Connection, scratch: &mut Scratch) -> Verdict<'_> {
        match self.peer(connection) {
            Ok(facts) => self.authorize(&facts, View::Tcp, &mut scratch.atoms),
            Err(reason) => reason.into(),
        }
    }

    /// Checks a connection whose bytes go unread: it is allowed only if no enforced rule could refuse
    /// its caller, whatever it carries. Tokens are not checked, since a caller may as well send none.
    pub fn check_unread(
        &self,
        connection: &Connection,
        is_sni_known: bool,
        scratch: &mut Scratch,
    ) -> Verdict<'_> {
        let own = self.check_own_unread(connection, is_sni_known, scratch);
        self.and_services(own, connection, |it, connection| {
            it.check_unread(connection, is_sni_known, scratch)
        })
    }

    fn check_own_unread(
        &self,
        connection: &Connection,
        is_sni_known: bool,
        scratch: &mut Scratch,
    ) -> Verdict<'_> {
        let facts = match self.peer(connection) {
            Ok(facts) => facts,
            Err(reason) => return reason.into(),
        };
        // This view assumes the worst of every attribute but the remote address and the server name.
        let verdict = self.authorize(&facts, View::Tcp, &mut scratch.atoms);
        let port = connection.destination.port();
        let doubts_sni = !is_sni_known && self.reads_sni(port);
        if !verdict.is_allowed() || !(self.inspects(port) || doubts_sni) {
            return verdict;
        }
        let is_unknown = |attribute: &Attribute| {
            attribute.layer() > Layer::Connection
                || (doubts_sni && *attribute == Attribute::Text(Text::Sni))
        };
        let tables = &self.compiled.tables;
        let could_match =
            |it: &RuleRef<'_>| rule_matches_assuming(it.rule(), is_unknown, true, &facts);
        let must_match =
            |it: &RuleRef<'_>| rule_matches_assuming(it.rule(), is_unknown, false, &facts);
        if let Some(rule) = tables
            .rules_on_remote_or_sni(Group::Custom)
            .find(could_match)
        {
            return Reason::Custom(rule, CustomRefusal::NotHttp).into();
        }
        if let Some(rule) = tables.rules_on_remote_or_sni(Group::Deny).find(could_match) {
            return Reason::Denied(rule).into();
        }
        match verdict.reason {
            Reason::Allowed(rule) if !must_match(&rule) => {
                let sure = tables.rules(Group::Allow).find(must_match);
                sure.map_or(Reason::NotAllowed, Reason::Allowed).into()
            }
            _ => verdict,
        }
    }

    /// Checks a request, and edits it into the one that the application must receive.
    pub fn check_http(
        &self,
        connection: &Connection,
        request: &mut Head,
        now: SystemTime,
        scratch: &mut Scratch,
    ) -> Verdict<'_> {
        self.check_answered(connection, request, None, now, scratch)
    }

    /// The same with the provider's `answer`, for a request that was [`CustomRefusal::Unasked`].
    /// `request` must be as the client sent it.
    pub fn check_answered<'e>(
        &'e self,
        connection: &Connection,
        request: &mut Head,
        answer: Option<&'e Answer>,
        now: SystemTime,
        scratch: &mut Scratch,
    ) -> Verdict<'e> {
        match self.prepare(connection, request, answer, now, scratch) {
            Ok((facts, bearer, path)) => {
                let facts = Facts {
                    request: Some(request),
                    claims: bearer.as_ref().map(Bearer::claims),
                    ..facts
                };
                let verdict = self.authorize(&facts, View::Request, &mut scratch.atoms);
                let readings = self.readings(&facts, path);
                if readings.is_empty() {
                    return verdict;
                }
                self.authorize_readings(verdict, facts, &readings, &mut scratch.atoms)
                    .0
            }
            Err(reason) => reason.into(),
        }
    }

    /// As [`Self::check_http`], or [`Self::check_tcp`] without a request, with the reasons why no
    /// ALLOW rule matched. This goes through every rule, so it is not for the data path.
    pub fn explain(
        &self,
        connection: &Connection,
        request: Option<&mut Head>,
        now: SystemTime,
    ) -> Explanation<'_> {
        let mut scratch = Scratch::with_token_cache(0);
        let of_services = self.services_for(connection).filter(|_| request.is_none());
        let mut of_services =
            of_services.map(|(it, connection)| it.explain(&connection, None, now));
        if let Some(refusal) = of_services.find(|it| !it.verdict.is_allowed()) {
            return refusal;
        }
        drop(of_services);
        let (prepared, view, request) = match request {
            Some(request) => (
                self.prepare(connection, request, None, now, &mut scratch),
                View::Request,
                Some(&*request),
            ),
            None => (
                self.peer(connection)
                    .map(|facts| (facts, None, PathKind::Ordinary)),
                View::Tcp,
                None,
            ),
        };
        match prepared {
            Ok((facts, bearer, path)) => {
                let facts = Facts {
                    request,
                    claims: bearer.as_ref().map(Bearer::claims),
                    ..facts
                };
                let verdict = self.authorize(&facts, view, &mut scratch.atoms);
                let readings = self.readings(&facts, path);
                let (verdict, facts) =
                    self.authorize_readings(verdict, facts, &readings, &mut scratch.atoms);
                explain::explain(verdict, &self.compiled.tables, &facts)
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
            (Some(domain), _)
                if domain != &*compiled.trust_domain
                    && !compiled.trust_domain_aliases.iter().any(|it| it == domain) =>
            {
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
            target: None,
            ignores_forwarded_for: false,
        })
    }

    /// The stages before authorization.
    fn prepare<'c, 'e>(
        &'e self,
        connection: &'c Connection,
        request: &mut Head,
        answer: Option<&'e Answer>,
        now: SystemTime,
        scratch: &mut Scratch,
    ) -> Result<(Facts<'c>, Option<Bearer<'e>>, PathKind), Reason<'e>> {
        let compiled = &*self.compiled;
        let facts = self.peer(connection)?;
        let port = connection.destination.port();
        let tests_host = |engine: &Self, port| engine.compiled.host_ports.contains(port);
        let path = normalize::clean(
            request,
            connection,
            compiled.path_normalization,
            tests_host(self, port) || self.any_service(port, tests_host),
            &mut scratch.request_ids,
        )
        .map_err(Reason::BadRequest)?;
        if self.services.is_some() {
            self.check_services(connection, (request, path), (answer, now), scratch)?;
        }
        let bearer = self.identify(facts, (request, path), (answer, now), false, scratch)?;
        Ok((facts, bearer, path))
    }

    /// The stages of CUSTOM policies and of tokens.
    #[inline]
    fn identify<'e>(
        &'e self,
        facts: Facts<'_>,
        (request, path): (&mut Head, PathKind),
        (answer, now): (Option<&'e Answer>, SystemTime),
        keeps_tokens: bool,
        scratch: &mut Scratch,
    ) -> Result<Option<Bearer<'e>>, Reason<'e>> {
        let (compiled, port) = (&*self.compiled, facts.connection.destination.port());
        if compiled.authorizer.is_some() {
            self.consult(facts, request, path, answer, &mut scratch.atoms)?;
        }
        if compiled.authenticator.is_empty() || !compiled.inspected_ports.contains(port) {
            return Ok(None);
        }
        let check = Check {
            request,
            keys: &self.keys,
            cache: &mut scratch.tokens,
            now,
            is_linear: self.is_linear,
            keeps_tokens,
        };
        let bearer = compiled.authenticator.authenticate(check);
        bearer.map_err(|refusal| match refusal {
            (error @ (TokenError::UnknownKey | TokenError::Signature), Some(source)) => {
                Reason::StaleKeys(error, source)
            }
            (error, _) => Reason::Token(error),
        })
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
