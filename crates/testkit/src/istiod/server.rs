//! TLS, HTTP/2, gRPC and the token check.

use std::net::IpAddr;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use culvert_istio_api::ca::{
    CREATE_CERTIFICATE, CertificateRequest, CertificateResponse, IMPERSONATED_IDENTITY,
};
use culvert_istio_api::discovery::DELTA_RESOURCES;
use culvert_istio_api::grpc::{self, Deframer};
use h2::RecvStream;
use h2::server::SendResponse;
use http::Request;
use prost_types::value::Kind;
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::mpsc;
use tokio::task::JoinSet;
use tokio_rustls::TlsAcceptor;
use tokio_rustls::rustls::ServerConfig;
use tokio_rustls::rustls::crypto::aws_lc_rs;
use tokio_rustls::rustls::pki_types::PrivateKeyDer;
use tokio_rustls::rustls::pki_types::pem::PemObject;

use super::ca::Signing;
use super::call::{Code, Requests, Responses};
use super::shared::Shared;
use crate::certs::TestCa;

pub(super) fn acceptor(ca: &TestCa, ip: IpAddr) -> TlsAcceptor {
    let issued = ca.issue_for_names(&["localhost", &ip.to_string()]);
    let chain = culvert_identity::certificates(issued.certificate.as_bytes()).expect("PEM");
    let key = PrivateKeyDer::from_pem_slice(issued.key.as_bytes()).expect("PEM");
    let mut config = ServerConfig::builder_with_provider(aws_lc_rs::default_provider().into())
        .with_safe_default_protocol_versions()
        .and_then(|builder| builder.with_no_client_auth().with_single_cert(chain, key))
        .expect("a usable certificate");
    config.alpn_protocols = vec![b"h2".to_vec()];
    Arc::new(config).into()
}

pub(super) async fn run(listener: std::net::TcpListener, shared: Arc<Shared>) {
    listener.set_nonblocking(true).expect("a socket");
    let listener = TcpListener::from_std(listener).expect("a socket");
    while let Ok((tcp, _)) = listener.accept().await {
        let shared = shared.clone();
        tokio::spawn(async move {
            let mut running = shared.running.subscribe();
            tokio::select! {
                biased;
                _ = running.wait_for(|running| !running) => {}
                _ = connection(tcp, &shared) => {}
            }
        });
    }
}

async fn connection(tcp: TcpStream, shared: &Arc<Shared>) -> Option<()> {
    tcp.set_nodelay(true).ok()?;
    let tls = shared.lock().tls.clone();
    match tls {
        Some(tls) => calls(tls.accept(tcp).await.ok()?, shared).await,
        None => calls(tcp, shared).await,
    }
}

async fn calls(io: impl AsyncRead + AsyncWrite + Unpin, shared: &Arc<Shared>) -> Option<()> {
    let mut connection = h2::server::handshake(io).await.ok()?;
    let mut calls = JoinSet::new();
    loop {
        let (request, respond) = connection.accept().await?.ok()?;
        calls.spawn(call(request, respond, shared.clone()));
    }
}

/// gRPC's default, which istiod keeps.
const REQUEST_LIMIT: usize = 4 << 20;

async fn call(request: Request<RecvStream>, respond: SendResponse<Bytes>, shared: Arc<Shared>) {
    let (head, body) = request.into_parts();
    let bearer = shared.change(|state| {
        state.record.calls.push(head.headers.clone());
        format!("Bearer {}", state.token)
    });
    let mut requests = Requests {
        body,
        unread: Bytes::new(),
        deframer: Deframer::new(REQUEST_LIMIT),
    };
    let mut responses = Responses {
        respond,
        body: None,
    };
    let token = head.headers.get("authorization");
    let outcome = match head.uri.path() {
        _ if token.is_none_or(|token| *token != bearer) => Err(Code::Unauthenticated),
        DELTA_RESOURCES => serve_xds(&mut requests, &mut responses, &shared).await,
        CREATE_CERTIFICATE => serve_ca(&mut requests, &mut responses, &shared).await,
        _ => Err(Code::Unimplemented),
    };
    responses.end(outcome.err().unwrap_or(Code::Ok));
}

async fn serve_ca(
    requests: &mut Requests,
    responses: &mut Responses,
    shared: &Shared,
) -> Result<(), Code> {
    let request: CertificateRequest = requests.next().await?;
    let lifetime = Duration::from_secs(request.validity_duration.unsigned_abs());
    let identity = culvert_identity::requested_identity(&request.csr);
    let mut metadata = request.metadata.unwrap_or_default().fields;
    let signing = Signing {
        identity: identity.map_err(|_| Code::InvalidArgument)?,
        impersonated: match metadata
            .remove(IMPERSONATED_IDENTITY)
            .and_then(|it| it.kind)
        {
            Some(Kind::StringValue(identity)) => Some(identity),
            _ => None,
        },
        lifetime,
    };
    shared.change(|state| state.record.signings.push(signing.clone()));
    let _ = shared.signing.subscribe().wait_for(|go| *go).await;
    let cert_chain = shared.lock().ca.sign(&request.csr, signing)?;
    responses.send(grpc::frame(&CertificateResponse { cert_chain }));
    Ok(())
}

async fn serve_xds(
    requests: &mut Requests,
    responses: &mut Responses,
    shared: &Shared,
) -> Result<(), Code> {
    struct Open<'a>(&'a Shared, u64);
    impl Drop for Open<'_> {
        fn drop(&mut self) {
            self.0.change(|state| state.xds.close(self.1));
        }
    }

    let (sender, mut queue) = mpsc::unbounded_channel();
    let open = Open(shared, shared.change(|state| state.xds.open(sender)));
    loop {
        tokio::select! {
            response = queue.recv() => {
                let _ = shared.responding.subscribe().wait_for(|go| *go).await;
                responses.send(response.ok_or(Code::Unavailable)?);
            }
            request = requests.next() => {
                let request = request?;
                shared.change(|state| state.xds.receive(open.1, request, &mut state.record))?;
            }
        }
    }
}
