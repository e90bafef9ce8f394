//! How tunnels begin, are shared, and end.

use std::cell::{Cell, RefCell};
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use culvert_hbone::{
    ClientTunnel, ErrorCode, Pool, Request, ServerTunnel, Settings, StreamError, TunnelError,
};
use culvert_testkit::certs::{TestCa, id};
use rustls::pki_types::ServerName;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;
use tokio::task::spawn_local;
use tokio_rustls::server::TlsStream;
use tokio_rustls::{TlsAcceptor, TlsConnector};

use crate::flows::{assert_echoes, assert_is_reset};
use crate::link::{CLIENT, Link, NATIVE, Peer, SERVER, run, socket_pair, until, with_every_pair};

const SHORT: Duration = Duration::from_millis(300);
const EMPTY_SETTINGS: [u8; 9] = [0, 0, 0, 4, 0, 0, 0, 0, 0];

#[test]
fn a_burst_shares_dials_and_fills_each_tunnel() {
    run(async {
        let settings = Settings {
            max_outbound_streams: 10,
            ..Settings::default()
        };
        let link = Rc::new(Link::new(NATIVE, NATIVE, settings).await);
        let open = |_| {
            let link = link.clone();
            spawn_local(async move { link.flow().await })
        };
        let mut flows = Vec::new();
        for task in (0..25).map(open).collect::<Vec<_>>() {
            flows.push(task.await.unwrap());
        }
        assert_eq!(link.server.tunnels.borrow().len(), 3);

        // Full tunnels come back into use.
        flows.clear();
        until(|| link.server.outcomes.borrow().len() == 25).await;
        for _ in 0..25 {
            flows.push(link.flow().await);
        }
        assert_eq!(link.server.tunnels.borrow().len(), 3);
    });
}

#[test]
fn a_server_with_a_lower_stream_limit_is_obeyed() {
    run(async {
        let link = Link::new(
            NATIVE,
            NATIVE,
            Settings {
                max_inbound_streams: 2,
                ..Settings::default()
            },
        )
        .await;
        let mut flows = Vec::new();
        for _ in 0..5 {
            flows.push(link.flow().await);
        }
        assert_eq!(link.server.tunnels.borrow().len(), 3);
    });
}

#[test]
fn a_drain_lets_flows_finish_and_moves_new_ones() {
    run(async {
        let link = Link::new(NATIVE, NATIVE, Settings::default()).await;
        let (mut client, mut server) = link.flow().await;
        link.server.drain.take().cancel();
        // This one crosses the GOAWAY.
        let (mut crossing_client, mut crossing_server) = link.flow().await;
        assert_echoes(&mut crossing_client, &mut crossing_server).await;
        assert_echoes(&mut client, &mut server).await;

        let _later = link.flow().await;
        assert_eq!(link.server.tunnels.borrow().len(), 2);
        drop((client, server, crossing_client, crossing_server));
        link.server.first_tunnel_end().await;
        assert!(link.server.outcomes.borrow().iter().all(Result::is_ok));
    });
}

#[test]
fn a_connect_that_a_draining_server_ignores_is_sent_again() {
    run(async {
        let link = Link::new(NATIVE, Peer::Reference, Settings::default()).await;
        let (mut client, mut server) = link.flow().await;
        link.server.drain.take().cancel();
        let (mut crossing_client, mut crossing_server) = link.flow().await;
        assert_echoes(&mut crossing_client, &mut crossing_server).await;
        assert_echoes(&mut client, &mut server).await;
        assert_eq!(link.server.tunnels.borrow().len(), 2);
    });
}

#[test]
fn the_reference_client_understands_a_drain() {
    run(async {
        let link = Link::new(Peer::Reference, NATIVE, Settings::default()).await;
        let (mut client, mut server) = link.flow().await;
        link.server.drain.take().cancel();
        assert_echoes(&mut client, &mut server).await;
        assert_echoes(&mut client, &mut server).await;
        assert!(link.open("app:9").await.is_err());

        drop((client, server));
        link.server.first_tunnel_end().await;
        assert!(matches!(link.server.outcomes.borrow()[..], [Ok(())]));
    });
}

