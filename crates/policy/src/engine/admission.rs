//! Whether a connection may open, and whether it may stay open after a change of policy.

use culvert_codec::codec;

use super::Engine;
use crate::index::tables::View;
use crate::{Connection, Scratch, Verdict};

/// What policy says of a connection before any of its bytes are read.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Admission<'e> {
    /// This verdict holds whatever the connection carries.
    Decided(Verdict<'e>),
    /// Read it. Put each request to [`Engine::check_http`], or else ask [`Engine::check_tcp`].
    Inspect,
}

/// How much the proxy knows of what an open connection carries.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Traffic {
    /// It is inspected, and is HTTP or has yet to show its protocol. Each request has its own verdict.
    Http,
    /// It is inspected and is not HTTP. Requests are kept out of it.
    Opaque {
        /// False if it began a TLS handshake whose ClientHello could not be read.
        is_sni_known: bool,
    },
    /// Its bytes pass unread, so they may hold any request.
    Uninspected {
        /// False for a plaintext caller whose first bytes were not read.
        is_sni_known: bool,
    },
}

impl Engine {
    /// Checks a new connection.
    ///
    /// A caller that no request could help is still let in on an inspected port, so that it gets
    /// 403 as it does under Istio.
    pub fn admit(&self, connection: &Connection, scratch: &mut Scratch) -> Admission<'_> {
        let is_inspected = (self.compiled.inspected_ports).contains(connection.destination.port());
        let mut admission = match is_inspected || self.needs_client_hello(connection) {
            true => (self.check_peer(connection)).map_or(Admission::Inspect, Admission::Decided),
            false => Admission::Decided(self.check_own_tcp(connection, scratch)),
        };
        for (service, connection) in self.services_for(connection) {
            admission = match (admission, service.admit(&connection, scratch)) {
                (Admission::Decided(refusal), _) | (_, Admission::Decided(refusal))
                    if !refusal.is_allowed() =>
                {
                    Admission::Decided(refusal)
                }
                (_, Admission::Inspect) => Admission::Inspect,
                (so_far, Admission::Decided(_)) => so_far,
            };
        }
        admission
    }

    /// Checks an open connection after a change of policy. An error says why it must be closed.
    pub fn recheck(
        &self,
        connection: &Connection,
        traffic: Traffic,
        scratch: &mut Scratch,
    ) -> Result<(), Verdict<'_>> {
        let verdict = match traffic {
            Traffic::Http => match self.admit(connection, scratch) {
                Admission::Decided(verdict) => Some(verdict),
                Admission::Inspect => self.best_case(connection, scratch),
            },
            Traffic::Opaque { is_sni_known }
                if is_sni_known || !self.reads_sni(connection.destination.port()) =>
            {
                Some(self.check_tcp(connection, scratch))
            }
            Traffic::Opaque { is_sni_known } | Traffic::Uninspected { is_sni_known } => {
                Some(self.check_unread(connection, is_sni_known, scratch))
            }
        };
        verdict.filter(|it| !it.is_allowed()).map_or(Ok(()), Err)
    }

    /// Whether a rule tests the server name in the caller's own TLS. Under mesh mTLS the name is the
    /// tunnel's, which is known already.
    fn needs_client_hello(&self, connection: &Connection) -> bool {
        connection.principal.is_none() && self.reads_sni(connection.destination.port())
    }

    /// The verdict on the most favourable request. There is none while the server name is unknown,
    /// or where tokens are checked, since their failures have answers of their own.
    fn best_case(&self, connection: &Connection, scratch: &mut Scratch) -> Option<Verdict<'_>> {
        if self.needs_client_hello(connection) || !self.compiled.authenticator.is_empty() {
            return None;
        }
        Some(match self.peer(connection) {
            Ok(facts) => self.authorize(&facts, View::BestCase, &mut scratch.atoms),
            Err(reason) => reason.into(),
        })
    }
}

codec! { enum Traffic { Http, Opaque { is_sni_known }, Uninspected { is_sni_known } } }
