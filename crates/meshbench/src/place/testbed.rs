//! The network and the working directory of one run.

use std::cell::RefCell;
use std::fs;
use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, bail};
use culvert_netns::{Nodes, Pod, Pods};
use socket2::{Domain, Socket, Type};
use tempfile::TempDir;

use super::external::ExternalNetwork;
use super::tap::Tap;
use super::{Place, Side};
use crate::bench::Bench;
use crate::plane::{NEEDS_A_CLUSTER, Plane, PolicyContext, Variant};
use crate::process::Process;

enum Network {
    Loopback,
    Pods(Pods),
    Nodes(Nodes),
    External(Box<ExternalNetwork>),
}

/// A fresh network for one run, so that no connection state carries over from the last.
pub(crate) struct Testbed<'a> {
    pub(crate) bench: &'a Bench,
    network: Network,
    reserved_ports: RefCell<Vec<Socket>>,
    tap: Option<Tap>,
    /// Names the folders for configuration and logs.
    name: String,
    scratch: TempDir,
}

impl<'a> Testbed<'a> {
    pub(crate) fn open(
        bench: &'a Bench,
        place: Place,
        variant: &Variant,
        name: &str,
    ) -> Result<Self> {
        let network = match (place, variant.plane) {
            (Place::Kubernetes, _) => bail!(NEEDS_A_CLUSTER),
            (Place::Loopback, _) => Network::Loopback,
            (Place::Namespaces, Plane::Egress(_)) => {
                Network::External(ExternalNetwork::new()?.into())
            }
            (Place::Namespaces, _) if variant.across_nodes => Network::Nodes(Nodes::new()?),
            (Place::Namespaces, _) => Network::Pods(Pods::new()?),
        };
        Ok(Self {
            bench,
            network,
            reserved_ports: RefCell::default(),
            tap: None,
            name: name.to_owned(),
            scratch: TempDir::new_in(bench.reaper.scratch())?,
        })
    }

    /// Records what passes between the two sides from now on. Not for runs that are timed.
    pub(crate) fn tapped(mut self) -> Result<Self> {
        let tap = Tap::new(self.pod(Side::Client)).context("cannot record the test traffic")?;
        self.tap = Some(tap);
        Ok(self)
    }

    /// What has passed between the two sides of a [tapped](Self::tapped) testbed.
    pub(crate) fn recording(&self) -> Vec<u8> {
        self.tap.as_ref().map(Tap::recording).unwrap_or_default()
    }

    /// The side's namespace, in places that have them.
    pub(crate) fn pod(&self, side: Side) -> Option<&Pod> {
        match (&self.network, side) {
            (Network::Pods(pods) | Network::Nodes(Nodes { pods, .. }), Side::Client) => {
                Some(&pods.client)
            }
            (Network::Pods(pods) | Network::Nodes(Nodes { pods, .. }), Side::Server) => {
                Some(&pods.server)
            }
            (Network::External(external), _) => Some(external.pod(side)),
            _ => None,
        }
    }

    /// [`Self::pod`], for planes that cannot do without.
    pub(crate) fn namespace(&self, side: Side) -> Result<&Pod> {
        self.pod(side)
            .context("this plane needs network namespaces")
    }

    /// The server that knows [`EXTERNAL_HOST`].
    pub(crate) fn name_server(&self) -> Result<IpAddr> {
        match &self.network {
            Network::External(external) => Ok(external.names.address().ip()),
            _ => bail!("this network has no name server"),
        }
    }

    pub(crate) fn policy_context(&self) -> PolicyContext<'_> {
        PolicyContext::local(self.bench, self.ip(Side::Client))
    }

    pub(crate) fn ip(&self, side: Side) -> Ipv4Addr {
        self.pod(side).map_or(Ipv4Addr::LOCALHOST, Pod::ipv4)
    }

    /// An address for a listener: on its usual port in a pod, and on a free one otherwise.
    pub(crate) fn address(&self, side: Side, usual_port: u16) -> Result<SocketAddr> {
        if self.pod(side).is_some() {
            return Ok((self.ip(side), usual_port).into());
        }
        // While this socket is bound the kernel gives the port to nobody who asks for a free one,
        // yet a program that names it and sets SO_REUSEADDR, as servers do, can listen on it.
        let socket = Socket::new(Domain::IPV4, Type::STREAM, None)?;
        socket.bind(&SocketAddr::from((self.ip(side), 0)).into())?;
        socket.set_reuse_address(true)?;
        let address = socket.local_addr()?.as_socket().context("not IP")?;
        self.reserved_ports.borrow_mut().push(socket);
        Ok(address)
    }

    /// What the client side must dial to reach the server side's `address`.
    pub(crate) fn path_to(&self, address: SocketAddr) -> Result<SocketAddr> {
        match &self.tap {
            Some(tap) => Ok(tap.path_to(address)?),
            None => Ok(address),
        }
    }

    /// Runs `work` so that the sockets and processes it creates belong to `side`.
    pub(crate) fn enter<T: Send>(&self, side: Side, work: impl FnOnce() -> T + Send) -> T {
        match self.pod(side) {
            Some(pod) => pod.enter(work),
            None => work(),
        }
    }

    /// Starts a program on `side`. `name` says what it is for, such as "load generator".
    pub(crate) fn start(&self, side: Side, name: &str, command: &mut Command) -> Result<Process> {
        self.bench.reaper.adopt(command);
        command.current_dir(self.scratch());
        let log = self.bench.output.log_dir(&self.name)?;
        let log = log.join(format!("{}.log", name.replace(' ', "-")));
        Process::start(name, command, &log, |command| {
            self.enter(side, || command.spawn())
        })
    }

    /// Writes a configuration file, which stays in the output folder, and returns its path.
    pub(crate) fn configure(&self, file: &str, text: &str) -> Result<PathBuf> {
        let path = self.bench.output.config_dir(&self.name)?.join(file);
        fs::write(&path, text).with_context(|| format!("cannot write {}", path.display()))?;
        Ok(path)
    }

    /// The programs' working directory, which goes when the testbed does.
    pub(crate) fn scratch(&self) -> &Path {
        self.scratch.path()
    }
}
