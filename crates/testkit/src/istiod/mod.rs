//! A scripted istiod: delta xDS and the certificate service on one port.
//!
//! It runs on a thread of its own, in the network namespace of the thread that started it. Tests
//! tell it what to hold and read back what it was sent. Failures panic.

mod ca;
mod call;
mod record;
pub mod resources;
mod server;
mod shared;
mod xds;

use std::fs;
use std::net::{IpAddr, Ipv4Addr, SocketAddr, TcpListener};
use std::os::unix::fs::symlink;
use std::path::PathBuf;
use std::sync::{Arc, Condvar, Mutex, MutexGuard};
use std::time::Duration;

use tempfile::TempDir;
use tokio::runtime::{Builder, Runtime};
use tokio::sync::watch;

use self::ca::Signer;
pub use self::ca::{Answer, Signing};
pub use self::record::Record;
use self::resources::Resource;
use self::shared::{Shared, State};
use self::xds::Xds;
use crate::certs::TestCa;

/// Only a failing test waits this long.
const DEADLINE: Duration = Duration::from_secs(60);

/// The server, with the root and token files that a pod would have mounted.
pub struct Istiod {
    shared: Arc<Shared>,
    address: SocketAddr,
    dir: TempDir,
    runtime: Option<Runtime>,
}

impl Istiod {
    /// Serves over TLS as `localhost`. `ca` signs its certificate and those that it issues.
    pub fn start(ca: &Arc<TestCa>) -> Self {
        Self::start_on(Ipv4Addr::LOCALHOST.into(), ca)
    }

    /// The same on another address, for a namespace that the test has made.
    pub fn start_on(ip: IpAddr, ca: &Arc<TestCa>) -> Self {
        let istiod = Self::listen(ip, ca);
        istiod.set_roots(ca, &[ca]);
        istiod
    }

    /// Serves plain HTTP/2.
    pub fn without_tls(ca: &Arc<TestCa>) -> Self {
        Self::listen(Ipv4Addr::LOCALHOST.into(), ca)
    }

    fn listen(ip: IpAddr, ca: &Arc<TestCa>) -> Self {
        let listener = TcpListener::bind((ip, 0)).expect("a free port");
        let shared = Arc::new(Shared {
            state: Mutex::new(State {
                tls: None,
                token: String::new(),
                record: Record::default(),
                xds: Xds::default(),
                ca: Signer::new(ca),
            }),
            changed: Condvar::new(),
            running: watch::Sender::new(true),
            signing: watch::Sender::new(true),
            responding: watch::Sender::new(true),
        });
        let mut runtime = Builder::new_multi_thread();
        let runtime = runtime.worker_threads(1).enable_all().build();
        let runtime = runtime.expect("a runtime");
        let address = listener.local_addr().expect("a bound socket");
        runtime.spawn(server::run(listener, shared.clone()));
        let istiod = Self {
            shared,
            address,
            dir: tempfile::tempdir().expect("a temporary folder"),
            runtime: Some(runtime),
        };
        istiod.set_token("first-token");
        istiod
    }

    /// The value for `XDS_ADDRESS` and `CA_ADDRESS`.
    pub fn address(&self) -> String {
        match self.shared.lock().tls {
            Some(_) if self.address.ip().is_loopback() => {
                format!("localhost:{}", self.address.port())
            }
            Some(_) => self.address.to_string(),
            None => format!("http://{}", self.address),
        }
    }

    /// The file with the roots of the server's own certificate.
    pub fn root_file(&self) -> PathBuf {
        self.dir.path().join("root-cert.pem")
    }

    /// The file with the one token that is accepted.
    pub fn token_file(&self) -> PathBuf {
        self.dir.path().join("istio-token")
    }

