//! Dials the local application, with a PROXY header if it wants one.

use std::io;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::rc::Rc;

use culvert_mesh::InboundRoute;
use culvert_proto::proxy_protocol;
use tokio::io::AsyncWriteExt;
use tokio::net::TcpStream;

use crate::connection::PeerInfo;
use crate::sockets::Dial;
use crate::workload::WorkloadState;

/// How one caller's connections to the application are made.
#[derive(Clone)]
pub(super) struct Application {
    pub(super) address: SocketAddr,
    caller: IpAddr,
    /// What each connection starts with. The inner `None` is a header that could not be made.
    header: Option<Option<Rc<[u8]>>>,
}

impl Application {
    pub(super) fn new(workload: &WorkloadState, peer: &PeerInfo, inbound: &InboundRoute) -> Self {
        let header = inbound.proxy_protocol.map(|destination| {
            proxy_protocol::header(peer.source.0, destination, peer.identity()?.as_str())
                .map(Rc::from)
        });
        let mut address = inbound.application;
        // So that the application can listen where nobody else could send it a header.
        if header.is_some() && workload.proxy.localhost_app_tunnel {
            address.set_ip(match address {
                SocketAddr::V4(_) => Ipv4Addr::LOCALHOST.into(),
                SocketAddr::V6(_) => Ipv6Addr::LOCALHOST.into(),
            });
        }
        Self {
            address,
            caller: peer.source.ip(),
            header,
        }
    }

    pub(super) async fn dial(&self, workload: &WorkloadState) -> io::Result<TcpStream> {
        let mut socket = (workload.dial(self.address, Dial::Application(self.caller))).await?;
        if let Some(header) = &self.header {
            let unfit = || io::Error::other("the caller's identity does not fit a PROXY header");
            socket.write_all(header.as_ref().ok_or_else(unfit)?).await?;
        }
        Ok(socket)
    }
}
