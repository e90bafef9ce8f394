//! A client and a server on loopback, each either ours or the reference, with a real TCP connection
//! as the application at each end of every flow.

use std::cell::RefCell;
use std::collections::HashMap;
use std::net::SocketAddr;
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use culvert_hbone::{
    ClientTunnel, Pool, RecordLayer, Request, Responder, ServerTunnel, Settings, StreamError,
};
use culvert_net::Io;
use culvert_testkit::certs::{TestCa, id};
use http::{HeaderMap, StatusCode};
use rustls::{ClientConfig, ServerConfig};
use tokio::net::{TcpListener, TcpStream};
use tokio::task::{JoinHandle, LocalSet, spawn_local};
use tokio_util::sync::CancellationToken;

pub(crate) const CLIENT: &str = "cluster.local/ns/test/sa/client";
pub(crate) const SERVER: &str = "cluster.local/ns/test/sa/server";

#[derive(Clone, Copy, Debug)]
pub(crate) enum Peer {
    Ours(RecordLayer),
    /// Ours, which keeps the payload out of the tunnel if the other end does too.
    Shortcut,
    Reference,
}

pub(crate) const NATIVE: Peer = Peer::Ours(RecordLayer::Native);
const RUSTLS: Peer = Peer::Ours(RecordLayer::Rustls);

/// Runs `test` with each record layer in each role, against the reference and against ourselves.
pub(crate) fn with_every_pair(settings: Settings, test: impl AsyncFn(&Link)) {
    use Peer::{Reference, Shortcut};
    for (client, server) in [
        (NATIVE, NATIVE),
        (Shortcut, Shortcut),
        (Shortcut, Reference),
        (RUSTLS, NATIVE),
        (NATIVE, Reference),
        (Reference, NATIVE),
        (RUSTLS, Reference),
        (Reference, RUSTLS),
    ] {
        println!("client {client:?}, server {server:?}");
        run(async { test(&Link::new(client, server, settings.clone()).await).await });
    }
}

/// Runs `test` between two of our own ends, through the tunnel and by the shortcut.
pub(crate) fn with_both_paths(settings: impl Fn() -> Settings, test: impl AsyncFn(&Link)) {
    for peer in [NATIVE, Peer::Shortcut] {
        println!("both {peer:?}");
        run(async { test(&Link::new(peer, peer, settings()).await).await });
    }
}

/// Runs a test to its end, or fails it if it hangs.
pub(crate) fn run(test: impl Future<Output = ()>) {
    let runtime = tokio::runtime::Builder::new_current_thread()
        .enable_all()
        .build()
        .unwrap();
    let bounded = async { tokio::time::timeout(Duration::from_secs(120), test).await };
    LocalSet::new()
        .block_on(&runtime, bounded)
        .expect("the test hung");
}

/// Waits until `condition` holds.
pub(crate) async fn until(condition: impl Fn() -> bool) {
    while !condition() {
        tokio::time::sleep(Duration::from_millis(5)).await;
    }
}

/// The two ends of a TCP connection.
pub(crate) fn socket_pair() -> (TcpStream, TcpStream) {
    let listener = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
    let near = std::net::TcpStream::connect(listener.local_addr().unwrap()).unwrap();
    let [near, far] = [near, listener.accept().unwrap().0].map(|socket| {
        socket.set_nonblocking(true).unwrap();
        socket.set_nodelay(true).unwrap();
        TcpStream::from_std(socket).unwrap()
    });
    (near, far)
}

pub(crate) fn reset(mut socket: TcpStream) {
    socket.reset_on_drop();
}

pub(crate) struct Link {
    pub(crate) ca: TestCa,
    pub(crate) client_config: Arc<ClientConfig>,
    pub(crate) pool: Pool<()>,
    pub(crate) server: Rc<Server>,
    pub(crate) settings: Arc<Settings>,
    reference: Option<h2::client::SendRequest<Bytes>>,
    has_shortcut: bool,
    flows: RefCell<u32>,
}

impl Link {
    pub(crate) async fn new(client: Peer, server: Peer, settings: Settings) -> Self {
        let with_layer = |peer| match peer {
            Peer::Ours(record_layer) => Arc::new(Settings {
                record_layer,
                ..settings.clone()
            }),
            Peer::Shortcut => Arc::new(Settings {
                shortcut: true,
                ..settings.clone()
            }),
            Peer::Reference => Arc::default(),
        };
        let has_shortcut = matches!((client, server), (Peer::Shortcut, Peer::Shortcut));
        let ca = TestCa::new();
        let server = Server::start(
            server,
            ca.credentials(SERVER).server_config(),
            with_layer(server),
        )
        .await;
        let client_config = ca.credentials(CLIENT).client_config(&[id(SERVER)]);
        let reference = match client {
            Peer::Ours(_) | Peer::Shortcut => None,
            Peer::Reference => Some(
                crate::reference::connect(dial(server.address).await, client_config.clone()).await,
            ),
        };
        Self {
            ca,
            client_config,
            pool: Pool::default(),
            server,
            settings: with_layer(client),
            reference,
            has_shortcut,
            flows: RefCell::new(0),
        }
    }

