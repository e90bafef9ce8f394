//! What the first streams of a new tunnel are told.

use std::cell::Cell;
use std::sync::{Arc, mpsc};
use std::time::Duration;

use culvert_hbone::{ClientTunnel, RecordLayer, Request, Settings};
use culvert_testkit::certs::{TestCa, id};
use rustls::ServerConnection;
use tokio::net::TcpStream;
use tokio::task::spawn_local;

use crate::link::{CLIENT, Link, NATIVE, SERVER, run, socket_pair};

fn request() -> Request {
    Request {
        authority: "app:1".into(),
        headers: Default::default(),
    }
}

#[test]
fn an_alert_is_reported_although_a_reset_follows_it() {
    for record_layer in [RecordLayer::Native, RecordLayer::Rustls] {
        run(async {
            let (ca, (near, far)) = (TestCa::new(), socket_pair());
            let mut server = ServerConnection::new(ca.credentials(SERVER).server_config()).unwrap();
            let (mut far, (dropped, wait)) = (far.into_std().unwrap(), mpsc::channel());
            std::thread::spawn(move || {
                far.set_nonblocking(false).unwrap();
                server.complete_io(&mut far).unwrap_err();
                let socket = socket2::Socket::from(far);
                socket.set_linger(Some(Duration::ZERO)).unwrap();
                drop(socket);
                dropped.send(()).unwrap();
            });
            let config = ca.expired_credentials(CLIENT).client_config(&[id(SERVER)]);
            let settings = Arc::new(Settings {
                record_layer,
                ..Settings::default()
            });
            let tunnel = ClientTunnel::connect(near, config, settings).await.unwrap();
            // Blocking keeps the runtime from seeing the alert before the first write.
            wait.recv().unwrap();
            let (client, driver) = tunnel.start();
            spawn_local(driver);
            let error = client.open(&request()).await.err().unwrap().to_string();
            assert_eq!(error, "TLS: the peer sent the alert CertificateExpired");
        });
    }
}

#[test]
fn a_tunnel_that_is_out_of_use_from_its_start_fails_no_stream() {
    let retire: fn(&ClientTunnel) = |tunnel| tunnel.retire_after(Duration::ZERO);
    for (first, wanted_dials) in [(retire, 1), (ClientTunnel::drain, 2)] {
        run(async {
            let link = Link::new(NATIVE, NATIVE, Settings::default()).await;
            let dials = Cell::new(0);
            let dial = || {
                let is_first = dials.replace(dials.get() + 1) == 0;
                let (config, settings) = (link.client_config.clone(), link.settings.clone());
                let socket = TcpStream::connect(link.server.address);
                async move {
                    let tunnel = ClientTunnel::connect(socket.await?, config, settings).await?;
                    if is_first {
                        first(&tunnel);
                    }
                    Ok(tunnel)
                }
            };
            let _opened = link.pool.open(&(), &request(), dial).await.unwrap();
            assert_eq!(dials.get(), wanted_dials);
        });
    }
}
