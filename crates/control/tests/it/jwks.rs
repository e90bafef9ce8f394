use std::collections::HashMap;
use std::sync::{Arc, Mutex};
use std::time::{Duration, SystemTime};

use aws_lc_rs::signature::{Ed25519KeyPair, KeyPair};
use base64::Engine;
use base64::prelude::BASE64_URL_SAFE_NO_PAD as BASE64;
use culvert_control::jwks::{FetchError, Fetcher};
use culvert_control::{Health, KeyHealth, Receivers};
use culvert_policy::{Connection, Decision, KeySource, RemoteKeys, Scratch};
use culvert_testkit::certs::TestCa;
use tokio::io::{AsyncBufReadExt, AsyncRead, AsyncWrite, AsyncWriteExt, BufReader};
use tokio::net::TcpListener;
use tokio::sync::watch;
use tokio_rustls::TlsAcceptor;
use tokio_rustls::rustls::ServerConfig;
use tokio_rustls::rustls::crypto::aws_lc_rs::default_provider;
use tokio_rustls::rustls::pki_types::pem::PemObject;
use tokio_rustls::rustls::pki_types::{CertificateDer, PrivateKeyDer};

use crate::Fixture;

const PATIENCE: Duration = Duration::from_secs(60);

/// An issuer on loopback. Paths that have no answer get 503.
#[derive(Clone)]
struct Issuer {
    base: String,
    answers: Arc<Mutex<HashMap<String, String>>>,
}

impl Issuer {
    async fn start(ca: Option<&TestCa>) -> Self {
        let tls = ca.map(|ca| {
            let issued = ca.issue_for_names(&["127.0.0.1"]);
            let chain =
                vec![CertificateDer::from_pem_slice(issued.certificate.as_bytes()).unwrap()];
            let key = PrivateKeyDer::from_pem_slice(issued.key.as_bytes()).unwrap();
            TlsAcceptor::from(Arc::new(
                ServerConfig::builder_with_provider(default_provider().into())
                    .with_safe_default_protocol_versions()
                    .unwrap()
                    .with_no_client_auth()
                    .with_single_cert(chain, key)
                    .unwrap(),
            ))
        });
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let scheme = if tls.is_some() { "https" } else { "http" };
        let issuer = Self {
            base: format!("{scheme}://{}", listener.local_addr().unwrap()),
            answers: Arc::default(),
        };
        let server = issuer.clone();
        tokio::spawn(async move {
            while let Ok((tcp, _)) = listener.accept().await {
                let (server, tls) = (server.clone(), tls.clone());
                tokio::spawn(async move {
                    match tls {
                        Some(tls) => server.answer(tls.accept(tcp).await?).await,
                        None => server.answer(tcp).await,
                    }
                });
            }
        });
        issuer
    }

    /// Answers one request, then waits for the client to hang up. An HTTP/1.0 answer is instead
    /// ended by closing the socket, with no `close_notify`.
    async fn answer(&self, stream: impl AsyncRead + AsyncWrite + Unpin) -> std::io::Result<()> {
        let mut lines = BufReader::new(stream).lines();
        let request = lines.next_line().await?.unwrap_or_default();
        while lines
            .next_line()
            .await?
            .is_some_and(|line| !line.is_empty())
        {}
        let answer = self
            .answers
            .lock()
            .unwrap()
            .get(request.split(' ').nth(1).unwrap_or_default())
            .cloned();
        let answer =
            answer.unwrap_or_else(|| "HTTP/1.1 503 Busy\r\ncontent-length: 0\r\n\r\n".to_owned());
        lines.get_mut().write_all(answer.as_bytes()).await?;
        lines.get_mut().flush().await?;
        if !answer.starts_with("HTTP/1.0") {
            lines.next_line().await?;
        }
        Ok(())
    }

    fn raw(&self, path: &str, answer: String) {
        self.answers.lock().unwrap().insert(path.to_owned(), answer);
    }

    fn serve(&self, path: &str, body: &str) {
        self.raw(
            path,
            format!(
                "HTTP/1.1 200 OK\r\ncontent-length: {}\r\n\r\n{body}",
                body.len()
            ),
        );
    }

    fn redirect(&self, path: &str, to: &str) {
        self.raw(
            path,
            format!("HTTP/1.1 302 Found\r\nlocation: {to}\r\ncontent-length: 0\r\n\r\n"),
        );
    }