    /// The variables that point a proxy at this server.
    pub fn environment(&self) -> [(&'static str, String); 5] {
        let text = |path: PathBuf| path.display().to_string();
        [
            ("XDS_ADDRESS", self.address()),
            ("CA_ADDRESS", self.address()),
            ("XDS_ROOT_CA", text(self.root_file())),
            ("CA_ROOT_CA", text(self.root_file())),
            ("AUTH_TOKEN", text(self.token_file())),
        ]
    }

    /// Adds or replaces resources, and sends them to every stream.
    pub fn push(&self, resources: impl IntoIterator<Item = Resource>) {
        let resources = Vec::from_iter(resources);
        self.shared.change(|state| state.xds.push(resources));
    }

    /// Removes a resource, and tells every stream.
    pub fn remove(&self, name: &str) {
        self.shared.change(|state| state.xds.remove(name));
    }

    /// Waits until there are `streams`, each of which has answered everything sent to it.
    #[track_caller]
    pub fn settle(&self, streams: usize) {
        let what = "every xDS response to be answered";
        drop(self.wait(what, |state| state.xds.is_settled(streams)));
    }

    /// Holds xDS responses back, or lets them go.
    pub fn hold_responses(&self, hold: bool) {
        self.shared.responding.send_replace(!hold);
    }

    /// Ends every xDS stream as istiod does when it has grown old.
    pub fn recycle_streams(&self) {
        self.shared.change(|state| state.xds.end_streams());
    }

    /// Cuts every connection, and each new one, until [`resume`](Self::resume).
    pub fn stop(&self) {
        self.shared.running.send_replace(false);
        self.settle(0);
    }

    /// Serves again, with the resources as they now are.
    pub fn resume(&self) {
        self.shared.running.send_replace(true);
    }

    /// Replaces the token, in the file and in the server.
    pub fn set_token(&self, token: &str) {
        let mut state = self.shared.lock();
        self.mount(self.token_file(), token);
        state.token = token.to_owned();
    }

    /// Signs with `signer` from now on, and hands out `trusted` in the file and with certificates.
    pub fn set_roots(&self, signer: &Arc<TestCa>, trusted: &[&TestCa]) {
        let roots: String = trusted.iter().map(|ca| ca.root_pem()).collect();
        let mut state = self.shared.lock();
        self.mount(self.root_file(), &roots);
        state.tls = Some(server::acceptor(signer, self.address.ip()));
        (state.ca.signer, state.ca.roots) = (signer.clone(), roots);
    }

    /// Sets how certificate requests are answered.
    pub fn answer_with(&self, answer: Answer) {
        self.shared.lock().ca.answer = answer;
    }

    /// Holds certificate requests unanswered, or lets them through.
    pub fn hold_signings(&self, hold: bool) {
        self.shared.signing.send_replace(!hold);
    }

    /// What has been sent so far.
    pub fn record(&self) -> Record {
        self.shared.lock().record.clone()
    }

    /// Waits until the record shows `what`.
    #[track_caller]
    pub fn wait_for(&self, what: &str, shown: impl Fn(&Record) -> bool) -> Record {
        self.wait(what, |state| shown(&state.record)).record.clone()
    }

    #[track_caller]
    fn wait(&self, what: &str, done: impl Fn(&State) -> bool) -> MutexGuard<'_, State> {
        let changed = &self.shared.changed;
        let waited = changed.wait_timeout_while(self.shared.lock(), DEADLINE, |state| !done(state));
        let (state, result) = waited.expect("no panic in the server");
        assert!(!result.timed_out(), "timed out waiting for {what}");
        state
    }

    /// Replaces a file as the kubelet does, by swapping a symbolic link.
    fn mount(&self, path: PathBuf, text: &str) {
        let version = tempfile::NamedTempFile::new_in(&self.dir).and_then(|file| Ok(file.keep()?));
        let (_, version) = version.expect("a writable folder");
        let link = version.with_extension("link");
        fs::write(&version, text)
            .and_then(|()| symlink(&version, &link))
            .and_then(|()| fs::rename(&link, path))
            .expect("a writable folder");
    }
}

impl Drop for Istiod {
    fn drop(&mut self) {
        // An ordinary drop would panic inside an async test.
        if let Some(runtime) = self.runtime.take() {
            runtime.shutdown_background();
        }
    }
}
