//! Port flags, and the sockets that they name.

use std::io::{self, ErrorKind};
use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr, ToSocketAddrs};
use std::os::unix::fs::FileTypeExt;
use std::path::{Path, PathBuf};
use std::str::FromStr;
use std::{fmt, fs};

use socket2::{Domain, Socket, Type};
use tokio::net::{TcpListener, UdpSocket, UnixListener};

use super::stream::Accepted;

/// The kernel lowers this to `net.core.somaxconn`.
const BACKLOG: i32 = 65535;

/// The value of a port flag.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) enum Port {
    Disabled,
    /// `8080` or `:8080`: every interface, IPv4 and IPv6.
    Any(u16),
    /// `127.0.0.1:8080`, `[::1]:8080` or `localhost:8080`.
    Host(String, u16),
    /// Anything with a slash.
    Unix(PathBuf),
}

impl FromStr for Port {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        if text == "disabled" {
            return Ok(Self::Disabled);
        }
        if text.contains('/') {
            return Ok(Self::Unix(text.into()));
        }
        let (host, port) = text.rsplit_once(':').unwrap_or(("", text));
        let port = port
            .parse()
            .map_err(|_| "give a port up to 65535, host:port, a socket's path or `disabled`")?;
        Ok(match host.trim_matches(['[', ']']) {
            "" => Self::Any(port),
            host => Self::Host(host.to_owned(), port),
        })
    }
}

impl fmt::Display for Port {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Disabled => f.write_str("disabled"),
            Self::Any(port) => write!(f, "port {port}"),
            Self::Host(host, port) if host.contains(':') => write!(f, "[{host}]:{port}"),
            Self::Host(host, port) => write!(f, "{host}:{port}"),
            Self::Unix(path) => path.display().fmt(f),
        }
    }
}

/// A listening TCP or Unix socket. A Unix socket's file goes with it.
pub(crate) enum Listener {
    Tcp(TcpListener),
    Unix(UnixListener, PathBuf),
}

impl Listener {
    pub(crate) fn bind(port: &Port) -> io::Result<Self> {
        if let Port::Unix(path) = port {
            remove_abandoned(path)?;
            return Ok(Self::Unix(UnixListener::bind(path)?, path.clone()));
        }
        let socket = bind(port, Type::STREAM)?;
        // Accepted sockets inherit it, which saves a system call for each.
        socket.set_tcp_nodelay(true)?;
        socket.listen(BACKLOG)?;
        TcpListener::from_std(socket.into()).map(Self::Tcp)
    }

    /// The transport and the address, with port 0 resolved.
    pub(crate) fn address(&self) -> io::Result<String> {
        Ok(match self {
            Self::Tcp(listener) => format!("tcp {}", listener.local_addr()?),
            Self::Unix(_, path) => format!("unix {}", path.display()),
        })
    }

    /// The TCP port, with 0 resolved.
    pub(crate) fn port(&self) -> Option<u16> {
        match self {
            Self::Tcp(listener) => Some(listener.local_addr().ok()?.port()),
            Self::Unix(..) => None,
        }
    }

    pub(super) async fn accept(&self) -> io::Result<Accepted> {
        match self {
            Self::Tcp(listener) => listener
                .accept()
                .await
                .map(|(stream, peer)| Accepted::Tcp(stream, peer)),
            Self::Unix(listener, _) => listener
                .accept()
                .await
                .map(|(stream, _)| Accepted::Unix(stream)),
        }
    }
}

impl Drop for Listener {
    fn drop(&mut self) {
        if let Self::Unix(_, path) = self {
            let _ = fs::remove_file(path);
        }
    }
}

pub(crate) fn bind_udp(port: &Port) -> io::Result<UdpSocket> {
    UdpSocket::from_std(bind(port, Type::DGRAM)?.into())
}

fn bind(port: &Port, kind: Type) -> io::Result<Socket> {
    let open = |address: SocketAddr| {
        let socket = Socket::new(Domain::for_address(address), kind, None)?;
        if address.is_ipv6() {
            socket.set_only_v6(false)?;
        }
        // On a UDP socket this would let two servers share a port unnoticed.
        socket.set_reuse_address(kind == Type::STREAM)?;
        socket.set_nonblocking(true)?;
        socket.bind(&address.into())?;
        io::Result::Ok(socket)
    };
    match port {
        Port::Any(port) => {
            open((Ipv6Addr::UNSPECIFIED, *port).into()).or_else(|error| match error.kind() {
                ErrorKind::AddrInUse | ErrorKind::PermissionDenied => Err(error),
                _ => open((Ipv4Addr::UNSPECIFIED, *port).into()),
            })
        }
        Port::Host(host, port) => {
            let ipv4_first = (host.as_str(), *port)
                .to_socket_addrs()?
                .min_by_key(SocketAddr::is_ipv6);
            open(ipv4_first.ok_or(ErrorKind::AddrNotAvailable)?)
        }
        Port::Unix(_) | Port::Disabled => {
            Err(io::Error::new(ErrorKind::InvalidInput, "not a port number"))
        }
    }
}

/// Removes a socket that a killed server left behind, and nothing else.
fn remove_abandoned(path: &Path) -> io::Result<()> {
    let is_socket = fs::symlink_metadata(path).is_ok_and(|file| file.file_type().is_socket());
    let refuses = || {
        std::os::unix::net::UnixStream::connect(path)
            .is_err_and(|e| e.kind() == ErrorKind::ConnectionRefused)
    };
    if is_socket && refuses() {
        fs::remove_file(path)
    } else {
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_form_of_port_parses() {
        assert_eq!("8080".parse(), Ok(Port::Any(8080)));
        assert_eq!(":0".parse(), Ok(Port::Any(0)));
        assert_eq!("[::1]:80".parse(), Ok(Port::Host("::1".into(), 80)));
        assert_eq!("./echo.sock".parse(), Ok(Port::Unix("./echo.sock".into())));
        assert_eq!("disabled".parse(), Ok(Port::Disabled));
        for bad in ["", "65536", "localhost", "host:"] {
            assert!(bad.parse::<Port>().is_err(), "{bad}");
        }
    }
}
