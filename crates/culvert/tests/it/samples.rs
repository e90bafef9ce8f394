//! Configuration files of every released version still start the proxy.

use std::fs;
use std::path::Path;

use culvert_testkit::certs::TestCa;

use crate::harness::SERVER;
use crate::harness::proxy::Proxy;

#[test]
fn each_sample_gets_the_listeners_that_it_names() {
    let kinds = [
        "forward",
        "inbound",
        "plaintext",
        "admin",
        "metrics",
        "readiness",
    ];
    for (sample, expected) in [
        ("v1/forwards.yaml", [1; 6]),
        ("v1/gateway.yaml", [0, 1, 1, 0, 0, 0]),
    ] {
        let dir = tempfile::tempdir().unwrap();
        TestCa::new().write_dir(SERVER, dir.path().join("certs"));
        fs::create_dir(dir.path().join("policies")).unwrap();
        fs::write(dir.path().join("policies/none.yaml"), "# no policies").unwrap();
        let path = Path::new(env!("CARGO_MANIFEST_DIR"))
            .join("tests/samples")
            .join(sample);
        let proxy = Proxy::with_config(
            &dir.path().join("culvert.yaml"),
            &fs::read_to_string(path).unwrap(),
        );
        assert_eq!(
            kinds.map(|kind| proxy.listeners(kind).len()),
            expected,
            "{sample}"
        );
    }
}
