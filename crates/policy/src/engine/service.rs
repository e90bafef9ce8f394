//! The policies of a Service, applied at its pods to the callers that have not passed its waypoint.
//!
//! Each Service that leads to a port must admit the caller, and so must the workload's own policies.

use std::time::SystemTime;

use culvert_proto::head::Head;

use super::{Engine, ServicePolicy};
use crate::ext_authz::Answer;
use crate::index::facts::Facts;
use crate::index::tables::View;
use crate::jwt::Bearer;
use crate::normalize::PathKind;
use crate::{Connection, CustomRefusal, Reason, Scratch, Verdict};

const OTHER_PROVIDER: &str = "the policies of this pod and of its Services name two providers";

impl Engine {
    /// The same rules, for a workload that also enforces these.
    #[must_use]
    pub fn with_services(self, services: Vec<ServicePolicy>) -> Self {
        let services = (!services.is_empty()).then(|| services.into());
        Self { services, ..self }
    }

    /// What [`Self::with_services`] was given.
    pub fn services(&self) -> &[ServicePolicy] {
        self.services.as_deref().unwrap_or_default()
    }

    /// Itself, and then the engine of each of its Services.
    pub(super) fn parts(&self) -> impl Iterator<Item = &Self> {
        std::iter::once(self).chain(self.services().iter().map(|it| &it.engine))
    }

    /// The same, with another engine for each Service.
    pub(super) fn map_services(&self, change: impl Fn(&Self) -> Self) -> Self {
        let services = self.services().iter().map(|it| ServicePolicy {
            engine: change(&it.engine),
            ..it.clone()
        });
        self.clone().with_services(services.collect())
    }

    /// Whether `test` holds for the engine and the port of some Service that leads to `port`.
    pub(super) fn any_service(&self, port: u16, test: fn(&Self, u16) -> bool) -> bool {
        (self.services().iter())
            .any(|it| it.target_port == port && test(&it.engine, it.address.port()))
    }

    /// The engine of each Service that must admit `connection`, and the connection as that sees it.
    pub(super) fn services_for(
        &self,
        connection: &Connection,
    ) -> impl Iterator<Item = (&Self, Connection)> {
        let applies = |service: &&ServicePolicy| {
            let mut waypoints = service.waypoints.iter();
            service.target_port == connection.destination.port()
                && !waypoints.any(|it| connection.principal.as_deref() == Some(it))
        };
        self.services().iter().filter(applies).map(|service| {
            let connection = Connection {
                destination: service.address,
                ..connection.clone()
            };
            (&service.engine, connection)
        })
    }

    /// `own`, unless it allows what some Service refuses.
    pub(super) fn and_services<'e>(
        &'e self,
        own: Verdict<'e>,
        connection: &Connection,
        mut check: impl FnMut(&'e Self, &Connection) -> Verdict<'e>,
    ) -> Verdict<'e> {
        let services = self.services_for(connection).filter(|_| own.is_allowed());
        let mut verdicts = services.map(|(engine, connection)| check(engine, &connection));
        verdicts.find(|it| !it.is_allowed()).unwrap_or(own)
    }

    /// Puts a clean request to each Service. They write their headers, and leave its tokens in place.
    pub(super) fn check_services<'e>(
        &'e self,
        connection: &Connection,
        (request, path): (&mut Head, PathKind),
        (answer, now): (Option<&'e Answer>, SystemTime),
        scratch: &mut Scratch,
    ) -> Result<(), Reason<'e>> {
        for (engine, connection) in self.services_for(connection) {
            let facts = engine.peer(&connection)?;
            let is_askable =
                engine.provider().map(|it| &it.name) == self.provider().map(|it| &it.name);
            let identified = engine.identify(facts, (request, path), (answer, now), true, scratch);
            let bearer = identified.map_err(|reason| match reason {
                Reason::Custom(rule, CustomRefusal::Unasked) if !is_askable => {
                    Reason::Custom(rule, CustomRefusal::NoProvider(OTHER_PROVIDER))
                }
                reason => reason,
            })?;
            let facts = Facts {
                request: Some(request),
                claims: bearer.as_ref().map(Bearer::claims),
                ..facts
            };
            let verdict = engine.authorize(&facts, View::Request, &mut scratch.atoms);
            let readings = engine.readings(&facts, path);
            let (verdict, _) =
                engine.authorize_readings(verdict, facts, &readings, &mut scratch.atoms);
            if !verdict.is_allowed() {
                return Err(verdict.reason);
            }
        }
        Ok(())
    }
}
