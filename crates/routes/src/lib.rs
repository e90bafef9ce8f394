//! What a waypoint does with a request that policy has let in.
//!
//! [`Routes::compile`] takes the [`Resource`]s that users have written, and keeps what bears on the
//! services of one [`Waypoint`]. A [`RouteTable`] then finds the [`Rule`] for a request. Whatever
//! cannot be done as it is written becomes a [`Problem`].
//!
//! Nothing here touches a socket, a file or the clock.

mod destination_rule;
mod duration;
mod filter;
mod matches;
mod outlier;
mod resource;
mod route;
mod routes;
mod rule;
mod stray;
mod table;
mod unsupported;
mod waypoint;

pub use self::destination_rule::TrafficPolicy;
pub use self::filter::{Filters, Mirror, ServicePort};
pub use self::outlier::{HostHealth, Outcome, OutlierDetection};
pub use self::resource::{Lines, Metadata, Mistake, Problem, Resource};
pub use self::routes::Routes;
pub use self::rule::{Backend, Retry, Rule, Timeouts};
pub use self::table::{Found, RouteTable};
pub use self::unsupported::SAFE_TO_SKIP;
pub use self::waypoint::{BoundService, Waypoint};