    /// Opens a flow, and returns the client's application and the server's.
    pub(crate) async fn flow(&self) -> (TcpStream, TcpStream) {
        let authority = format!("app:{}", self.flows.replace_with(|count| *count + 1));
        let client = self.open(&authority).await.unwrap();
        let server = self
            .server
            .applications
            .0
            .borrow_mut()
            .remove(&authority)
            .unwrap();
        (client, server)
    }

    /// Sends a CONNECT, and returns the client's application.
    pub(crate) async fn open(&self, authority: &str) -> Result<TcpStream, String> {
        let (application, socket) = socket_pair();
        if let Some(sender) = &self.reference {
            return crate::reference::open(sender, authority, socket)
                .await
                .map(|()| application);
        }

        let baggage = "k8s.namespace.name=test".parse().unwrap();
        let headers = HeaderMap::from_iter([("baggage".parse().unwrap(), baggage)]);
        let request = Request {
            authority: authority.into(),
            headers,
        };
        let connect = || {
            let (address, config, settings) = (
                self.server.address,
                self.client_config.clone(),
                self.settings.clone(),
            );
            async move { ClientTunnel::connect(dial(address).await, config, settings).await }
        };
        let (response, stream) = self
            .pool
            .open(&(), &request, connect)
            .await
            .map_err(|error| error.to_string())?;
        assert_eq!(response.headers, request.headers);
        // A shortcut closes when memory is full, so only the first flow is sure of it.
        if *self.flows.borrow() == 1 {
            assert_eq!(stream.has_shortcut(), self.has_shortcut);
        }
        spawn_local(stream.relay(socket));
        Ok(application)
    }
}

async fn dial(address: SocketAddr) -> TcpStream {
    let socket = TcpStream::connect(address).await.unwrap();
    socket.set_nodelay(true).unwrap();
    socket
}

pub(crate) struct Server {
    pub(crate) address: SocketAddr,
    applications: Applications,
    /// The task of each tunnel accepted, which ends with why the tunnel did.
    pub(crate) tunnels: RefCell<Vec<JoinHandle<String>>>,
    /// Drains the tunnels that are open when it is cancelled.
    pub(crate) drain: RefCell<CancellationToken>,
    /// How each flow of our own server ended.
    pub(crate) outcomes: RefCell<Vec<Result<(), StreamError>>>,
}

impl Server {
    async fn start(peer: Peer, config: Arc<ServerConfig>, settings: Arc<Settings>) -> Rc<Self> {
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let server = Rc::new(Self {
            address: listener.local_addr().unwrap(),
            applications: Applications::default(),
            tunnels: RefCell::default(),
            drain: RefCell::default(),
            outcomes: RefCell::default(),
        });
        let this = server.clone();
        spawn_local(async move {
            while let Ok((socket, _)) = listener.accept().await {
                socket.set_nodelay(true).unwrap();
                let task = this
                    .clone()
                    .serve(peer, socket, config.clone(), settings.clone());
                this.tunnels.borrow_mut().push(spawn_local(task));
            }
        });
        server
    }

    async fn serve(
        self: Rc<Self>,
        peer: Peer,
        socket: TcpStream,
        config: Arc<ServerConfig>,
        settings: Arc<Settings>,
    ) -> String {
        let drain = self.drain.borrow().clone();
        if let Peer::Reference = peer {
            crate::reference::serve(socket, config, self.applications.clone(), drain).await;
            return String::new();
        }
        let on_request =
            |request, responder| drop(spawn_local(self.clone().answer(request, responder)));
        match ServerTunnel::accept(socket, config, settings).await {
            Ok(tunnel) => tunnel
                .serve(on_request, drain.cancelled())
                .await
                .to_string(),
            Err(error) => error.to_string(),
        }
    }

    async fn answer(self: Rc<Self>, request: Request, responder: Responder) {
        let outcome = match self.applications.answer(&request.authority) {
            Answer::Accept(socket) => responder.accept(request.headers).relay(socket).await,
            Answer::Reject(status) => return responder.reject(status),
            Answer::Never => Err(responder.cancelled().await),
        };
        self.outcomes.borrow_mut().push(outcome);
    }

    /// Waits for the first tunnel that is still listed to end, and returns why it did.
    pub(crate) async fn first_tunnel_end(&self) -> String {
        until(|| !self.tunnels.borrow().is_empty()).await;
        let task = self.tunnels.borrow_mut().remove(0);
        task.await.unwrap()
    }
}

/// The server's applications, by the authority that reached them.
#[derive(Clone, Default)]
pub(crate) struct Applications(Rc<RefCell<HashMap<String, TcpStream>>>);

pub(crate) enum Answer {
    Accept(TcpStream),
    Reject(StatusCode),
    Never,
}

impl Applications {
    pub(crate) fn answer(&self, authority: &str) -> Answer {
        match authority {
            "denied:1" => Answer::Reject(StatusCode::UNAUTHORIZED),
            "silent:1" => Answer::Never,
            _ => {
                let (application, socket) = socket_pair();
                self.0.borrow_mut().insert(authority.into(), application);
                Answer::Accept(socket)
            }
        }
    }
}