    fn uri(&self, path: &str) -> RemoteKeys {
        RemoteKeys {
            source: KeySource::Uri(format!("{}{path}", self.base)),
            timeout: PATIENCE,
            files: Default::default(),
        }
    }
}

fn trusting(ca: &TestCa) -> Fetcher {
    Fetcher::trusting(vec![
        CertificateDer::from_pem_slice(ca.root_pem().as_bytes()).unwrap(),
    ])
    .unwrap()
}

struct Key(Ed25519KeyPair);

impl Key {
    fn new() -> Self {
        Self(Ed25519KeyPair::generate().unwrap())
    }

    fn set(&self) -> String {
        format!(
            r#"{{"keys":[{{"kty":"OKP","crv":"Ed25519","x":"{}"}}]}}"#,
            BASE64.encode(self.0.public_key())
        )
    }

    fn is_accepted(&self, issuer: &Issuer, receivers: &Receivers) -> bool {
        let claims = format!(r#"{{"iss":"{}","sub":"a"}}"#, issuer.base);
        let signed = format!(
            "{}.{}",
            BASE64.encode(r#"{"alg":"EdDSA"}"#),
            BASE64.encode(claims)
        );
        let bearer = format!(
            "Bearer {signed}.{}",
            BASE64.encode(self.0.sign(signed.as_bytes()))
        );
        let request = http::Request::get("/")
            .header("host", "web")
            .header("authorization", bearer);
        let mut head = request.body(()).unwrap().into();
        let connection =
            Connection::new("10.0.0.9".parse().unwrap(), "10.0.0.1:80".parse().unwrap());
        let snapshot = receivers.snapshot.borrow();
        match snapshot
            .policy()
            .check_http(
                &connection,
                &mut head,
                SystemTime::now(),
                &mut Scratch::new(),
            )
            .decision()
        {
            Decision::Allow => true,
            Decision::Unauthenticated => false,
            other => panic!("{other:?}"),
        }
    }
}

/// Waits until `count` has grown by two, so that one whole fetch has happened since the call.
async fn after_a_fetch(health: &mut watch::Receiver<Health>, count: fn(&KeyHealth) -> u64) {
    let total = |health: &Health| health.keys.values().map(count).sum::<u64>();
    let wanted = total(&health.borrow()) + 2;
    tokio::time::timeout(PATIENCE, health.wait_for(|health| total(health) >= wanted))
        .await
        .unwrap()
        .unwrap();
}

#[tokio::test]
async fn keys_are_discovered_rotated_and_kept_through_failures() {
    let (issuer, old, new) = (Issuer::start(None).await, Key::new(), Key::new());
    let mut fixture = Fixture::new();
    fixture.sources.policy.jwks_refresh = Duration::from_millis(20);
    let policy = format!(
        "apiVersion: security.istio.io/v1\nkind: RequestAuthentication\nmetadata: {{name: jwt}}\n\
         spec: {{jwtRules: [issuer: '{}']}}\n",
        issuer.base
    );
    fixture.write("policies/jwt.yaml", &policy);
    let control = fixture.load().unwrap();
    let (mut receivers, mut health) = (control.receivers().unwrap(), control.status().health);
    let accepted =
        |receivers: &Receivers| [&old, &new].map(|key| key.is_accepted(&issuer, receivers));
    assert!(!health.borrow().keys_tried());
    tokio::spawn(control.run());

    after_a_fetch(&mut health, |keys| keys.failed).await;
    assert!(health.borrow().keys_tried());
    assert_eq!(accepted(&receivers), [false, false]);

    issuer.serve(
        "/.well-known/openid-configuration",
        &format!(r#"{{"jwks_uri":"{}/keys"}}"#, issuer.base),
    );
    issuer.serve("/keys", &old.set());
    after_a_fetch(&mut health, |keys| keys.fetched).await;
    assert_eq!(accepted(&receivers), [true, false]);

    receivers.snapshot.mark_unchanged();
    after_a_fetch(&mut health, |keys| keys.fetched).await;
    issuer.serve("/keys", "<html>maintenance</html>");
    after_a_fetch(&mut health, |keys| keys.failed).await;
    assert!(!receivers.snapshot.has_changed().unwrap());

    fixture.write("policies/jwt.yaml", &format!("{policy}# edited\n"));
    tokio::time::timeout(PATIENCE, receivers.snapshot.changed())
        .await
        .unwrap()
        .unwrap();
    assert_eq!(accepted(&receivers), [true, false]);

    issuer.serve("/keys", &new.set());
    after_a_fetch(&mut health, |keys| keys.fetched).await;
    assert_eq!(accepted(&receivers), [false, true]);

    issuer.serve("/keys", r#"{"keys":[]}"#);
    after_a_fetch(&mut health, |keys| keys.failed).await;
    assert_eq!(accepted(&receivers), [false, false]);
    issuer.serve("/keys", &new.set());
    after_a_fetch(&mut health, |keys| keys.fetched).await;
    assert_eq!(accepted(&receivers), [false, true]);
}

#[tokio::test]
async fn https_needs_a_trusted_root_and_never_falls_back_to_http() {
    let ca = TestCa::new();
    let (secure, plain, keys) = (
        Issuer::start(Some(&ca)).await,
        Issuer::start(None).await,
        Key::new().set(),
    );
    secure.serve("/keys", &keys);
    plain.serve("/keys", &keys);
    secure.redirect("/moved", "/keys");
    secure.redirect("/down", &format!("{}/keys", plain.base));
    secure.serve(
        "/.well-known/openid-configuration",
        &format!(r#"{{"jwks_uri":"{}/keys"}}"#, plain.base),
    );

    assert_eq!(
        trusting(&ca).fetch(&secure.uri("/moved")).await.unwrap().1,
        keys
    );
    assert!(matches!(
        trusting(&TestCa::new()).fetch(&secure.uri("/keys")).await,
        Err(FetchError::Connect(_))
    ));
    let discovery = RemoteKeys {
        source: KeySource::Discovery {
            issuer: format!("{}/", secure.base),
        },
        ..secure.uri("")
    };
    for remote in [secure.uri("/down"), discovery] {
        assert!(matches!(
            trusting(&ca).fetch(&remote).await,
            Err(FetchError::Downgrade(_))
        ));
    }
}

#[tokio::test]
async fn a_body_may_end_with_the_connection_if_it_is_whole() {
    let ca = TestCa::new();
    let (issuer, keys) = (Issuer::start(Some(&ca)).await, Key::new().set());
    issuer.raw("/whole", format!("HTTP/1.0 200 OK\r\n\r\n{keys}"));
    issuer.raw(
        "/cut",
        format!("HTTP/1.0 200 OK\r\n\r\n{}", &keys[..keys.len() - 1]),
    );
    assert_eq!(
        trusting(&ca).fetch(&issuer.uri("/whole")).await.unwrap().1,
        keys
    );
    assert!(matches!(
        trusting(&ca).fetch(&issuer.uri("/cut")).await,
        Err(FetchError::Keys(_))
    ));
}

#[tokio::test]
async fn an_issuer_is_found_by_its_hostname() {
    let (mut issuer, keys) = (Issuer::start(None).await, Key::new().set());
    issuer.serve("/keys", &keys);
    issuer.base = issuer.base.replace("127.0.0.1", "localhost");
    let fetched = Fetcher::default().fetch(&issuer.uri("/keys")).await;
    assert_eq!(fetched.unwrap().1, keys);
}

#[tokio::test]
async fn a_fetch_is_bounded() {
    let (issuer, fetcher) = (Issuer::start(None).await, Fetcher::default());
    issuer.serve(
        "/huge",
        &format!("{}{}", Key::new().set(), " ".repeat(1 << 20)),
    );
    issuer.redirect("/loop", "/loop");
    issuer.raw(
        "/stalled",
        "HTTP/1.1 200 OK\r\ncontent-length: 100\r\n\r\n{".to_owned(),
    );

    assert!(matches!(
        fetcher.fetch(&issuer.uri("/huge")).await,
        Err(FetchError::TooLarge)
    ));
    assert!(matches!(
        fetcher.fetch(&issuer.uri("/loop")).await,
        Err(FetchError::Redirects)
    ));
    assert!(
        matches!(fetcher.fetch(&issuer.uri("/absent")).await, Err(FetchError::Status(status)) if status == 503)
    );
    let hurried = RemoteKeys {
        timeout: Duration::from_millis(50),
        ..issuer.uri("/stalled")
    };
    assert!(matches!(
        fetcher.fetch(&hurried).await,
        Err(FetchError::Timeout(_))
    ));
}
