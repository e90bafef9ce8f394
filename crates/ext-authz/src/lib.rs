//! A client of Envoy's external authorization protocol, over gRPC and HTTP.
//!
//! A [`Check`] is a request that a CUSTOM policy matches. [`Pool::ask`] shows it to the provider as
//! an Istio sidecar would, and turns the reply into the outcome that the policy engine takes. The
//! caller chooses the endpoint and dials it, so this crate knows nothing of the mesh.

mod check;
mod connection;
mod grpc;
mod http1;
mod metrics;
mod pool;

pub use self::check::Check;
pub use self::connection::{Dial, Transport};
pub use self::grpc::read_response;
pub use self::metrics::Metrics;
pub use self::pool::Pool;
