//! A tunnel's TLS handshake, for how long its peer stays trusted, and the likely cause when it fails.

use std::fmt::{self, Display};
use std::io;
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use culvert_hbone::{
    ClientTunnel, OpenTunnel, ServerTunnel, Settings, TlsError, TunnelError, Violation,
};
use culvert_identity::{ChainError, ChainReport, Credentials, IdentityError, SpiffeId, Usage};
use culvert_net::Io;
use jiff::Timestamp;
use rustls::pki_types::CertificateDer;
use rustls::{AlertDescription, OtherError};
use tokio::net::TcpStream;

use crate::metrics::{Reporter, ResponseFlag};
use crate::state::ProxyState;
use crate::workload::LocalWorkload;

pub(crate) async fn accept(
    proxy: &ProxyState,
    socket: TcpStream,
    (credentials, aliases): (&Credentials, &[String]),
    settings: Arc<Settings>,
) -> Result<ServerTunnel, TunnelError> {
    let report = new_report(proxy);
    let config = credentials.reporting_server_config(aliases, &report);
    let accepted = ServerTunnel::accept(socket, config, settings).await;
    let tunnel = accepted.as_ref().ok().map(ServerTunnel::tunnel);
    conclude(proxy, Reporter::Destination, tunnel, &report);
    accepted.map_err(|error| with_reason(error, &report))
}

pub(crate) async fn connect(
    proxy: &ProxyState,
    socket: impl Io,
    (credentials, expected): (&Credentials, &[SpiffeId]),
    settings: Arc<Settings>,
) -> Result<ClientTunnel, TunnelError> {
    let report = new_report(proxy);
    let config = credentials.reporting_client_config(expected, &report);
    let connected = ClientTunnel::connect(socket, config, settings).await;
    let tunnel = connected.as_ref().ok().map(ClientTunnel::tunnel);
    conclude(proxy, Reporter::Source, tunnel, &report);
    connected.map_err(|error| with_reason(error, &report))
}

fn new_report(proxy: &ProxyState) -> ChainReport {
    ChainReport::under(proxy.revocations.as_ref().map(|it| it.borrow().clone()))
}

fn conclude(
    proxy: &ProxyState,
    reporter: Reporter,
    tunnel: Option<OpenTunnel>,
    report: &ChainReport,
) {
    if let Some(tunnel) = tunnel {
        // Even without lists of our own, since a successor may have some.
        tunnel.set_peer_path(report.path());
        follow_revocations(proxy, reporter, &tunnel);
    } else if report.error().is_some_and(ChainError::is_revoked) {
        proxy.telemetry.revoked(reporter);
    }
}

/// Has `tunnel` cut once a list revokes its peer's certificate, or one above that.
pub(crate) fn follow_revocations(proxy: &ProxyState, reporter: Reporter, tunnel: &OpenTunnel) {
    let Some(mut lists) = proxy.revocations.clone() else {
        return;
    };
    let (path, telemetry) = (tunnel.peer_path(), proxy.telemetry.clone());
    tunnel.cut_when(async move {
        if lists.wait_for(|revoked| revoked.any(&path)).await.is_err() {
            std::future::pending().await
        }
        telemetry.revoked(reporter);
    });
}