#[test]
fn a_lost_tunnel_resets_its_flows_and_is_replaced() {
    run(async {
        let link = Link::new(NATIVE, NATIVE, Settings::default()).await;
        let (client, server) = link.flow().await;
        link.server.tunnels.borrow()[0].abort();

        // The pool does not know yet, and tries the dead tunnel first.
        let (mut new_client, mut new_server) = link.flow().await;
        assert_echoes(&mut new_client, &mut new_server).await;
        assert_is_reset(client).await;
        assert_is_reset(server).await;
    });
}

#[test]
fn a_flow_opens_however_many_pooled_tunnels_are_dead() {
    run(async {
        let settings = Settings {
            max_outbound_streams: 1,
            ..Settings::default()
        };
        let link = Link::new(NATIVE, NATIVE, settings).await;
        let (peer, has_rebooted) = (link.server.address, Rc::new(Cell::new(false)));
        let dial = || {
            let (config, settings) = (link.client_config.clone(), link.settings.clone());
            let (near, mut far) = socket_pair();
            let (is_old, has_rebooted) = (!has_rebooted.get(), has_rebooted.clone());
            // Like a host that has rebooted, it says nothing until it is sent something.
            spawn_local(async move {
                let mut server = TcpStream::connect(peer).await.unwrap();
                let ((mut from, mut to), (mut back, mut onward)) = (far.split(), server.split());
                let forward = async {
                    let mut bytes = [0; 4096];
                    while let Ok(len @ 1..) = from.read(&mut bytes).await
                        && !(is_old && has_rebooted.get())
                    {
                        onward.write_all(&bytes[..len]).await.unwrap();
                    }
                };
                tokio::select! {
                    () = forward => {}
                    _ = tokio::io::copy(&mut back, &mut to) => {}
                }
            });
            ClientTunnel::connect(near, config, settings)
        };
        let request = Request {
            authority: "app:1".into(),
            ..Request::default()
        };
        let mut streams = Vec::new();
        for _ in 0..6 {
            streams.push(link.pool.open(&(), &request, dial).await.unwrap());
        }
        streams.clear();
        until(|| link.server.outcomes.borrow().len() == 6).await;

        has_rebooted.set(true);
        let _opened = link.pool.open(&(), &request, dial).await.unwrap();
        assert_eq!(link.server.tunnels.borrow().len(), 7);
    });
}

#[test]
fn complete_data_outlives_its_tunnel() {
    run(async {
        let link = Link::new(NATIVE, NATIVE, Settings::default()).await;
        let (mut client, mut server) = link.flow().await;
        client.shutdown().await.unwrap();
        let mut sent = 0;
        while link.settings.limits.memory.held() == 0 {
            server.write_all(&[7; 8192]).await.unwrap();
            sent += 8192;
            tokio::task::yield_now().await;
        }
        drop(server);
        link.server.drain.take().cancel();
        link.server.first_tunnel_end().await;

        assert_eq!(client.read_to_end(&mut Vec::new()).await.unwrap(), sent);
    });
}

#[test]
fn an_idle_tunnel_is_closed() {
    run(async {
        let link = Link::new(
            NATIVE,
            NATIVE,
            Settings {
                idle_timeout: SHORT,
                ..Settings::default()
            },
        )
        .await;
        drop(link.flow().await);
        assert_eq!(
            link.server.first_tunnel_end().await,
            "TLS: the peer closed the connection"
        );
        link.pool.close().await;
    });
}

#[test]
fn pings_keep_a_quiet_tunnel_open() {
    let settings = Settings {
        ping_interval: Duration::from_millis(10),
        ..Settings::default()
    };
    with_every_pair(settings, async |link| {
        let (mut client, mut server) = link.flow().await;
        tokio::time::sleep(Duration::from_millis(100)).await;
        assert_echoes(&mut client, &mut server).await;
    });
}

