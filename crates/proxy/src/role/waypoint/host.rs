//! Connects a waypoint to the endpoint that it has chosen.

use std::fmt;
use std::net::{IpAddr, SocketAddr};
use std::rc::Rc;
use std::sync::Arc;

use culvert_http::router::{self, DialError, Transport};
use culvert_mesh::egress::{ForbiddenAddress, special_use};
use culvert_mesh::{Route, Service, View, Workload};
use culvert_net::{ClientAddr, Pipe};
use futures_util::FutureExt;
use futures_util::future::LocalBoxFuture;
use tokio::task::spawn_local;

use crate::accounts::{Permit, Resource};
use crate::connection::{EgressError, Error, Upstream};
use crate::role::connect::open_stream;
use crate::sockets::Dial;
use crate::workload::WorkloadState;

/// One port of one endpoint.
#[derive(Clone)]
pub(super) struct Host {
    pub(super) waypoint: Rc<WorkloadState>,
    pub(super) endpoint: Arc<Workload>,
    pub(super) port: u16,
    /// The service that it was chosen for, and that one's port.
    pub(super) service: Option<(Arc<Service>, u16)>,
    /// An address of the family to reach it by, if it has both.
    pub(super) family_of: IpAddr,
}

impl Host {
    /// Whether a connection that was made to `self` will do for `other`.
    pub(super) fn is_same(&self, other: &Self) -> bool {
        let identities = |host: &'_ Self| {
            host.service
                .as_ref()
                .map(|(it, _)| it.subject_alt_names.clone())
        };
        let (old, new) = (&self.endpoint, &other.endpoint);
        self.port == other.port
            && (old.hbone, old.capacity, &old.identity) == (new.hbone, new.capacity, &new.identity)
            && (&old.addresses, &old.hostname) == (&new.addresses, &new.hostname)
            && old.metadata == new.metadata
            && identities(self) == identities(other)
    }

    pub(super) async fn route(&self, view: &View) -> Result<Route, Error> {
        let service = self
            .service
            .as_ref()
            .map(|(service, port)| (service, *port));
        let (mesh, endpoint) = ((view, &*self.waypoint), (&self.endpoint, self.port));
        Ok(culvert_control::route_to_endpoint(mesh, self.family_of, endpoint, service).await?)
    }

    async fn connect(&self, permit: Permit) -> Result<Transport, Error> {
        let view = self.waypoint.local.receivers.view();
        let own = view.local().addresses.first().copied();
        let source = ClientAddr((own.unwrap_or(self.family_of), 0).into());
        let route = self.route(&view).await?;
        Ok(match dial(&self.waypoint, &view, source, &route).await? {
            Upstream::Stream(stream, _) => {
                let (near, far) = Pipe::pair();
                // It goes on after the pipe has been closed, to pass that close on.
                spawn_local(stream.relay(far).map(|_| drop(permit)));
                Transport {
                    io: Box::new(near),
                    permit: Box::new(()),
                }
            }
            Upstream::Socket(socket, _) => Transport {
                io: Box::new(socket),
                permit: Box::new(permit),
            },
            Upstream::Pooled => return Err(Error::Unrelayable),
        })
    }
}

/// Opens `route`, unless it leads where no endpoint can be. Whoever writes a ServiceEntry, or answers
/// for its name in DNS, chooses that address.
pub(super) async fn dial(
    waypoint: &Rc<WorkloadState>,
    view: &View,
    source: ClientAddr,
    route: &Route,
) -> Result<Upstream, Error> {
    let address = route.next_hop;
    if let Some(reason) = forbidden(waypoint, view, address, route.tunnel.is_some()) {
        let name = route.hostname().unwrap_or("the endpoint").to_owned();
        return Err(EgressError::NotAllowed(name, address, reason).at(address));
    }
    match &route.tunnel {
        Some(tunnel) => open_stream(waypoint, view, source, route, tunnel).await,
        None => match waypoint.dial(address, Dial::RemoteForStream).await {
            Ok(socket) => Ok(Upstream::Socket(socket, None)),
            Err(error) => Err(Error::DialExternal(address, error)),
        },
    }
}

fn forbidden(
    waypoint: &WorkloadState,
    view: &View,
    address: SocketAddr,
    is_tunnelled: bool,
) -> Option<ForbiddenAddress> {
    let (settings, ip) = (view.egress().settings(), address.ip());
    let is_own =
        || settings.own_addresses.contains(&ip) || waypoint.local.netns.may_have_address(ip);
    let reason =
        special_use(ip).or_else(|| (!is_tunnelled && is_own()).then_some(ForbiddenAddress::Own));
    reason.filter(|_| !settings.allowed_addresses.contains(&address))
}

impl router::Host for Host {
    fn dial(&self) -> LocalBoxFuture<'static, Result<Transport, DialError>> {
        let host = self.clone();
        let dial = async move {
            let failed = |error: &dyn fmt::Display, is_overload| DialError {
                message: format!("{host}: {error}").into(),
                is_overload,
            };
            let permit = (host.waypoint.local.accounts.outbound).acquire(Resource::Connection, 1);
            let permit = permit.map_err(|error| failed(&error, true))?;
            (host.connect(permit).await).map_err(|error| failed(&error, false))
        };
        dial.boxed_local()
    }
}

/// `NAMESPACE/NAME:PORT`.
impl fmt::Display for Host {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let endpoint = &self.endpoint;
        write!(
            f,
            "{}/{}:{}",
            endpoint.identity.namespace(),
            endpoint.name,
            self.port
        )
    }
}