/// How long a tunnel may take new streams: until either side's certificate expires.
pub(crate) fn lifetime(ours: &Credentials, theirs: &[CertificateDer<'_>]) -> Duration {
    // Only the leaf is known to have been verified.
    let theirs = theirs
        .get(..1)
        .and_then(culvert_identity::validity_of)
        .map_or(SystemTime::UNIX_EPOCH, |validity| validity.not_after);
    theirs
        .min(ours.validity().not_after)
        .duration_since(SystemTime::now())
        .unwrap_or_default()
}

fn with_reason(error: TunnelError, report: &ChainReport) -> TunnelError {
    report.error().map_or(error, |reason| {
        TlsError::Rustls(rustls::Error::Other(OtherError(Arc::new(reason.clone())))).into()
    })
}

/// A tunnel's failure as its log line gives it. The work is left to [`Display`], since anybody
/// can cause failures and most of those are not logged.
pub(crate) struct TunnelFailure {
    error: Arc<TunnelError>,
    /// Our certificate, which the peer may have refused.
    credentials: Option<Arc<Credentials>>,
    /// Which end of the tunnel we are.
    usage: Usage,
}

impl TunnelFailure {
    pub(crate) fn new(error: Arc<TunnelError>, local: &LocalWorkload, usage: Usage) -> Self {
        Self {
            error,
            credentials: local.receivers.credentials.borrow().clone(),
            usage,
        }
    }

    /// The metrics' flag.
    pub(crate) fn flag(&self) -> ResponseFlag {
        match &*self.error {
            TunnelError::Dial(error) if error.kind() == io::ErrorKind::TimedOut => {
                ResponseFlag::NetworkPolicy
            }
            TunnelError::Tls(TlsError::Rustls(error)) if IdentityError::find(error).is_some() => {
                ResponseFlag::IdentityError
            }
            TunnelError::Revoked
            | TunnelError::Tls(TlsError::Alert(AlertDescription::CertificateRevoked)) => {
                ResponseFlag::CertRevoked
            }
            TunnelError::Tls(TlsError::Rustls(rustls::Error::Other(other)))
                if other.0.downcast_ref().is_some_and(ChainError::is_revoked) =>
            {
                ResponseFlag::CertRevoked
            }
            TunnelError::Tls(_)
            | TunnelError::HandshakeInterrupted
            | TunnelError::HandshakeTimeout => ResponseFlag::TlsFailure,
            TunnelError::Http2(Violation::Preface) | TunnelError::PrefaceTimeout => {
                ResponseFlag::H2HandshakeFailure
            }
            _ => ResponseFlag::Connect,
        }
    }

    /// What to suspect of a peer that does not behave like an HBONE proxy.
    fn not_hbone(&self) -> Option<&'static str> {
        use AlertDescription::{HandshakeFailure, NoApplicationProtocol, ProtocolVersion};
        use rustls::Error as Rustls;
        let (of_server, of_client) = match &*self.error {
            TunnelError::HandshakeInterrupted => (
                "it may be at a limit, have no certificate yet, or not be an HBONE proxy; see its log",
                "it may be a TCP probe or a port scan",
            ),
            TunnelError::HandshakeTimeout => (
                "it may be overloaded or not be an HBONE proxy, or the path may drop large packets",
                "it may not be an HBONE proxy, or the path may drop large packets",
            ),
            TunnelError::Tls(
                TlsError::NotTls
                | TlsError::Unsupported
                | TlsError::Alert(HandshakeFailure | NoApplicationProtocol | ProtocolVersion)
                | TlsError::Rustls(
                    Rustls::NoCertificatesPresented
                    | Rustls::NoApplicationProtocol
                    | Rustls::PeerIncompatible(_),
                ),
            )
            | TunnelError::Http2(Violation::Preface)
            | TunnelError::PrefaceTimeout => (
                "check that the address is the HBONE port of its proxy, usually 15008",
                "this port takes only HBONE, so the caller needs a proxy of its own",
            ),
            _ => return None,
        };
        Some(match self.usage {
            Usage::ClientAuth => of_server,
            Usage::ServerAuth => of_client,
        })
    }

    /// Why the peer may have sent `alert`, if that is one about our certificate.
    fn of_our_certificate(&self, alert: AlertDescription) -> Option<String> {
        use AlertDescription::*;
        let ours = self.credentials.as_ref()?;
        let id = ours.id();
        let guess = match (alert, self.usage) {
            (CertificateExpired, _) => {
                let date = |time| Timestamp::try_from(time).unwrap_or(Timestamp::MAX);
                format!(
                    "it is valid from {} to {}, so check the peer's clock",
                    date(ours.validity().not_before),
                    date(ours.validity().not_after)
                )
            }
            (UnknownCA, _) => {
                "it does not lead to the peer's roots, so add our root to them".into()
            }
            (DecryptError, _) => "the peer's root may have our root's name but another key".into(),
            (CertificateUnknown | AccessDenied | BadCertificate, Usage::ClientAuth) => format!(
                "most likely the peer is not in the trust domain {}; its log says why",
                id.trust_domain()
            ),
            (CertificateUnknown | AccessDenied | BadCertificate, Usage::ServerAuth) => {
                format!(
                    "most likely the caller expected another identity than {id}; its log says why"
                )
            }
            (UnsupportedCertificate | CertificateRevoked | CertificateRequired, _) => {
                "its log says why".into()
            }
            _ => return None,
        };
        // A fault that we can see ourselves is better than a guess.
        let fault = ours.verify_chain(SystemTime::now(), self.usage).err();
        Some(fault.map_or(guess, |fault| fault.to_string()))
    }
}

impl std::error::Error for TunnelFailure {}

/// It leaves the credentials out.
impl fmt::Debug for TunnelFailure {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("TunnelFailure").field(&self.error).finish()
    }
}

impl Display for TunnelFailure {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let error = &*self.error;
        match error {
            TunnelError::Tls(TlsError::Rustls(rustls::Error::Other(other)))
                if let Some(reason) = other.0.downcast_ref::<ChainError>() =>
            {
                f.write_str("TLS: invalid peer certificate")?;
                if let Some(id) = reason.claimed_identity() {
                    write!(f, ", which claims {id} (unverified)")?;
                }
                write!(f, ": {reason}")
            }
            TunnelError::Tls(TlsError::Rustls(error))
                if let Some(error) = IdentityError::find(error) =>
            {
                error.fmt(f)
            }
            TunnelError::Tls(TlsError::Alert(alert))
                if let Some(cause) = self.of_our_certificate(*alert) =>
            {
                write!(f, "{error}, refusing our certificate: {cause}")
            }
            _ if let Some(advice) = self.not_hbone() => write!(f, "{error}; {advice}"),
            _ => error.fmt(f),
        }
    }
}
