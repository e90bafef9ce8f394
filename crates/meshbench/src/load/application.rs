//! The server behind the proxies.

use std::fs;
use std::net::SocketAddr;
use std::os::unix::net::UnixStream;
use std::path::PathBuf;

use anyhow::{Context, Result};

use super::settings::Server;
use super::{APPLICATION_PORT, BODY_SIZE, Protocol};
use crate::http;
use crate::place::{Side, Testbed};
use crate::plane::cert_dir;
use crate::process::{Process, TIMEOUT};
use crate::tools::{Input, Tool};

const NAME: &str = "application";
const STATUS_SOCKET: &str = "status.sock";
const MONGOD_FLAGS: &str = "--dbpath . --quiet --nounixsocket --wiredTigerCacheSizeGB 0.25 \
    --tlsMode requireTLS --tlsCertificateKeyFile mongod.pem --tlsAllowConnectionsWithoutCertificates";

impl Server {
    pub(super) fn program(self) -> Input {
        match self {
            Self::Echo => Tool::Loadgen.into(),
            Self::Nginx => Tool::Nginx.into(),
            Self::Mongod => Tool::Mongod.into(),
            Self::Command(command) => command.input(),
        }
    }

    /// Starts the server, and waits until it listens.
    pub(super) fn start(self, testbed: &Testbed, protocol: Protocol) -> Result<Application> {
        let address = testbed.address(Side::Server, APPLICATION_PORT)?;
        let process = self.launch(testbed, protocol, address)?;
        process.wait_until_listening(address.port())?;
        Ok(Application {
            process,
            address,
            counter: (self == Self::Nginx).then(|| Counter(testbed.scratch().join(STATUS_SOCKET))),
        })
    }

    fn launch(self, testbed: &Testbed, protocol: Protocol, address: SocketAddr) -> Result<Process> {
        let mut command = testbed.bench.tools.command(self.program())?;
        match self {
            Self::Command(own) => {
                return testbed.start_command(own, (Side::Server, NAME), address, Vec::new());
            }
            Self::Echo => {
                let [used, unused] = match protocol {
                    Protocol::Grpc => ["grpc", "http"],
                    _ => ["http", "grpc"],
                };
                command.args(["server", &format!("-{used}-port"), &address.to_string()]);
                command.args(
                    [unused, "tcp", "udp", "redirect"].map(|kind| format!("-{kind}-port=disabled")),
                );
                if protocol == Protocol::Tls {
                    let dir = cert_dir(testbed, Side::Server)?;
                    command.arg("-cert").arg(dir.join("cert-chain.pem"));
                    command.arg("-key").arg(dir.join("key.pem"));
                }
            }
            Self::Mongod => {
                let dir = cert_dir(testbed, Side::Server)?;
                let read = |file| fs::read(dir.join(file));
                let pem = [read("cert-chain.pem")?, read("key.pem")?].concat();
                fs::write(testbed.scratch().join("mongod.pem"), pem)?;
                command.args(MONGOD_FLAGS.split_whitespace());
                command.arg("--tlsCAFile").arg(dir.join("root-cert.pem"));
                command.arg(format!("--bind_ip={}", address.ip()));
                command.arg(format!("--port={}", address.port()));
            }
            Self::Nginx => {
                let h2c = protocol == Protocol::H2c;
                let file = if h2c { "nginx-h2c.conf" } else { "nginx.conf" };
                command.args(["-e", "stderr", "-p", ".", "-c"]);
                command.arg(testbed.configure(file, &nginx_config(address, h2c))?);
            }
        }
        testbed.start(Side::Server, NAME, &mut command)
    }
}

pub(super) struct Application {
    pub(super) process: Process,
    pub(super) address: SocketAddr,
    pub(super) counter: Option<Counter>,
}

/// nginx's `stub_status`.
pub(super) struct Counter(PathBuf);

impl Counter {
    /// The requests served so far. Each reading is one of them.
    pub(super) fn read(&self) -> Result<u64> {
        let stream = UnixStream::connect(&self.0).context("cannot reach nginx's counter")?;
        stream.set_read_timeout(Some(TIMEOUT))?;
        let status = http::call(stream, "GET / HTTP/1.0\r\n\r\n")?;
        let status = String::from_utf8_lossy(&status);
        // The third line counts connections accepted, connections handled, and requests.
        let requests = (status.lines().nth(2)).and_then(|line| line.split_whitespace().nth(2));
        (requests.and_then(|count| count.parse().ok()))
            .with_context(|| format!("no request count in {status:?}"))
    }
}

fn nginx_config(address: SocketAddr, h2c: bool) -> String {
    let protocol = if h2c { " http2" } else { "" };
    let body = "x".repeat(BODY_SIZE);
    format!(
        "daemon off;
master_process off;
pid nginx.pid;
error_log stderr error;
events {{ worker_connections 8192; }}
http {{
    access_log off;
    keepalive_requests 1000000000;
    keepalive_timeout 1h;
    client_body_temp_path temp;
    fastcgi_temp_path temp;
    proxy_temp_path temp;
    scgi_temp_path temp;
    uwsgi_temp_path temp;
    server {{
        listen unix:{STATUS_SOCKET};
        stub_status;
    }}
    server {{
        listen {address} backlog=4096{protocol};
        return 200 {body};
    }}
}}
"
    )
}
