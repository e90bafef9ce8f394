//! A scripted Kubernetes API server: `list` and `watch` over TLS, with a history that can expire.

use std::collections::BTreeMap;
use std::fs;
use std::io::{self, BufRead, BufReader, Write};
use std::net::{SocketAddr, TcpListener, TcpStream};
use std::path::{Path, PathBuf};
use std::sync::{Arc, Condvar, Mutex, MutexGuard};
use std::thread;
use std::time::Duration;

use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use rustls::{ServerConfig, ServerConnection, StreamOwned};
use serde_json::{Value, json};

use crate::certs::TestCa;

/// The collection of pods.
pub const PODS: &str = "pods";
/// The collection of AuthorizationPolicy resources.
pub const AUTHORIZATIONS: &str = "authorizationpolicies";
/// The collection of RequestAuthentication resources.
pub const AUTHENTICATIONS: &str = "requestauthentications";

/// The collection of PeerAuthentication resources.
pub const PEERS: &str = "peerauthentications";
/// The collection of Services.
pub const SERVICES: &str = "services";
/// The collection of ConfigMaps.
pub const CONFIG_MAPS: &str = "configmaps";
/// The collection of HTTPRoutes.
pub const HTTP_ROUTES: &str = "httproutes";

/// The most objects in a page, whatever the client allows, so that any list is paged.
const PAGE: usize = 2;

/// Serves on threads of its own until it is dropped. A watch lasts until it is told to end.
pub struct ApiServer {
    address: SocketAddr,
    account_dir: PathBuf,
    shared: Arc<Shared>,
}

/// A request, and how it was answered.
#[derive(Debug, Clone)]
pub struct Request {
    /// The path.
    pub path: String,
    /// Its last segment.
    pub collection: String,
    /// The parameters, decoded.
    pub query: BTreeMap<String, String>,
    /// The headers, with names in lower case.
    pub headers: BTreeMap<String, String>,
    /// The object that it creates, or null.
    pub body: Value,
    /// The status of the response.
    pub status: u16,
}

impl Request {
    /// Whether it is a watch, and not a list.
    pub fn is_watch(&self) -> bool {
        self.query.contains_key("watch")
    }

    fn number(&self, name: &str) -> usize {
        let text = self.query.get(name);
        text.map_or(0, |text| text.parse().expect("a number of ours"))
    }

    fn selects(&self, object: &Value) -> bool {
        let namespace = self.path.split_once("/namespaces/");
        let namespace = namespace.and_then(|(_, rest)| rest.split('/').next());
        namespace.is_none_or(|it| object["metadata"]["namespace"] == it)
            && self.query.get("fieldSelector").is_none_or(|selector| {
                let (field, value) = selector.split_once('=').expect("one equality");
                field.split('.').fold(object, |at, key| &at[key]) == value
            })
    }
}

#[derive(Default)]
struct Shared {
    state: Mutex<State>,
    changed: Condvar,
}

type Rule = Box<dyn Fn(&Request) -> Option<u16> + Send>;

