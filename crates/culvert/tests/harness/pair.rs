//! A client's proxy and a server's proxy on loopback, with an explicit forward between them.

use std::fs;
use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use std::path::PathBuf;
use std::process::Command;

use culvert_testkit::certs::TestCa;
use tempfile::TempDir;

use super::proxy::Proxy;
use super::wire::{Application, Wire};
use super::{CLIENT, SERVER};

/// The exposed port, as callers and policies see it.
pub(crate) const PORT: u16 = 8080;

pub(crate) const NO_POLICIES: &str = "# no policies\n";

/// A policy file's text for `policies`, of which there may be none.
pub(crate) fn policy_file(policies: &str) -> &str {
    match policies {
        "" => NO_POLICIES,
        some => some,
    }
}

const COMMON: &str = "version: 1\n";

type Variables<'a> = &'a [(&'a str, &'a str)];

/// A server's proxy, and a listener in the place of its application.
pub(crate) struct Server {
    pub(crate) proxy: Proxy,
    pub(crate) application: Application,
    pub(crate) ca: TestCa,
    dir: TempDir,
    ip: IpAddr,
}

impl Server {
    pub(crate) fn start(policies: &str) -> Self {
        Self::start_with(Ipv4Addr::LOCALHOST.into(), policies, "")
    }

    /// `settings` are further lines for the configuration file.
    pub(crate) fn start_with(ip: IpAddr, policies: &str, settings: &str) -> Self {
        Self::launch(ip, None, policies, settings, &[])
    }

    pub(crate) fn with_variables(policies: &str, variables: Variables<'_>) -> Self {
        Self::launch(Ipv4Addr::LOCALHOST.into(), None, policies, "", variables)
    }

    /// Leads to a real application at `address`, and not to [`Self::application`].
    pub(crate) fn in_front_of(address: SocketAddr, policies: &str) -> Self {
        Self::launch(address.ip(), Some(address), policies, "", &[])
    }

    fn launch(
        ip: IpAddr,
        to: Option<SocketAddr>,
        policies: &str,
        settings: &str,
        variables: Variables<'_>,
    ) -> Self {
        let (dir, ca) = (tempfile::tempdir().unwrap(), TestCa::new());
        ca.write_dir(SERVER, dir.path().join("server"));
        fs::create_dir(dir.path().join("policies")).unwrap();
        fs::write(
            dir.path().join("policies/rules.yaml"),
            policy_file(policies),
        )
        .unwrap();
        let free = SocketAddr::new(ip, 0);
        let admin = SocketAddr::from((Ipv4Addr::LOCALHOST, 0));
        let application = Application::bind(free);
        let config = format!(
            "{COMMON}certDir: server\npolicies: policies\nworkload: {{labels: {{app: httpbin}}}}\n\
             inbound: {{listen: '{free}', ports: [{{port: {PORT}, to: '{}', plaintext: '{free}'}}]}}\n\
             admin: '{admin}'\nmetrics: '{free}'\nreadiness: '{free}'\n{settings}\n",
            to.unwrap_or(application.address())
        );
        let mut command = Proxy::configured(&dir.path().join("server.yaml"), &config);
        let proxy = Proxy::start(command.envs(variables.iter().copied()));
        Self {
            proxy,
            application,
            ca,
            dir,
            ip,
        }
    }

    /// A path in the folder that holds `server/` (certificates) and `policies/rules.yaml`.
    pub(crate) fn path(&self, name: &str) -> PathBuf {
        self.dir.path().join(name)
    }

    /// Replaces the policies, and waits until the new ones are in force.
    pub(crate) fn set_policies(&self, policies: &str) {
        self.proxy
            .reload(|| fs::write(self.path("policies/rules.yaml"), policy_file(policies)).unwrap());
    }

    /// What a CONNECT to the application names.
    pub(crate) fn authority(&self) -> SocketAddr {
        SocketAddr::new(self.ip, PORT)
    }

    /// Calls from outside the mesh.
    pub(crate) fn call_in_plaintext(&self) -> Wire {
        Wire::connect(self.proxy.listener("plaintext"))
    }

    /// Starts a client's proxy for `identity`.
    pub(crate) fn client(&self, identity: &str) -> Proxy {
        let name = identity.replace('/', "-");
        self.ca.write_dir(identity, self.path(&name));
        self.client_with(&name, SERVER, self.proxy.listener("inbound"), "")
    }

    /// Starts a client's proxy for [`CLIENT`], on certificates in `client/`.
    pub(crate) fn client_with_variables(&self, variables: Variables<'_>) -> Proxy {
        self.ca.write_dir(CLIENT, self.path("client"));
        let mut command = self.client_command("client", SERVER, self.proxy.listener("inbound"), "");
        Proxy::start(command.envs(variables.iter().copied()))
    }

    /// Starts a client's proxy on the certificates in `folder`, which expects `identity` at `hbone`.
    pub(crate) fn client_with(
        &self,
        folder: &str,
        identity: &str,
        hbone: SocketAddr,
        settings: &str,
    ) -> Proxy {
        Proxy::start(&mut self.client_command(folder, identity, hbone, settings))
    }

    pub(crate) fn client_command(
        &self,
        folder: &str,
        identity: &str,
        hbone: SocketAddr,
        settings: &str,
    ) -> Command {
        let free = SocketAddr::new(self.ip, 0);
        let config = format!(
            "{COMMON}certDir: {folder}\nmetrics: '{free}'\n{settings}\nforwards:\n\
             - {{listen: '{free}', to: '{}', hbone: '{hbone}', identity: 'spiffe://{identity}'}}\n",
            self.authority()
        );
        Proxy::configured(&self.path(&format!("{folder}.yaml")), &config)
    }

    /// Connects through a client's proxy, and returns the caller's end and the application's.
    #[track_caller]
    pub(crate) fn connect_through(&self, client: &Proxy) -> (Wire, Wire) {
        (call(client), self.application.accept())
    }
}

/// Connects to a client's proxy.
#[track_caller]
pub(crate) fn call(client: &Proxy) -> Wire {
    Wire::connect(client.listener("forward"))
}

/// A server, and a client's proxy for [`CLIENT`].
pub(crate) struct Pair {
    pub(crate) client: Proxy,
    pub(crate) server: Server,
}

impl Pair {
    pub(crate) fn start(policies: &str) -> Self {
        Self::around(Server::start(policies))
    }

    /// Gives both proxies `variables`.
    pub(crate) fn with_variables(policies: &str, variables: Variables<'_>) -> Self {
        let server = Server::with_variables(policies, variables);
        Self {
            client: server.client_with_variables(variables),
            server,
        }
    }

    pub(crate) fn around(server: Server) -> Self {
        Self {
            client: server.client(CLIENT),
            server,
        }
    }

    /// The caller's end and the application's end of a new connection.
    #[track_caller]
    pub(crate) fn connect(&self) -> (Wire, Wire) {
        self.server.connect_through(&self.client)
    }
}
