//! The workloads that the proxy serves. These types are data, and know no role.

mod local;
mod lookup;
mod non_mesh;
mod pool_key;
mod state;

pub(crate) use self::local::{LocalWorkload, NotReady};
pub(crate) use self::non_mesh::NonMeshCache;
pub(crate) use self::pool_key::PoolKey;
pub(crate) use self::state::{ConnectionGuard, WorkloadState, next_span_id};
