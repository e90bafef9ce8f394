//! A TLS 1.3 handshake that is the same every time, and does no public-key arithmetic.
//!
//! Any number of connections can then hold the same keys, and be given the very same records.

use std::net::Ipv4Addr;
use std::sync::{Arc, LazyLock, Mutex};

use culvert_proto::Role;
use culvert_proto::tls::{self, RecordLayer, Records};
use rustls::client::Resumption;
use rustls::client::danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier};
use rustls::crypto::aws_lc_rs::cipher_suite::{TLS13_AES_128_GCM_SHA256, TLS13_AES_256_GCM_SHA384};
use rustls::crypto::{
    ActiveKeyExchange, CryptoProvider, GetRandomFailed, SecureRandom, SharedSecret,
    SupportedKxGroup,
};
use rustls::pki_types::{CertificateDer, ServerName, UnixTime};
use rustls::sign::{CertifiedKey, Signer, SigningKey, SingleCertAndKey};
use rustls::{
    ClientConfig, ClientConnection, Connection, DigitallySignedStruct, Error, KeyLog, NamedGroup,
    ServerConfig, ServerConnection, SignatureAlgorithm, SignatureScheme, SupportedCipherSuite,
};

/// With AES-128 and with AES-256.
pub(super) static HANDSHAKES: LazyLock<[Handshake; 2]> =
    LazyLock::new(|| [TLS13_AES_128_GCM_SHA256, TLS13_AES_256_GCM_SHA384].map(Handshake::record));

pub(super) struct Handshake {
    client: Arc<ClientConfig>,
    server: Arc<ServerConfig>,
    to_client: Inflow,
    to_server: Inflow,
}

/// What one side receives.
#[derive(Default)]
pub(super) struct Inflow {
    flights: Vec<u8>,
    /// The first traffic secret.
    pub(super) secret: Vec<u8>,
}

impl Handshake {
    fn record(suite: SupportedCipherSuite) -> Self {
        let provider = Arc::new(CryptoProvider {
            cipher_suites: vec![suite],
            kx_groups: vec![&Constant],
            secure_random: &Constant,
            ..rustls::crypto::aws_lc_rs::default_provider()
        });
        let mut client = ClientConfig::builder_with_provider(provider.clone())
            .with_protocol_versions(&[&rustls::version::TLS13])
            .unwrap()
            .dangerous()
            .with_custom_certificate_verifier(Arc::new(Constant))
            .with_no_client_auth();
        client.resumption = Resumption::disabled();
        client.enable_secret_extraction = true;
        let key = CertifiedKey::new(vec![vec![0].into()], Arc::new(Constant));
        let mut server = ServerConfig::builder_with_provider(provider)
            .with_protocol_versions(&[&rustls::version::TLS13])
            .unwrap()
            .with_no_client_auth()
            .with_cert_resolver(Arc::new(SingleCertAndKey::from(key)));
        server.send_tls13_tickets = 0;
        server.enable_secret_extraction = true;

        let secrets = Arc::new(Secrets::default());
        let mut logged = server.clone();
        logged.key_log = secrets.clone();
        let mut this = Self {
            client: client.into(),
            server: server.into(),
            to_client: Inflow::default(),
            to_server: Inflow::default(),
        };
        let mut client = this.start(Role::Client);
        let mut server = ServerConnection::new(logged.into()).unwrap().into();
        while client.is_handshaking() || client.wants_write() {
            this.to_server
                .flights
                .extend(pass(&mut client, &mut server));
            this.to_client
                .flights
                .extend(pass(&mut server, &mut client));
        }
        [this.to_server.secret, this.to_client.secret] = secrets.0.lock().unwrap().clone();
        this
    }

    pub(super) fn inflow(&self, role: Role) -> &Inflow {
        match role {
            Role::Client => &self.to_client,
            Role::Server => &self.to_server,
        }
    }

