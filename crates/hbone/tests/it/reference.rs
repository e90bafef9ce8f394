//! An HBONE peer that shares no code with ours: `h2` over `tokio-rustls`, with their defaults.

use std::future::poll_fn;
use std::sync::Arc;

use bytes::Bytes;
use culvert_net::Io;
use h2::client::SendRequest;
use h2::{Reason, RecvStream, SendStream};
use http::{Method, StatusCode};
use rustls::pki_types::ServerName;
use rustls::{ClientConfig, ServerConfig};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;
use tokio::task::spawn_local;
use tokio_rustls::{TlsAcceptor, TlsConnector};
use tokio_util::sync::CancellationToken;

use crate::link::{Answer, Applications};

/// Large enough that h2's own streams do not stall each other.
const CONNECTION_WINDOW: u32 = 1 << 30;

pub(crate) async fn connect(socket: TcpStream, config: Arc<ClientConfig>) -> SendRequest<Bytes> {
    let name = ServerName::try_from("server.test").unwrap();
    let tls = TlsConnector::from(config)
        .connect(name, socket)
        .await
        .unwrap();
    let (sender, connection) = h2::client::Builder::new()
        .initial_connection_window_size(CONNECTION_WINDOW)
        .handshake(tls)
        .await
        .unwrap();
    spawn_local(connection);
    sender
}

pub(crate) async fn open(
    sender: &SendRequest<Bytes>,
    authority: &str,
    socket: TcpStream,
) -> Result<(), String> {
    let request = http::Request::builder()
        .method(Method::CONNECT)
        .uri(authority);
    let request = request
        .header("baggage", "k8s.namespace.name=test")
        .body(())
        .unwrap();
    let mut sender = sender
        .clone()
        .ready()
        .await
        .map_err(|error| error.to_string())?;
    let (response, send) = sender
        .send_request(request, false)
        .map_err(|error| error.to_string())?;
    let response = response.await.map_err(|error| error.to_string())?;
    if response.status() != StatusCode::OK {
        return Err(format!(
            "the peer answered {}; its log says why",
            response.status()
        ));
    }
    assert_eq!(response.headers()["baggage"], "k8s.namespace.name=test");
    spawn_local(relay(socket, send, response.into_body()));
    Ok(())
}

pub(crate) async fn serve(
    socket: TcpStream,
    config: Arc<ServerConfig>,
    applications: Applications,
    drain: CancellationToken,
) {
    // Unlike ours, this server sends session tickets.
    let mut config = ServerConfig::clone(&config);
    config.send_tls13_tickets = 2;
    config.session_storage = rustls::server::ServerSessionMemoryCache::new(4);

    let Ok(tls) = TlsAcceptor::from(Arc::new(config)).accept(socket).await else {
        return;
    };
    let mut connection = h2::server::Builder::new()
        .initial_connection_window_size(CONNECTION_WINDOW)
        .header_table_size(0)
        .handshake::<_, Bytes>(tls)
        .await
        .unwrap();
    while let Some(Some(Ok((request, mut respond)))) =
        drain.run_until_cancelled(connection.accept()).await
    {
        assert_eq!(request.method(), Method::CONNECT);
        let response = http::Response::builder().header("baggage", &request.headers()["baggage"]);
        match applications.answer(request.uri().authority().unwrap().as_str()) {
            Answer::Accept(socket) => {
                let send = respond
                    .send_response(response.body(()).unwrap(), false)
                    .unwrap();
                spawn_local(relay(socket, send, request.into_body()));
            }
            Answer::Reject(status) => {
                respond
                    .send_response(response.status(status).body(()).unwrap(), true)
                    .unwrap();
            }
            Answer::Never => {
                spawn_local(async move { poll_fn(|cx| respond.poll_reset(cx)).await });
            }
        }
    }
    if drain.is_cancelled() {
        // As ztunnel drains: requests that cross the GOAWAY are received, and never looked at.
        connection.graceful_shutdown();
        let _ = poll_fn(|cx| connection.poll_closed(cx)).await;
    }
}

async fn relay(mut socket: TcpStream, mut send: SendStream<Bytes>, mut receive: RecvStream) {
    let (mut reader, mut writer) = socket.split();
    let up = async {
        let mut buffer = vec![0; 100_000];
        loop {
            let len = reader.read(&mut buffer).await.map_err(drop)?;
            let mut bytes = Bytes::copy_from_slice(&buffer[..len]);
            if bytes.is_empty() {
                return send.send_data(bytes, true).map_err(drop);
            }
            while !bytes.is_empty() {
                send.reserve_capacity(bytes.len());
                let room = poll_fn(|cx| send.poll_capacity(cx))
                    .await
                    .ok_or(())?
                    .map_err(drop)?;
                send.send_data(bytes.split_to(room.min(bytes.len())), false)
                    .map_err(drop)?;
            }
        }
    };
    let down = async {
        while let Some(bytes) = receive.data().await.transpose().map_err(drop)? {
            writer.write_all(&bytes).await.map_err(drop)?;
            receive
                .flow_control()
                .release_capacity(bytes.len())
                .map_err(drop)?;
        }
        writer.shutdown().await.map_err(drop)
    };
    if tokio::try_join!(up, down).is_err() {
        send.send_reset(Reason::CONNECT_ERROR);
        socket.reset_on_drop();
    }
}
