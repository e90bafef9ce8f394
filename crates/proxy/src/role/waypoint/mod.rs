//! The waypoint: find what the caller has dialled, and what it speaks. HTTP is then judged and routed
//! request by request. Anything else gets one verdict and one endpoint.

mod clusters;
mod grant;
mod host;
mod protocol;
mod resolver;
mod role;

pub(crate) use self::role::serve_stream;
