//! Text that a caller writes: paths, headers, `baggage`, `forwarded` and SPIFFE ids.

use std::sync::LazyLock;
use std::time::UNIX_EPOCH;

use culvert_identity::SpiffeId;
use culvert_mesh::{WorkloadMetadata, forwarded_host};
use culvert_policy::{
    Connection, Engine, Options, PathNormalization, Resources, Scratch, Workload,
};
use culvert_proto::h1::parse_request;
use culvert_proto::head::Head;

const CLIENT_CERT: &str = "x-forwarded-client-cert";

static ENGINES: LazyLock<[(PathNormalization, Engine); 3]> = LazyLock::new(|| {
    use PathNormalization::{Base, DecodeAndMergeSlashes, MergeSlashes};
    [Base, MergeSlashes, DecodeAndMergeSlashes].map(|path_normalization| {
        let resources = Resources::empty(&Options {
            path_normalization,
            ..Options::default()
        });
        let engine = Engine::compile(&resources, &[], &Workload::default());
        (path_normalization, engine)
    })
});

/// A caller's text: read whole as each kind of header, and then as a request.
pub fn check(input: &[u8]) {
    check_baggage(input);
    if let Some(host) = forwarded_host(input) {
        assert!(!host.contains([',', ';']), "it spans parameters");
    }
    if let Ok(Ok(id)) = str::from_utf8(input).map(SpiffeId::from_uri_or_principal) {
        let parts = [id.trust_domain(), id.namespace(), id.service_account()];
        let is_plain = |byte: u8| byte.is_ascii_graphic() && !b"\",;\\".contains(&byte);
        assert!(
            parts
                .iter()
                .all(|it| !it.is_empty() && it.bytes().all(is_plain))
        );
        assert!(parts.iter().all(|it| !it.contains(['/', '='])));
        assert_eq!(SpiffeId::new(parts[0], parts[1], parts[2]).ok(), Some(id));
    }
    if let Some(request) = request(input) {
        for (mode, engine) in &*ENGINES {
            check_request(&request, *mode, engine);
        }
    }
}

fn check_baggage(header: &[u8]) {
    let identity = SpiffeId::new("cluster.local", "shop", "web").unwrap();
    let metadata = WorkloadMetadata::from_baggage(header, &identity);
    let it = metadata.fields();
    assert_eq!(it.namespace, "shop", "a peer chose its namespace");
    for label in [
        it.cluster,
        it.workload,
        it.app,
        it.version,
        it.region,
        it.zone,
    ] {
        let is_safe = |byte: u8| byte.is_ascii_graphic() && !b"\"\\".contains(&byte);
        assert!(label.len() <= 253 && label.bytes().all(is_safe));
    }
    let written = metadata.baggage("pod");
    assert_eq!(
        WorkloadMetadata::from_baggage(written.as_bytes(), &identity),
        metadata
    );
}

fn check_request(sent: &Head, mode: PathNormalization, engine: &Engine) {
    let [plaintext, meshed, _] = connections();
    thread_local! {
        static SCRATCH: std::cell::RefCell<Scratch> = Scratch::new().into();
    }
    let clean = |connection, request: &Head| {
        let mut request = request.clone();
        let verdict = SCRATCH.with_borrow_mut(|scratch| {
            engine.check_http(connection, &mut request, UNIX_EPOCH, scratch)
        });
        verdict.is_allowed().then_some(request)
    };
    let Some(cleaned) = clean(&plaintext, sent) else {
        return;
    };

    let path = str::from_utf8(cleaned.path()).unwrap();
    assert!(path.starts_with('/') && path.bytes().all(|byte| byte.is_ascii_graphic()));
    assert!(!path.contains('\\') && !path.contains("%00"), "{path}");
    assert!(mode == PathNormalization::Base || !path.contains("//"));
    for segment in path.split('/') {
        // Some servers drop a segment's parameters before they resolve dots.
        let name = segment.split(';').next().unwrap();
        let dots = name.to_ascii_lowercase().replace("%2e", ".");
        assert!(dots != "." && dots != "..", "{path}");
    }
    let target = sent.target().split(|&byte| byte == b'#').next().unwrap();
    assert_eq!(
        cleaned.query(),
        target.splitn(2, |&byte| byte == b'?').nth(1)
    );
    let again = clean(&plaintext, &cleaned).expect("a clean request is refused");
    assert_eq!(
        again.target(),
        cleaned.target(),
        "a later hop reads another path"
    );

    assert!(cleaned.get_all("host").eq([cleaned.host().unwrap()]));
    assert!(!cleaned.contains(CLIENT_CERT), "it was forged");
    let meshed = clean(&meshed, sent).expect("mTLS makes it malformed");
    let last = meshed.get_all(CLIENT_CERT).next_back();
    let proved = b"URI=spiffe://cluster.local/ns/shop/sa/web";
    assert!(last.unwrap().ends_with(proved));
}

/// A method and a target, then a `name:value` on each line. There is always a host.
pub(crate) fn request(text: &[u8]) -> Option<Head> {
    let mut lines = text.split(|&byte| byte == b'\n');
    let mut head = Head::default();
    parse_request(&[lines.next()?, b" HTTP/1.1\n\n"].concat(), &mut head).ok()??;
    for line in lines {
        let colon = line.iter().position(|&byte| byte == b':')?;
        head.append(&line[..colon], &line[colon + 1..]).ok()?;
    }
    if !head.contains("host") {
        head.append(b"host", b"web").ok()?;
    }
    Some(head)
}

/// Callers that the seeds and dictionaries can tell apart.
pub(crate) fn connections() -> [Connection; 3] {
    let from = |source: &str, destination: &str| {
        Connection::new(source.parse().unwrap(), destination.parse().unwrap())
    };
    [
        from("10.0.0.1", "10.0.0.2:80"),
        from("10.1.2.3", "10.0.0.2:8080")
            .with_principal("cluster.local/ns/shop/sa/web")
            .with_sni("web.foo"),
        from("fd00::1", "[fd00::2]:80").with_principal("cluster.local/ns/foo/sa/a"),
    ]
}