#[derive(Default)]
struct State {
    token: String,
    objects: BTreeMap<(&'static str, String), Value>,
    /// Every line that a watch may send. A version is a count of them.
    history: Vec<(&'static str, Value, String)>,
    /// Watches from before this version get 410.
    oldest: usize,
    /// Rises to end the watches that are open.
    epoch: usize,
    /// Rises to silence them.
    stalls: usize,
    refusal: Option<Rule>,
    requests: Vec<Request>,
    is_stopped: bool,
}

impl ApiServer {
    /// Serves on `listener`, and writes `ca.crt` and `token` into `account_dir`.
    pub fn start(listener: TcpListener, account_dir: &Path) -> Self {
        let address = listener.local_addr().expect("a bound listener");
        let ca = TestCa::new();
        fs::create_dir_all(account_dir).expect("a folder for the account");
        fs::write(account_dir.join("ca.crt"), ca.root_pem()).expect("a writable folder");
        let tls = tls_config(&ca, address);
        let server = Self {
            address,
            account_dir: account_dir.into(),
            shared: Arc::default(),
        };
        server.rotate_token("first-token");
        let shared = server.shared.clone();
        listener.set_nonblocking(true).expect("a usable listener");
        // Polled, since nothing outside the listener's namespace could wake an `accept`.
        thread::spawn(move || {
            while !shared.lock().is_stopped {
                let Ok((stream, _)) = listener.accept() else {
                    thread::sleep(Duration::from_millis(5));
                    continue;
                };
                let (shared, tls) = (shared.clone(), tls.clone());
                thread::spawn(move || shared.serve(stream, tls));
            }
        });
        server
    }

    /// Where it listens.
    pub fn address(&self) -> SocketAddr {
        self.address
    }

    /// Creates or replaces an object of one of the collections, given as YAML.
    pub fn apply(&self, yaml: &str) {
        self.apply_json(serde_saphyr::from_str(yaml).expect("valid YAML"));
    }

    /// The same, given as JSON. Unless it has a uid, it gets the one that the CNI agent would send.
    pub fn apply_json(&self, mut object: Value) {
        let collection = match object["kind"].as_str() {
            Some("Pod") => PODS,
            Some("AuthorizationPolicy") => AUTHORIZATIONS,
            Some("RequestAuthentication") => AUTHENTICATIONS,
            Some("PeerAuthentication") => PEERS,
            Some("Service") => SERVICES,
            Some("ConfigMap") => CONFIG_MAPS,
            Some("HTTPRoute") => HTTP_ROUTES,
            Some("GRPCRoute") => "grpcroutes",
            Some("DestinationRule") => "destinationrules",
            Some("ServiceEntry") => "serviceentries",
            Some("VirtualService") => "virtualservices",
            Some("WasmPlugin") => "wasmplugins",
            other => panic!("no collection holds {other:?}"),
        };
        object["metadata"]["creationTimestamp"] = json!("2024-05-01T12:00:00Z");
        let text = |key: &str| object["metadata"][key].as_str().expect("a name");
        let key = (
            collection,
            format!("{}/{}", text("namespace"), text("name")),
        );
        if object["metadata"]["uid"].is_null() {
            object["metadata"]["uid"] = json!(format!("uid-of-{}", key.1.replace('/', "-")));
        }
        self.change(|state| {
            let event = match state.objects.contains_key(&key) {
                true => "MODIFIED",
                false => "ADDED",
            };
            let object = state.record(collection, event, object);
            state.objects.insert(key, object);
        });
    }

    /// Deletes the object `namespace/name`.
    pub fn delete(&self, collection: &'static str, name: &str) {
        self.change(|state| {
            let object = state.objects.remove(&(collection, name.to_owned()));
            state.record(collection, "DELETED", object.expect("an applied object"));
        });
    }

    /// Sends a bookmark to the collection's watches, and returns its version.
    pub fn bookmark(&self, collection: &'static str) -> String {
        let version = (self.shared.lock().history.len() + 1).to_string();
        let event =
            json!({"type": "BOOKMARK", "object": {"metadata": {"resourceVersion": version}}});
        self.send(collection, format!("{event}\n"));
        version
    }

    /// Sends any text to the collection's watches.
    pub fn send(&self, collection: &'static str, text: String) {
        self.change(|state| state.history.push((collection, Value::Null, text)));
    }

    /// Ends the open watches cleanly, once they have sent what there is.
    pub fn end_watches(&self) {
        self.change(|state| state.epoch += 1);
    }

    /// Has the open watches send nothing more, like connections whose packets are dropped.
    pub fn stall_watches(&self) {
        self.change(|state| state.stalls += 1);
    }

    /// Forgets the history, so that a watch from any earlier version gets 410.
    pub fn compact(&self) {
        self.change(|state| state.oldest = state.history.len());
    }

    /// Answers each later request with the status that `rule` gives for it, if any.
    pub fn refuse(&self, rule: impl Fn(&Request) -> Option<u16> + Send + 'static) {
        self.change(|state| state.refusal = Some(Box::new(rule)));
    }

    /// Undoes [`Self::refuse`].
    pub fn relent(&self) {
        self.change(|state| state.refusal = None);
    }

    /// Replaces the token, in its file too. The old one gets 401 from now on.
    pub fn rotate_token(&self, token: &str) {
        fs::write(self.account_dir.join("token"), token).expect("a writable folder");
        self.change(|state| state.token = token.to_owned());
    }

    /// The requests so far for one collection.
    pub fn requests(&self, collection: &str) -> Vec<Request> {
        let mut requests = self.shared.lock().requests.clone();
        requests.retain(|request| request.collection == collection);
        requests
    }

    fn change(&self, edit: impl FnOnce(&mut State)) {
        edit(&mut self.shared.lock());
        self.shared.changed.notify_all();
    }
}

impl Drop for ApiServer {
    fn drop(&mut self) {
        self.change(|state| state.is_stopped = true);
    }
}

impl State {
    fn record(&mut self, collection: &'static str, event: &str, mut object: Value) -> Value {
        object["metadata"]["resourceVersion"] = json!((self.history.len() + 1).to_string());
        let line = format!("{}\n", json!({"type": event, "object": object}));
        self.history.push((collection, object.clone(), line));
        object
    }

    fn status_for(&self, request: &Request) -> u16 {
        if request.headers.get("authorization") != Some(&format!("Bearer {}", self.token)) {
            return 401;
        }
        let refusal = self.refusal.as_ref().and_then(|rule| rule(request));
        refusal.unwrap_or(200)
    }

    /// The token for the next page is the version of the first, and the last name that was sent.
    fn page(&self, request: &Request) -> Value {
        let now = self.history.len().to_string();
        let token = request.query.get("continue");
        let token = token.and_then(|token| token.split_once('&'));
        let (version, after) = token.unwrap_or((&now, ""));
        let mut rest = self.objects.iter().filter(|((collection, name), object)| {
            *collection == request.collection && name.as_str() > after && request.selects(object)
        });
        let limit = request.number("limit").clamp(1, PAGE);
        let (keys, items): (Vec<_>, Vec<_>) = rest.by_ref().take(limit).unzip();
        let next = rest.next().and(keys.last());
        let next = next.map(|(_, name)| format!("{version}&{name}"));
        json!({
            "metadata": {"resourceVersion": version, "continue": next.unwrap_or_default()},
            "items": items,
        })
    }
}

impl Shared {
    fn lock(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(|error| error.into_inner())
    }

    fn serve(&self, stream: TcpStream, tls: Arc<ServerConfig>) -> io::Result<()> {
        let connection = ServerConnection::new(tls).map_err(io::Error::other)?;
        let mut stream = StreamOwned::new(connection, stream);
        let mut request = read_request(&mut stream)?;
        let mut state = self.lock();
        request.status = state.status_for(&request);
        state.requests.push(request.clone());
        let opened = (state.epoch, state.stalls);
        let whole = match request.status {
            200 if !request.body.is_null() => Some(request.body.clone()),
            200 if !request.is_watch() => Some(state.page(&request)),
            200 if request.number("resourceVersion") >= state.oldest => None,
            200 => Some(json!({"type": "ERROR", "object": failure(410)})),
            code => Some(failure(code)),
        };
        drop(state);

        let status = request.status;
        write!(
            stream,
            "HTTP/1.1 {status} -\r\ntransfer-encoding: chunked\r\n\r\n"
        )?;
        match whole {
            Some(body) => write_chunk(&mut stream, format!("{body}\n").as_bytes())?,
            None => self.watch(&mut stream, &request, opened)?,
        }
        write_chunk(&mut stream, b"")
    }

    fn watch(
        &self,
        stream: &mut StreamOwned<ServerConnection, TcpStream>,
        request: &Request,
        (epoch, stalls): (usize, usize),
    ) -> io::Result<()> {
        let mut seen = request.number("resourceVersion");
        loop {
            stream.flush()?;
            let is_over = |state: &State| state.is_stopped || state.epoch != epoch;
            let is_idle = |state: &mut State| {
                (state.history.len() == seen || state.stalls != stalls) && !is_over(state)
            };
            let state = self.changed.wait_while(self.lock(), is_idle);
            let state = state.unwrap_or_else(|error| error.into_inner());
            let next = state.history.get(seen).filter(|_| state.stalls == stalls);
            let Some((collection, object, line)) = next.cloned() else {
                return Ok(());
            };
            drop(state);
            // Else the watch of a quiet collection would hold its socket for ever.
            if has_hung_up(&stream.sock)? {
                return Ok(());
            }
            seen += 1;
            if collection == request.collection && (object.is_null() || request.selects(&object)) {
                // Chunks and events do not line up.
                for half in line.as_bytes().chunks(line.len().div_ceil(2)) {
                    write_chunk(stream, half)?;
                }
            }
        }
    }
}

/// A client sends nothing after its request but its close.
fn has_hung_up(client: &TcpStream) -> io::Result<bool> {
    client.set_nonblocking(true)?;
    let peeked = client.peek(&mut [0]);
    client.set_nonblocking(false)?;
    Ok(!peeked.is_err_and(|error| error.kind() == io::ErrorKind::WouldBlock))
}

fn failure(code: u16) -> Value {
    json!({"kind": "Status", "status": "Failure", "code": code, "message": "as scripted"})
}

fn write_chunk(stream: &mut impl Write, data: &[u8]) -> io::Result<()> {
    let size = format!("{:x}\r\n", data.len());
    stream.write_all(&[size.as_bytes(), data, b"\r\n"].concat())?;
    stream.flush()
}

fn read_request(stream: &mut impl io::Read) -> io::Result<Request> {
    let mut stream = BufReader::new(stream);
    let mut lines = (&mut stream).lines();
    let first = lines.next().ok_or(io::ErrorKind::UnexpectedEof)??;
    let line = first.trim_end_matches(" HTTP/1.1");
    let (path, query) = match line.split_once(' ') {
        Some(("GET", target)) => target.split_once('?').expect("a query"),
        Some(("POST", path)) if path.ends_with("/events") => (path, ""),
        _ => panic!("{first} neither reads nor creates an Event"),
    };
    let headers = BTreeMap::from_iter(lines.map_while(|line| {
        let line = line.ok()?;
        let (name, value) = line.split_once(": ")?;
        Some((name.to_ascii_lowercase(), value.to_owned()))
    }));
    let length = headers.get("content-length");
    let mut body = vec![0; length.map_or(0, |it| it.parse().expect("a length"))];
    io::Read::read_exact(&mut stream, &mut body)?;
    Ok(Request {
        path: path.to_owned(),
        collection: path.rsplit('/').next().unwrap_or_default().to_owned(),
        query: form_urlencoded::parse(query.as_bytes())
            .into_owned()
            .collect(),
        headers,
        body: serde_json::from_slice(&body).unwrap_or_default(),
        status: 0,
    })
}

fn tls_config(ca: &TestCa, address: SocketAddr) -> Arc<ServerConfig> {
    let issued = ca.issue_for_names(&[&address.ip().to_string()]);
    let chain = CertificateDer::from_pem_slice(issued.certificate.as_bytes()).expect("our PEM");
    let key = PrivateKeyDer::from_pem_slice(issued.key.as_bytes()).expect("our PEM");
    let provider = rustls::crypto::aws_lc_rs::default_provider();
    let config = ServerConfig::builder_with_provider(provider.into())
        .with_safe_default_protocol_versions()
        .and_then(|builder| {
            builder
                .with_no_client_auth()
                .with_single_cert(vec![chain], key)
        });
    Arc::new(config.expect("a usable certificate"))
}
