//! Where a connection goes, by the [`View`](crate::View) of the workload that makes or takes it.

mod balance;
mod destination;
mod inbound;
mod outbound;

pub use self::inbound::{Authority, Inbound, InboundError};
pub use self::outbound::{Lookup, Outbound, Route, RouteError, Tunnel};
