//! A running server, and a bare HTTP client with which to send it anything.

// The two test binaries use different parts.
#![allow(dead_code)]

use std::io::{BufRead, BufReader, Read, Write};
use std::net::{SocketAddr, TcpStream};
use std::path::{Path, PathBuf};
use std::process::{Child, Command, ExitStatus, Output, Stdio};
use std::time::{Duration, Instant};

use rustix::process::{Pid, Signal, kill_process};
use serde_json::Value;
use socket2::{Domain, Socket, Type};
use tempfile::TempDir;

pub(crate) const DEADLINE: Duration = Duration::from_secs(60);
/// A free port on loopback.
pub(crate) const FREE: &str = "127.0.0.1:0";

pub(crate) fn loadgen(args: &[&str]) -> Command {
    let mut command = Command::new(env!("CARGO_BIN_EXE_loadgen"));
    command.args(args).stdin(Stdio::null());
    command
}

/// Runs loadgen in `directory`, expecting the exit status `code`. Returns stdout and stderr.
#[track_caller]
pub(crate) fn run_in(directory: &Path, args: &[&str], code: i32) -> (String, String) {
    let Output {
        status,
        stdout,
        stderr,
    } = loadgen(args).current_dir(directory).output().unwrap();
    let [stdout, stderr] = [stdout, stderr].map(|bytes| String::from_utf8(bytes).unwrap());
    assert_eq!(status.code(), Some(code), "{args:?}: {stderr}");
    (stdout, stderr)
}

/// A result that Fortio wrote.
pub(crate) fn fortio_result(name: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join(format!("../results/tests/golden/{name}.json"))
}

#[track_caller]
pub(crate) fn eventually(mut condition: impl FnMut() -> bool) {
    let start = Instant::now();
    while !condition() {
        assert!(start.elapsed() < DEADLINE, "the condition never held");
        std::thread::sleep(Duration::from_millis(10));
    }
}

/// A server process with an empty working directory. Only the HTTP port is on unless asked for.
pub(crate) struct Server {
    child: Child,
    /// The messages logged during start-up.
    pub(crate) log: Vec<String>,
    directory: TempDir,
}

impl Server {
    pub(crate) fn start(flags: &[&str]) -> Self {
        Self::command("server", flags)
    }

    pub(crate) fn command(name: &str, flags: &[&str]) -> Self {
        Self::with_variables(name, flags, &[])
    }

    pub(crate) fn with_variables(name: &str, flags: &[&str], variables: &[(&str, &str)]) -> Self {
        let directory = TempDir::new().unwrap();
        let off = ["grpc", "tcp", "udp", "redirect"].map(|name| format!("-{name}-port=disabled"));
        let mut command = loadgen(&[name, "-http-port", FREE]);
        command
            .args(off)
            .args(flags)
            .current_dir(&directory)
            .envs(variables.iter().copied())
            .env("CANARY", "in the coal mine");
        command.stdout(Stdio::null()).stderr(Stdio::piped());
        let mut child = command.spawn().unwrap();
        let mut lines = BufReader::new(child.stderr.take().unwrap()).lines();
        let mut server = Self {
            child,
            log: Vec::new(),
            directory,
        };
        while !server
            .log
            .last()
            .is_some_and(|line| line.ends_with("servers started!"))
        {
            let line = lines
                .next()
                .unwrap_or_else(|| panic!("the server ended: {:?}", server.log))
                .unwrap();
            let message = serde_json::from_str::<Value>(&line)
                .ok()
                .and_then(|entry| Some(entry["msg"].as_str()?.to_owned()));
            server.log.push(message.unwrap_or(line));
        }
        std::thread::spawn(move || lines.count());
        server
    }

    pub(crate) fn directory(&self) -> &Path {
        self.directory.path()
    }

    /// The address of the listener whose name contains `name`.
    pub(crate) fn address(&self, name: &str) -> SocketAddr {
        let line = self
            .log
            .iter()
            .find(|line| line.contains("listening") && line.contains(name));
        line.unwrap().rsplit(' ').next().unwrap().parse().unwrap()
    }

    /// The address of the first listener, which is the HTTP port where there is one.
    pub(crate) fn http(&self) -> SocketAddr {
        self.address("")
    }

