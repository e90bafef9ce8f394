//! Where a connection goes, by the [`View`](crate::View) of the workload that makes or takes it.

mod balance;
mod destination;
mod inbound;
mod outbound;
mod outcome;
mod waypoint;

pub use self::inbound::{Authority, InboundError, InboundRoute};
pub use self::outbound::{Lookup, OutboundRoute};
pub use self::outcome::{HboneTarget, InnerTunnel, Route, RouteError};
pub use self::waypoint::BoundDestination;
