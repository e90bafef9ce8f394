//! The servers: HTTP, gRPC, TCP and UDP echo, the redirector, the proxies and the report server.

mod caller;
mod control;
mod data_dir;
mod debug;
mod echo;
mod echo_params;
mod fanout;
mod flags;
mod grpc;
mod guard;
mod http;
mod index;
mod net;
mod routes;
mod scrape;
mod sockets;
mod token;
mod upstream;
mod url;

use std::sync::Arc;

use anyhow::{Context, ensure};
use tokio_rustls::TlsAcceptor;

use self::control::Runs;
use self::data_dir::DataDir;
use self::fanout::FanoutHandler;
pub(crate) use self::flags::ServerFlags;
use self::grpc::GrpcServer;
use self::guard::Guard;
use self::http::{Handler, HttpServer};
pub(crate) use self::net::Port;
use self::net::{Listener, Stream, Workers};
use self::routes::{Redirector, Routes};
pub(crate) use self::scrape::serve_metrics;
pub(crate) use self::sockets::connect;
use self::token::Token;
use crate::cli::{Command, Fatal, Flags};
use crate::log::{self, Level};
use crate::tls;

/// Runs the servers of `command` until a signal stops them.
pub(crate) fn run(command: Command, flags: &Flags, args: &[String]) -> Result<(), Fatal> {
    if let Some(word) = args.first() {
        return Err(Fatal::usage(format!(
            "unexpected argument {word:?}; a server takes only flags, such as -http-port 8080"
        )));
    }
    if command == Command::Proxies
        && flags.server.tcp_proxies.is_empty()
        && flags.server.fanouts.is_empty()
    {
        return Err(Fatal::usage("`proxies` needs at least one -P or -M"));
    }
    let runtime = tokio::runtime::Builder::new_current_thread()
        .enable_all()
        .build()
        .context("cannot start the servers")?;
    let outcome = runtime.block_on(serve(command, flags));
    runtime.shutdown_background();
    Ok(outcome?)
}

async fn serve(command: Command, flags: &Flags) -> anyhow::Result<()> {
    let told_to_stop = crate::process::told_to_stop()?;
    crate::process::raise_descriptor_limit();
    let cores = std::thread::available_parallelism().map_or(1, usize::from);
    let threads = usize::try_from(flags.load.gomaxprocs)
        .ok()
        .filter(|count| (1..cores).contains(count));
    let mut servers = Servers {
        flags,
        workers: Workers::start(threads.unwrap_or(cores))
            .context("cannot start the server's threads")?,
        runs: Arc::default(),
        listening: 0,
    };
    match command {
        Command::Server => servers.everything()?,
        Command::Report => servers.report()?,
        Command::TcpEcho => servers.tcp_echo()?,
        Command::UdpEcho => servers.udp_echo()?,
        Command::Redirect => servers.redirector()?,
        _ => {}
    }
    servers.proxies()?;
    ensure!(
        servers.listening > 0,
        "nothing to serve: every port is disabled or taken"
    );
    log!(Info, "All fortio {} servers started!", crate::VERSION);
    told_to_stop.await;
    servers.runs.finish().await;
    Ok(())
}

/// Starts servers, and counts them.
struct Servers<'a> {
    flags: &'a Flags,
    workers: Workers,
    runs: Arc<Runs>,
    listening: usize,
}