    /// One of our record layers, after the handshake.
    pub(super) fn ours(&self, role: Role, layer: RecordLayer, records_per_key: u64) -> Records {
        let mut connection = match role {
            Role::Client => tls::Handshake::client(self.client.clone()).unwrap(),
            Role::Server => tls::Handshake::server(self.server.clone()).unwrap(),
        };
        connection.read(&self.inflow(role).flights).unwrap();
        connection.take_outgoing();
        connection.finish(layer, records_per_key).unwrap()
    }

    /// rustls's ordinary connection, after the handshake.
    pub(super) fn rustls(&self, role: Role) -> Connection {
        let mut connection = self.start(role);
        receive(&mut connection, &self.inflow(role).flights);
        assert!(!connection.is_handshaking());
        connection
    }

    fn start(&self, role: Role) -> Connection {
        match role {
            Role::Client => {
                let name = Ipv4Addr::UNSPECIFIED.into();
                ClientConnection::new(self.client.clone(), name).map(Connection::from)
            }
            Role::Server => ServerConnection::new(self.server.clone()).map(Connection::from),
        }
        .unwrap()
    }
}

fn pass(from: &mut Connection, to: &mut Connection) -> Vec<u8> {
    let mut flight = Vec::new();
    while from.wants_write() {
        from.write_tls(&mut flight).unwrap();
    }
    receive(to, &flight);
    flight
}

fn receive(connection: &mut Connection, mut flights: &[u8]) {
    while !flights.is_empty() {
        connection.read_tls(&mut flights).unwrap();
        connection.process_new_packets().unwrap();
    }
}

/// The client's first traffic secret, and the server's.
#[derive(Debug, Default)]
struct Secrets(Mutex<[Vec<u8>; 2]>);

impl KeyLog for Secrets {
    fn log(&self, label: &str, _: &[u8], secret: &[u8]) {
        let labels = ["CLIENT_TRAFFIC_SECRET_0", "SERVER_TRAFFIC_SECRET_0"];
        if let Some(side) = labels.iter().position(|it| *it == label) {
            self.0.lock().unwrap()[side] = secret.to_vec();
        }
    }
}

/// Stands in for randomness, key exchange, signing and verifying.
#[derive(Debug)]
struct Constant;

impl SecureRandom for Constant {
    fn fill(&self, bytes: &mut [u8]) -> Result<(), GetRandomFailed> {
        bytes.fill(1);
        Ok(())
    }
}

impl SupportedKxGroup for Constant {
    fn start(&self) -> Result<Box<dyn ActiveKeyExchange>, Error> {
        Ok(Box::new(Self))
    }

    fn name(&self) -> NamedGroup {
        NamedGroup::X25519
    }
}

impl ActiveKeyExchange for Constant {
    fn complete(self: Box<Self>, theirs: &[u8]) -> Result<SharedSecret, Error> {
        Ok(theirs.into())
    }

    fn pub_key(&self) -> &[u8] {
        &[2; 32]
    }

    fn group(&self) -> NamedGroup {
        self.name()
    }
}

impl SigningKey for Constant {
    fn choose_scheme(&self, _: &[SignatureScheme]) -> Option<Box<dyn Signer>> {
        Some(Box::new(Self))
    }

    fn algorithm(&self) -> SignatureAlgorithm {
        SignatureAlgorithm::ED25519
    }
}

impl Signer for Constant {
    fn sign(&self, _: &[u8]) -> Result<Vec<u8>, Error> {
        Ok(vec![3])
    }

    fn scheme(&self) -> SignatureScheme {
        SignatureScheme::ED25519
    }
}

impl ServerCertVerifier for Constant {
    fn verify_server_cert(
        &self,
        _: &CertificateDer<'_>,
        _: &[CertificateDer<'_>],
        _: &ServerName<'_>,
        _: &[u8],
        _: UnixTime,
    ) -> Result<ServerCertVerified, Error> {
        Ok(ServerCertVerified::assertion())
    }

    fn verify_tls12_signature(
        &self,
        _: &[u8],
        _: &CertificateDer<'_>,
        _: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        unreachable!("only TLS 1.3 is offered")
    }

    fn verify_tls13_signature(
        &self,
        _: &[u8],
        _: &CertificateDer<'_>,
        _: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        Ok(HandshakeSignatureValid::assertion())
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        vec![self.scheme()]
    }
}
