//! The policies and requests that the benchmarks measure.

mod kind;

use std::fmt::Write;
use std::hint::black_box;
use std::net::Ipv4Addr;
use std::sync::LazyLock;
use std::time::{Duration, Instant, SystemTime};

use culvert_policy::{
    Connection, Decision, Engine, Head, Options, Resources, Scratch, Signer, Workload,
};
use culvert_yaml::File;
use serde_json::json;

pub use kind::{KINDS, Kind};

static SIGNER: LazyLock<Signer> =
    LazyLock::new(|| Signer::generate().expect("a key can be generated"));

/// How N values are divided among rules and policies.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Shape {
    /// One rule of N values.
    Values,
    /// One policy of N rules.
    Rules,
    /// N policies of one rule.
    Policies,
}

impl Shape {
    /// Every shape.
    pub const ALL: [Self; 3] = [Self::Values, Self::Rules, Self::Policies];

    /// Its name in benchmark ids.
    pub fn name(self) -> &'static str {
        match self {
            Self::Values => "values",
            Self::Rules => "rules",
            Self::Policies => "policies",
        }
    }
}

/// Parses and compiles YAML for a workload that it all applies to.
pub fn compile(yaml: &File) -> Engine {
    let resources = Resources::parse(std::slice::from_ref(yaml), &Options::default())
        .unwrap_or_else(|e| panic!("{e}"));
    let workload = Workload {
        namespace: "bench".into(),
        ..Workload::default()
    };
    Engine::compile(&resources, &[], &workload)
}

/// Whether `cargo bench FILTER` asks for this name, in the benchmarks that do not use criterion.
pub fn is_selected(name: &str) -> bool {
    let mut filters = std::env::args()
        .skip(1)
        .filter(|argument| !argument.starts_with('-'))
        .peekable();
    filters.peek().is_none() || filters.any(|filter| name.contains(&filter))
}

/// A RequestAuthentication with `count` issuers, of which the one that tokens name is tried last.
pub fn issuers(count: usize) -> File {
    let mut yaml = heading("RequestAuthentication", 0) + "  jwtRules:\n";
    let jwks = SIGNER.jwks();
    for issuer in (1..count)
        .map(|i| format!("https://idp-{i}.example.com"))
        .chain([ISSUER.into()])
    {
        writeln!(yaml, "  - {{issuer: '{issuer}', jwks: '{jwks}'}}").unwrap();
    }
    File::new("issuers.yaml", yaml)
}

const ISSUER: &str = "https://login.example.com";

/// The first address of the Nth block of eight in 10.0.0.0/8.
fn address(number: u32) -> Ipv4Addr {
    Ipv4Addr::from_bits((10 << 24) + 8 * number)
}

fn heading(kind: &str, number: usize) -> String {
    format!(
        "---\napiVersion: security.istio.io/v1\nkind: {kind}\nmetadata: {{name: p{number}, namespace: bench}}\nspec:\n"
    )
}

/// A connection, perhaps a request on it, and the decision that it must get.
#[derive(Clone)]
pub struct Probe {
    connection: Connection,
    request: Option<Head>,
    expected: Decision,
}

impl Probe {
    /// A request with a valid token, for [`issuers`].
    pub fn bearer() -> Self {
        Self::tcp("web", "app", 0).http("/").token("user")
    }

    fn tcp(namespace: &str, account: &str, source: u32) -> Self {
        let connection = Connection::new(address(source).into(), ([10, 200, 0, 1], 8080).into());
        Self {
            connection: connection
                .with_principal(&format!("cluster.local/ns/{namespace}/sa/{account}")),
            request: None,
            expected: Decision::Allow,
        }
    }

    fn http(self, path: &str) -> Self {
        let request = http::Request::get(path)
            .header("host", "shop.bench:8080")
            .header("user-agent", "bench/1.0");
        let request = request.header("accept", "*/*").body(()).unwrap();
        Self {
            request: Some(request.into()),
            ..self
        }
    }

    fn header(mut self, name: &'static str, value: &str) -> Self {
        let request = self.request.as_mut().unwrap();
        request.set(name.as_bytes(), value.as_bytes()).unwrap();
        self
    }

    fn token(self, subject: &str) -> Self {
        let claims = json!({"iss": ISSUER, "sub": subject, "exp": 4_000_000_000_u64, "groups": ["staff", subject]});
        self.header(
            "authorization",
            &format!("Bearer {}", SIGNER.sign(&claims).unwrap()),
        )
    }
}

/// Times `count` decisions, taking the probes in turn, and checks each one.
///
/// A decision edits its request, so each gets a fresh copy, made while the clock is stopped.
pub fn time_decisions(
    engine: &Engine,
    probes: &[Probe],
    scratch: &mut Scratch,
    count: u64,
) -> Duration {
    const BATCH: usize = 64;
    let now = SystemTime::now();
    let mut turns = probes.iter().cycle().take(count as usize).peekable();
    let mut batch = Vec::with_capacity(BATCH);
    let mut elapsed = Duration::ZERO;
    while turns.peek().is_some() {
        // As in the proxy, a head reuses the memory of an earlier one.
        let mut heads = Vec::from_iter(batch.drain(..).filter_map(|probe: Probe| probe.request));
        batch.extend(turns.by_ref().take(BATCH).map(|probe| {
            let mut request = heads.pop();
            request.clone_from(&probe.request);
            Probe {
                request,
                ..probe.clone()
            }
        }));
        let start = Instant::now();
        for Probe {
            connection,
            request,
            expected,
        } in &mut batch
        {
            let verdict = match request {
                Some(request) => engine.check_http(black_box(connection), request, now, scratch),
                None => engine.check_tcp(black_box(connection), scratch),
            };
            assert_eq!(verdict.decision(), *expected, "{verdict}");
        }
        elapsed += start.elapsed();
    }
    elapsed
}