impl Servers<'_> {
    fn everything(&mut self) -> anyhow::Result<()> {
        let Flags {
            server, tls, grpc, ..
        } = self.flags;
        let acceptor = |alpn| anyhow::Ok(tls::server(tls, alpn)?.map(TlsAcceptor::from));
        let (http_tls, grpc_tls) = (acceptor(&[b"h2", b"http/1.1"])?, acceptor(&[b"h2"])?);

        let name = if http_tls.is_some() {
            "https-echo"
        } else {
            "http-echo"
        };
        let token = Token::new()?;
        let secret = token.to_announce().filter(|_| !server.allow_remote);
        let scheme = if http_tls.is_some() { "https" } else { "http" };
        let guard = Arc::new(Guard::new(server.allow_remote, &server.base_url, token));
        let routes = Routes::new(
            self.flags,
            self.workers.clone(),
            Arc::clone(&guard),
            Arc::clone(&self.runs),
        );
        let http = HttpServer::new(routes, http_tls, server.server_idle_timeout);
        if let Some(listener) = Self::bind("-http-port", &server.http_port)? {
            let port = listener.port();
            guard.set_port(port.unwrap_or_default());
            self.accept(name, listener, move |stream| {
                Arc::clone(&http).serve(stream)
            })?;
            if let Some(secret) = secret {
                announce_token(&secret, server, scheme, port);
            }
        }

        let service = GrpcServer::new(&grpc.healthservice, server.grpc_max_streams, grpc_tls);
        let name = format!("grpc '{}'", service.name());
        tolerate(
            self.listen(&name, "-grpc-port", &server.grpc_port, move |stream| {
                Arc::clone(&service).serve(stream)
            }),
        );
        tolerate(self.tcp_echo());
        tolerate(self.udp_echo());
        tolerate(self.redirector());
        tolerate(self.listen(
            "discard",
            "-discard-port",
            &server.discard_port,
            sockets::discard,
        ));
        Ok(())
    }

    fn report(&mut self) -> anyhow::Result<()> {
        let directory = &self.flags.output.data_dir;
        std::fs::read_dir(directory)
            .with_context(|| format!("cannot list -data-dir {directory}"))?;
        self.http(
            "report",
            "-http-port",
            &self.flags.server.http_port,
            DataDir::new(self.flags, "/", false),
        )?;
        tolerate(self.redirector());
        Ok(())
    }

    fn tcp_echo(&mut self) -> anyhow::Result<()> {
        self.listen(
            "tcp-echo",
            "-tcp-port",
            &self.flags.server.tcp_port,
            sockets::echo_tcp,
        )
    }

    fn udp_echo(&mut self) -> anyhow::Result<()> {
        let port = &self.flags.server.udp_port;
        if *port != Port::Disabled {
            let socket = net::bind_udp(port).with_context(|| cannot_listen("-udp-port", port))?;
            self.announce("udp-echo", &format!("udp {}", socket.local_addr()?));
            tokio::spawn(sockets::echo_udp(socket));
        }
        Ok(())
    }

    fn redirector(&mut self) -> anyhow::Result<()> {
        self.http(
            "https redirector",
            "-redirect-port",
            &self.flags.server.redirect_port,
            Redirector,
        )
    }

    fn proxies(&mut self) -> anyhow::Result<()> {
        for proxy in &self.flags.server.tcp_proxies {
            let relay = proxy.clone();
            tolerate(self.listen("proxy", "-P", &proxy.port, move |stream| {
                relay.clone().relay(stream)
            }));
        }
        for fanout in &self.flags.server.fanouts {
            let handler = FanoutHandler::new(fanout, self.flags)?;
            tolerate(self.http("multi", "-M", &fanout.port, handler));
        }
        Ok(())
    }

    fn http(
        &mut self,
        name: &str,
        flag: &str,
        port: &Port,
        handler: impl Handler,
    ) -> anyhow::Result<()> {
        let server = HttpServer::new(handler, None, self.flags.server.server_idle_timeout);
        self.listen(name, flag, port, move |stream| {
            Arc::clone(&server).serve(stream)
        })
    }

    fn listen<F>(
        &mut self,
        name: &str,
        flag: &str,
        port: &Port,
        serve: impl Fn(Stream) -> F + Clone + Send + 'static,
    ) -> anyhow::Result<()>
    where
        F: Future<Output = ()> + Send,
    {
        match Self::bind(flag, port)? {
            Some(listener) => self.accept(name, listener, serve),
            None => Ok(()),
        }
    }

    fn bind(flag: &str, port: &Port) -> anyhow::Result<Option<Listener>> {
        let listener = (*port != Port::Disabled).then(|| Listener::bind(port));
        listener
            .transpose()
            .with_context(|| cannot_listen(flag, port))
    }

    fn accept<F>(
        &mut self,
        name: &str,
        listener: Listener,
        serve: impl Fn(Stream) -> F + Clone + Send + 'static,
    ) -> anyhow::Result<()>
    where
        F: Future<Output = ()> + Send,
    {
        self.announce(name, &listener.address()?);
        self.workers.accept(listener, serve);
        Ok(())
    }

    /// Logged in Fortio's words and at every level, because scripts read the port from it.
    fn announce(&mut self, name: &str, address: &str) {
        self.listening += 1;
        log::write(
            Level::Info,
            format_args!(
                "Fortio {} {name} server listening on {address}",
                crate::VERSION
            ),
            &[],
        );
    }
}

/// Logged at every level. The link gives the token as a password and not as a cookie, which a
/// browser would also send to every other port of the host.
fn announce_token(secret: &str, flags: &ServerFlags, scheme: &str, port: Option<u16>) {
    let say = |text: String| log::write(Level::Info, format_args!("{text}"), &[]);
    say(format!(
        "To start load through a proxy, a port-forward or the network, use the token {secret}"
    ));
    let Some(port) = port.filter(|_| !flags.ui_path.is_empty()) else {
        return;
    };
    let host = match &flags.http_port {
        Port::Host(host, _) if !["0.0.0.0", "::", "127.0.0.1"].contains(&&**host) => host,
        _ => "localhost",
    };
    let address = Port::Host(host.to_owned(), port);
    let form = format!("/{}/", flags.ui_path.trim_matches('/')).replace("//", "/");
    say(format!(
        "In a browser, sign in at {scheme}://me:{secret}@{address}{form}?signin=on"
    ));
}

/// As in Fortio, a taken port other than the HTTP one is only logged: scripts start a second server
/// on a machine by changing that one port.
fn tolerate(outcome: anyhow::Result<()>) {
    if let Err(error) = outcome {
        log!(Critical, "{error:#}");
    }
}

fn cannot_listen(flag: &str, port: &Port) -> String {
    format!("cannot listen on {port} (choose another with {flag})")
}
