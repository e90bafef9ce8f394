//! The proxy's roles. A [listener](crate::listener) chooses one for each connection.

mod application;
mod calls;
mod connect;
mod egress;
mod failover;
mod gateway;
mod inbound;
mod outbound;
mod provider;
mod socks5;
pub(crate) mod waypoint;

pub(crate) use self::gateway::Gateway;
pub(crate) use self::inbound::{Inbound, InboundTarget};
pub(crate) use self::outbound::{Outbound, OutboundTarget};

#[cfg(test)]
mod tests {
    use std::rc::Rc;

    use super::*;
    use crate::connection::{Downstream, serve};
    use crate::workload::WorkloadState;

    fn size<R, F>(_: fn(Rc<WorkloadState>, R, Downstream) -> F) -> usize {
        size_of::<F>()
    }

    /// Each open connection has one of these futures, whatever it took to set the connection up.
    #[test]
    fn an_idle_connections_task_is_small() {
        let sizes = [
            size(serve::<Outbound>),
            size(serve::<Inbound>),
            size(serve::<Gateway>),
        ];
        println!("{sizes:?}");
        let within = sizes
            .iter()
            .zip([256, 384, 896])
            .all(|(&it, most)| it <= most);
        assert!(within, "{sizes:?}");
    }
}
