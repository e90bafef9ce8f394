//! A waypoint's HTTP: each request is judged, routed, and sent to an endpoint of its own choosing.
//!
//! Start at [`route`]. `downstream` reads a caller's requests, and gives each to an `exchange`. That
//! puts it through the filter chain, finds its rule, and takes a connection from the pool of one of a
//! [`Cluster`]'s endpoints. `upstream` has those pools. Between the two sides, a message is a head and
//! then `frame`s, whichever version of HTTP each speaks.
//!
//! A connection here is not plain data, since a waypoint is replaced by draining it.

mod caller;
mod cluster;
mod codec;
mod connection;
mod downstream;
mod exchange;
mod failure;
mod frame;
mod grpc;
mod h2_stream;
mod limits;
mod mirror;
mod request;
mod serve;
mod upload;
mod upstream;

pub use self::cluster::{Cluster, Endpoint};
pub use self::connection::{Config, Context, Resolver, Unroutable};
pub use self::serve::route;
pub use self::upstream::{DialError, Host, Transport};
