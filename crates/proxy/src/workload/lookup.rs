//! Looks up the DNS names that workloads have in place of addresses.

use std::io;
use std::time::Duration;

use culvert_control::Resolve;
use culvert_dns::{Resolved, SocketFactory};
use socket2::{Domain, Socket, Type};
use tokio::time::timeout;

use super::state::WorkloadState;
use crate::netns::NetworkNamespace;
use crate::state::ProxyState;

const LOOKUP_TIMEOUT: Duration = Duration::from_secs(5);

impl Resolve for WorkloadState {
    async fn resolve(&self, name: &str) -> Resolved {
        if let Ok(ip) = name.parse() {
            return Ok([ip].into());
        }
        let (proxy, local) = (
            &*self.proxy,
            self.local.receivers.snapshot.borrow().local().clone(),
        );
        proxy.telemetry.looked_up_workload();
        let (hosts, search_list) = &proxy.workload_hosts;
        let found = hosts.search(proxy, (name, search_list), local.identity.namespace());
        (timeout(LOOKUP_TIMEOUT, found).await)
            .unwrap_or_else(|_| Err(format!("no answer in {LOOKUP_TIMEOUT:?}").into()))
    }
}

/// All pods share the answers, so they are asked for from the proxy's own network.
impl SocketFactory for ProxyState {
    fn socket(&self, domain: Domain, kind: Type) -> io::Result<Socket> {
        self.dialer.marked(&NetworkNamespace::Own, domain, kind)
    }
}