#[test]
fn an_unanswered_request_times_out_and_cancels_the_servers_work() {
    run(async {
        let link = Link::new(
            NATIVE,
            NATIVE,
            Settings {
                response_timeout: SHORT,
                ..Settings::default()
            },
        )
        .await;
        assert_eq!(
            link.open("silent:1").await.unwrap_err(),
            "the CONNECT request timed out"
        );
        until(|| !link.server.outcomes.borrow().is_empty()).await;
        assert!(matches!(
            link.server.outcomes.borrow()[..],
            [Err(StreamError::Reset(ErrorCode::CANCEL))]
        ));
    });
}

#[test]
fn a_refused_certificate_reaches_the_client_as_an_alert() {
    run(async {
        let mut link = Link::new(NATIVE, NATIVE, Settings::default()).await;
        link.client_config = link
            .ca
            .expired_credentials(CLIENT)
            .client_config(&[id(SERVER)]);
        assert_eq!(
            link.open("app:1").await.unwrap_err(),
            "TLS: the peer sent the alert CertificateExpired"
        );
        assert!(link.server.first_tunnel_end().await.contains("expired"));
    });
}

#[test]
fn each_step_of_a_servers_set_up_has_a_deadline() {
    run(async {
        let ca = TestCa::new();
        let settings = Arc::new(Settings {
            handshake_timeout: SHORT * 5,
            ..Settings::default()
        });
        let accept = |socket| {
            ServerTunnel::accept(
                socket,
                ca.credentials(SERVER).server_config(),
                settings.clone(),
            )
        };

        let (_silent, socket) = socket_pair();
        assert!(matches!(
            accept(socket).await.err(),
            Some(TunnelError::HandshakeTimeout)
        ));

        let (mut plaintext, socket) = socket_pair();
        plaintext.write_all(b"GET").await.unwrap();
        assert_eq!(
            accept(socket).await.err().unwrap().to_string(),
            "TLS: the peer does not speak TLS"
        );

        let (client, socket) = socket_pair();
        let mut config = Arc::unwrap_or_clone(ca.credentials(CLIENT).client_config(&[id(SERVER)]));
        config.enable_sni = true;
        let connect = TlsConnector::from(Arc::new(config))
            .connect(ServerName::try_from("Named.Test").unwrap(), client);
        let (_tls, tunnel) = tokio::join!(connect, accept(socket));
        let tunnel = tunnel.unwrap();
        assert_eq!(tunnel.server_name(), Some("named.test"));
        let end = tunnel
            .serve(|_, _| panic!("no request was sent"), std::future::pending())
            .await;
        assert!(matches!(end, TunnelError::PrefaceTimeout));
    });
}

/// A tunnel to a server that sends only `frames`, and its end of the connection.
async fn scripted(settings: Settings, frames: &[u8]) -> (ClientTunnel, TlsStream<TcpStream>) {
    let (ca, (near, far)) = (TestCa::new(), socket_pair());
    let config = ca.credentials(CLIENT).client_config(&[id(SERVER)]);
    let (tunnel, tls) = tokio::join!(
        ClientTunnel::connect(near, config, Arc::new(settings)),
        TlsAcceptor::from(ca.credentials(SERVER).server_config()).accept(far),
    );
    let mut tls = tls.unwrap();
    tls.write_all(frames).await.unwrap();
    (tunnel.unwrap(), tls)
}

fn request() -> Request {
    Request {
        authority: "app:1".into(),
        ..Request::default()
    }
}