    /// The token that it logged.
    pub(crate) fn token(&self) -> &str {
        let mut tokens = self
            .log
            .iter()
            .filter_map(|line| line.split_once("use the token "));
        tokens.next().unwrap().1
    }

    /// The link that it logged for a browser.
    pub(crate) fn link(&self) -> &str {
        let mut links = self
            .log
            .iter()
            .filter_map(|line| line.split_once("sign in at "));
        links.next().unwrap().1
    }

    /// How many requests its echo has had.
    pub(crate) fn echoes(&self) -> u64 {
        let metrics = self.get("/debug/metrics");
        let (_, count) = metrics
            .text()
            .rsplit_once("fortio_echo_requests_total ")
            .unwrap();
        count.trim().parse().unwrap()
    }

    pub(crate) fn url(&self, target: &str) -> String {
        format!("http://{}{target}", self.http())
    }

    pub(crate) fn get(&self, target: &str) -> Reply {
        call(connect(self.http()), &format!("GET {target}"), &[], b"")
    }

    pub(crate) fn post(&self, target: &str, headers: &[&str], body: &[u8]) -> Reply {
        call(
            connect(self.http()),
            &format!("POST {target}"),
            headers,
            body,
        )
    }

    pub(crate) fn terminate(&mut self) -> ExitStatus {
        kill_process(Pid::from_child(&self.child), Signal::TERM).unwrap();
        self.child.wait().unwrap()
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}

pub(crate) fn connect(address: SocketAddr) -> TcpStream {
    connect_from(FREE, address)
}

/// Connects from a loopback address that the server takes for another machine's.
pub(crate) fn connect_as_stranger(address: SocketAddr) -> TcpStream {
    connect_from("127.0.0.6:0", address)
}

fn connect_from(source: &str, address: SocketAddr) -> TcpStream {
    let socket = Socket::new(Domain::IPV4, Type::STREAM, None).unwrap();
    socket
        .bind(&source.parse::<SocketAddr>().unwrap().into())
        .unwrap();
    socket.connect(&address.into()).unwrap();
    socket.set_read_timeout(Some(DEADLINE)).unwrap();
    socket.into()
}

#[derive(Debug)]
pub(crate) struct Reply {
    pub(crate) status: u16,
    pub(crate) head: String,
    pub(crate) body: Vec<u8>,
}

impl Reply {
    pub(crate) fn text(&self) -> &str {
        str::from_utf8(&self.body).unwrap()
    }

    pub(crate) fn json(&self) -> Value {
        serde_json::from_slice(&self.body).unwrap()
    }

    pub(crate) fn header(&self, name: &str) -> Option<&str> {
        self.head
            .lines()
            .find_map(|line| line.strip_prefix(name)?.strip_prefix(": "))
    }
}

/// Makes one HTTP/1.1 call. `line` is the method and the target; the host is `localhost` unless
/// `headers` name one.
pub(crate) fn call(
    mut stream: impl Read + Write,
    line: &str,
    headers: &[&str],
    body: &[u8],
) -> Reply {
    let host = Some("Host: localhost")
        .filter(|_| !headers.iter().any(|header| header.starts_with("Host:")));
    let headers: String = headers
        .iter()
        .copied()
        .chain(host)
        .flat_map(|header| [header, "\r\n"])
        .collect();
    let head = format!(
        "{line} HTTP/1.1\r\n{headers}Content-Length: {}\r\n\r\n",
        body.len()
    );
    stream.write_all(&[head.as_bytes(), body].concat()).unwrap();

    let (mut reader, mut head) = (BufReader::new(stream), String::new());
    while !head.ends_with("\r\n\r\n") {
        assert_ne!(
            reader.read_line(&mut head).unwrap(),
            0,
            "closed after {head:?}"
        );
    }
    let mut reply = Reply {
        status: head[9..12].parse().unwrap(),
        head,
        body: Vec::new(),
    };
    if !line.starts_with("HEAD") {
        reply.body = vec![
            0;
            reply
                .header("Content-Length")
                .map_or(0, |length| length.parse().unwrap())
        ];
        reader.read_exact(&mut reply.body).unwrap();
    }
    reply
}
