//! Where a connection goes, by the [`View`](crate::View) of the workload that makes or takes it.

mod balance;
mod destination;
mod inbound;
mod outbound;

pub use self::inbound::{Authority, InboundError, InboundRoute};
pub use self::outbound::{HboneTarget, Lookup, OutboundRoute, Route, RouteError};
