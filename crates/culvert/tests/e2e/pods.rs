//! Proxies in pods, set up as ztunnel would be.

use std::net::{IpAddr, SocketAddr, TcpStream};
use std::path::Path;
use std::process::Command;

use culvert_testkit::netns::PACKET_MARK;

use crate::harness::proxy::Proxy;
use crate::harness::wire::dial;

/// A proxy in ztunnel's dedicated mode, for the workload `namespace/name/account` of `mesh`.
pub(crate) fn capturing_proxy(workload: &str, mesh: &str, cert_dir: &Path) -> Command {
    let mut command = Proxy::command();
    command.arg("--cert-dir").arg(cert_dir).envs([
        ("PROXY_MODE", "dedicated"),
        ("PROXY_WORKLOAD_INFO", workload),
        ("XDS_ADDRESS", ""),
        ("LOCAL_XDS", mesh),
        ("PACKET_MARK", &PACKET_MARK.to_string()),
        ("ISTIO_META_DNS_CAPTURE", "false"),
        ("ZTUNNEL_WORKER_THREADS", "2"),
    ]);
    command
}

/// One entry under `workloads` in ztunnel's local YAML.
pub(crate) fn workload(namespace: &str, account: &str, ips: &[IpAddr], services: &str) -> String {
    let ips: Vec<_> = ips.iter().map(IpAddr::to_string).collect();
    format!(
        "- {{uid: {account}, name: {account}, namespace: {namespace}, serviceAccount: {account}, \
         trustDomain: cluster.local, protocol: HBONE, workloadIps: {ips:?}, services: {{{services}}}}}\n"
    )
}

/// Connects from `source`, in the calling thread's namespace. A mark exempts it from capture there.
pub(crate) fn connect(source: IpAddr, destination: SocketAddr, marked: bool) -> TcpStream {
    dial(destination, |socket| {
        socket.set_mark(if marked { PACKET_MARK } else { 0 })?;
        socket.bind(&SocketAddr::new(source, 0).into())
    })
}
