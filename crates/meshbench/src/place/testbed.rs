//! The network and the working directory of one run.

use std::cell::{Cell, RefCell};
use std::fs;
use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, bail};
use culvert_netns::{Link, LinkStats, Nodes, Pod, Pods, Shape};
use socket2::{Domain, Socket, Type};
use tempfile::TempDir;

use super::external::ExternalNetwork;
use super::tap::Tap;
use super::{Place, Side};
use crate::bench::Bench;
use crate::plane::{NEEDS_A_CLUSTER, Overrides, Plane, PolicyContext, Variant};
use crate::process::Process;
use crate::tools::{Input, Tool};

enum Network {
    Loopback,
    Pods(Pods),
    Nodes(Nodes),
    External(Box<ExternalNetwork>),
}

/// A fresh network for one run, so that no connection state carries over from the last.
pub(crate) struct Testbed<'a> {
    pub(crate) bench: &'a Bench,
    /// What the study changes about the variant's proxies.
    pub(crate) overrides: &'static Overrides,
    network: Network,
    link: Option<Link>,
    shape: Shape,
    /// What the link had done when the measurement began.
    link_before: Cell<LinkStats>,
    reserved_ports: RefCell<Vec<Socket>>,
    tap: Option<Tap>,
    /// Whether the server is all of a Service's [`ENDPOINTS`](super::ENDPOINTS).
    has_endpoints: bool,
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
        shape: Option<Shape>,
    ) -> Result<Self> {
        let (network, link) = match (place, shape) {
            (Place::Kubernetes, _) => bail!(NEEDS_A_CLUSTER),
            (Place::Loopback, Some(_)) => bail!("loopback cannot be shaped"),
            (Place::Loopback, None) => (Network::Loopback, None),
            _ if matches!(variant.plane, Plane::Egress(_) | Plane::Waypoint(_)) => {
                let (network, link) = ExternalNetwork::new(shape)?;
                (Network::External(network.into()), link)
            }
            (_, None) if variant.across_nodes => (Network::Nodes(Nodes::new()?), None),
            (_, None) => (Network::Pods(Pods::new()?), None),
            (_, Some(shape)) if variant.across_nodes => {
                let (nodes, link) = Nodes::shaped(shape)?;
                (Network::Nodes(nodes), Some(link))
            }
            (_, Some(shape)) => {
                let (pods, link) = Pods::shaped(shape)?;
                (Network::Pods(pods), Some(link))
            }
        };
        Ok(Self {
            bench,
            overrides: variant.plane.overrides(),
            network,
            link,
            shape: shape.unwrap_or_default(),
            link_before: Cell::default(),
            reserved_ports: RefCell::default(),
            tap: None,
            has_endpoints: matches!(variant.plane, Plane::Waypoint(_)),
            name: name.to_owned(),
            scratch: TempDir::new_in(bench.reaper.scratch())?,
        })
    }

    /// What the link between the two sides does to packets.
    pub(crate) fn shape(&self) -> Shape {
        self.shape
    }

    /// Has the link lose every packet, or be as it was.
    pub(crate) fn set_outage(&self, is_down: bool) -> Result<()> {
        let link = self.link.as_ref().context("this load needs a link")?;
        let loss = if is_down { 1.0 } else { self.shape.loss };
        link.set(Shape { loss, ..self.shape });
        Ok(())
    }

    /// Leaves all that has happened so far out of [`Self::link_shortfall`].
    pub(crate) fn start_measuring(&self) -> Result<()> {
        if let Some(link) = &self.link {
            self.link_before.set(link.stats()?);
        }
        Ok(())
    }

    /// How the link's emulator held traffic back, if it did.
    pub(crate) fn link_shortfall(&self) -> Result<Option<String>> {
        let stats = self.link.as_ref().map(Link::stats).transpose()?;
        Ok(stats.and_then(|stats| stats.since(&self.link_before.get()).shortfall()))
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
        if self.has_endpoints && side == Side::Server {
            return Ok((Ipv4Addr::UNSPECIFIED, usual_port).into());
        }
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

    /// The command for one of the variant's proxies, which by default is `tool`.
    pub(crate) fn proxy_command(&self, tool: Tool) -> Result<Command> {
        let program = self.overrides.program.as_deref().map(Input::Program);
        self.bench.tools.command(program.unwrap_or(tool.into()))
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
