use std::sync::Arc;
use std::time::{Duration, SystemTime};

use culvert_control::ca_service::{CaService, ServeError};
use culvert_identity::{Ca, Credentials, Validity};
use culvert_istio_api::ca::{CREATE_CERTIFICATE, CertificateRequest, CertificateResponse};
use http_body_util::{BodyExt, Full};
use hyper::body::Bytes;
use hyper_util::rt::{TokioExecutor, TokioIo};
use prost::Message;
use tokio::net::TcpStream;
use tokio_rustls::TlsConnector;
use tokio_rustls::rustls::crypto::aws_lc_rs::default_provider;
use tokio_rustls::rustls::pki_types::CertificateDer;
use tokio_rustls::rustls::pki_types::pem::PemObject;
use tokio_rustls::rustls::{ClientConfig, RootCertStore};

const ID: &str = "spiffe://cluster.local/ns/shop/sa/web";
const HOUR: Duration = Duration::from_secs(3600);

fn new_ca() -> Ca {
    Ca::generate(Validity::starting_now(HOUR)).unwrap()
}

/// Makes one gRPC call to a new service, trusting only its root. An error is the `grpc-status`.
async fn call(path: &str, csr: String) -> Result<Vec<String>, String> {
    let ca = new_ca();
    let mut roots = RootCertStore::empty();
    roots
        .add(CertificateDer::from_pem_slice(ca.root_pem().as_bytes()).unwrap())
        .unwrap();
    let service = CaService::bind(ca, "127.0.0.1:0".parse().unwrap())
        .await
        .unwrap();
    let tcp = TcpStream::connect(service.address()).await.unwrap();
    tokio::spawn(service.run());

    let config = ClientConfig::builder_with_provider(default_provider().into())
        .with_safe_default_protocol_versions()
        .unwrap()
        .with_root_certificates(roots)
        .with_no_client_auth();
    let tls = TlsConnector::from(Arc::new(config))
        .connect("localhost".try_into().unwrap(), tcp)
        .await
        .unwrap();
    let (mut sender, connection) =
        hyper::client::conn::http2::handshake(TokioExecutor::new(), TokioIo::new(tls))
            .await
            .unwrap();
    tokio::spawn(connection);

    let message = CertificateRequest {
        csr,
        validity_duration: 3600,
        metadata: None,
    }
    .encode_to_vec();
    let frame = [&[0][..], &(message.len() as u32).to_be_bytes(), &message].concat();
    let request = http::Request::post(format!("https://localhost{path}"))
        .header("content-type", "application/grpc");
    let response = sender
        .send_request(request.body(Full::new(Bytes::from(frame))).unwrap())
        .await
        .unwrap();
    if let Some(status) = response.headers().get("grpc-status") {
        return Err(status.to_str().unwrap().to_owned());
    }
    let body = response.collect().await.unwrap().to_bytes();
    Ok(CertificateResponse::decode(&body[5..]).unwrap().cert_chain)
}

fn request_for(key: &rcgen::KeyPair, uri: &str) -> String {
    let mut params = rcgen::CertificateParams::default();
    params.subject_alt_names = vec![rcgen::SanType::URI(uri.try_into().unwrap())];
    params.serialize_request(key).unwrap().pem().unwrap()
}

#[tokio::test]
async fn signs_a_request_for_the_lifetime_asked() {
    let key = rcgen::KeyPair::generate().unwrap();
    let chain = call(CREATE_CERTIFICATE, request_for(&key, ID))
        .await
        .unwrap();
    let [leaf, root] = &chain[..] else {
        panic!("{chain:?}")
    };
    let credentials = Credentials::from_pem(
        leaf.as_bytes(),
        key.serialize_pem().as_bytes(),
        root.as_bytes(),
    )
    .unwrap();
    assert_eq!(credentials.id().as_str(), ID);
    let now = SystemTime::now();
    assert!(
        credentials.validity().contains(now + HOUR / 2)
            && !credentials.validity().contains(now + HOUR * 2)
    );
}

#[tokio::test]
async fn refuses_bad_requests_and_other_methods() {
    let key = rcgen::KeyPair::generate().unwrap();
    assert_eq!(
        call(CREATE_CERTIFICATE, "not PEM".into()).await,
        Err("3".into())
    );
    assert_eq!(
        call(CREATE_CERTIFICATE, request_for(&key, "https://example.com")).await,
        Err("3".into())
    );
    assert_eq!(
        call("/other.Service/Method", request_for(&key, ID)).await,
        Err("12".into())
    );
}

#[tokio::test]
async fn listens_on_loopback_only() {
    let outcome = CaService::bind(new_ca(), "0.0.0.0:0".parse().unwrap()).await;
    assert!(matches!(outcome, Err(ServeError::NotLoopback(_))));
}