#[test]
fn a_server_that_allows_no_stream_is_dialled_three_times() {
    run(async {
        let servers = Rc::new(RefCell::new(Vec::new()));
        let dial = || {
            let servers = servers.clone();
            async move {
                assert!(servers.borrow().len() < 3);
                let no_streams = [0, 0, 6, 4, 0, 0, 0, 0, 0, 0, 3, 0, 0, 0, 0];
                let (tunnel, tls) = scripted(Settings::default(), &no_streams).await;
                servers.borrow_mut().push(tls);
                // Its settings are then there to be read before anyone opens a stream.
                tokio::time::sleep(SHORT / 10).await;
                Ok(tunnel)
            }
        };
        let opened = Pool::default().open(&(), &request(), dial).await;
        assert!(matches!(opened, Err(StreamError::Refused)), "{opened:?}");
    });
}

#[test]
fn whoever_joins_a_dial_just_before_it_times_out_gets_another() {
    run(async {
        let errors = RefCell::new(vec![
            TunnelError::Disconnected,
            TunnelError::HandshakeTimeout,
        ]);
        let dial = || {
            let error = errors.borrow_mut().pop().unwrap();
            async move { Err(error) }
        };
        let (pool, request) = (Pool::default(), request());
        let open = async || {
            pool.open(&(), &request, dial)
                .await
                .unwrap_err()
                .to_string()
        };
        let (first, second) = tokio::join!(biased; open(), open());
        assert_eq!(first, "the TLS handshake timed out");
        assert_eq!(second, "the peer closed the connection");
    });
}

#[test]
fn what_comes_with_the_answer_is_delivered_before_a_reset() {
    run(async {
        let (tunnel, mut tls) = scripted(Settings::default(), &EMPTY_SETTINGS).await;
        let (client, driver) = tunnel.start();
        spawn_local(driver);
        let (mut application, socket) = socket_pair();
        socket.writable().await.unwrap();
        let answer = async {
            let mut seen = Vec::new();
            while !seen.windows(5).any(|bytes| bytes == b"app:1") {
                tls.read_buf(&mut seen).await.unwrap();
            }
            let ok = [0, 0, 1, 1, 4, 0, 0, 0, 1, 0x88];
            let data = [0, 0, 2, 0, 0, 0, 0, 0, 1, b'n', b'o'];
            let reset = [0, 0, 4, 3, 0, 0, 0, 0, 1, 0, 0, 0, 10];
            let frames = [&ok[..], &data, &reset].concat();
            tls.write_all(&frames).await.unwrap();
        };
        let request = request();
        let (opened, ()) = tokio::join!(client.open(&request), answer);
        opened.unwrap().1.relay(socket).await.unwrap_err();
        assert_eq!(application.read_u16().await.unwrap().to_be_bytes(), *b"no");
        assert_is_reset(application).await;
    });
}

#[test]
fn a_peer_that_goes_silent_is_found_by_pings() {
    run(async {
        let settings = Settings {
            ping_interval: SHORT / 10,
            ping_timeout: SHORT,
            ..Settings::default()
        };
        let (tunnel, _server) = scripted(settings, &EMPTY_SETTINGS).await;
        let (client, driver) = tunnel.start();
        spawn_local(driver);
        let error = client.open(&request()).await.unwrap_err();
        assert_eq!(error.to_string(), "the peer stopped answering pings");
    });
}

#[test]
fn a_tunnel_takes_no_stream_past_its_lifetime() {
    run(async {
        let ca = TestCa::new();
        let (near, far) = socket_pair();
        let (client, server) = tokio::join!(
            ClientTunnel::connect(
                near,
                ca.credentials(CLIENT).client_config(&[id(SERVER)]),
                Arc::default()
            ),
            ServerTunnel::accept(far, ca.credentials(SERVER).server_config(), Arc::default()),
        );
        let ((client, driver), server) = (client.unwrap().start(), server.unwrap());
        server.retire_after(SHORT / 10);
        tokio::join!(
            driver,
            server.serve(|_, _| panic!("no request was sent"), std::future::pending())
        );
        assert!(client.open(&Request::default()).await.is_err());
    });
}
