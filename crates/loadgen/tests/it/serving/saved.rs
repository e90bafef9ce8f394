//! Saved results, as the `report` server offers them.

use std::fs;

use base64::Engine;

use crate::harness::{Server, fortio_result};

#[test]
fn results_are_listed_charted_and_served() {
    let server = Server::command("report", &["-base-url=https://perf.example/"]);
    assert!(server.get("/").text().contains("No results yet"));
    let bytes = fs::read(fortio_result("tcp")).unwrap();
    fs::write(server.directory().join("a b.json"), &bytes).unwrap();
    fs::copy(fortio_result("h2c"), server.directory().join("<b>.json")).unwrap();

    let page = server.get("/browse?sel=a+b&sel=%3Cb%3E.json");
    assert!(
        page.text().contains(r#"<option value="a b.json" selected"#)
            && !page.text().contains("<b>")
    );
    assert!(page.text().contains("Service time by percentile"));
    assert_eq!(server.get("/data/a%20b.json").body, bytes);
    let checksum = base64::engine::general_purpose::STANDARD.encode(md5::compute(&bytes).0);
    let expected = format!(
        "TsvHttpData-1.0\nhttps://perf.example/data/a%20b.json\t{}\t{checksum}\n",
        bytes.len()
    );
    assert!(server.get("/data/index.tsv").text().starts_with(&expected));

    assert_eq!(server.get("/fortio/rest/run").header("Location"), Some("/"));
    assert_eq!(
        ["/echo", "/debug", "/rest/run"].map(|target| server.get(target).status),
        [404; 3]
    );
    assert_eq!(server.post("/data/a%20b.json", &[], b"").status, 405);
}

#[test]
fn nothing_but_the_directorys_results_is_served() {
    let outer = tempfile::tempdir().unwrap();
    let (inner, outside) = (
        outer.path().join("inner"),
        outer.path().join("outside.json"),
    );
    fs::create_dir(&inner).unwrap();
    fs::copy(fortio_result("tcp"), &outside).unwrap();
    std::os::unix::fs::symlink(&outside, inner.join("link.json")).unwrap();
    fs::write(inner.join("keys.json"), r#"{"ActualQPS": "hunter2"}"#).unwrap();
    let server = Server::command("report", &["-data-dir", inner.to_str().unwrap()]);
    for name in [
        "../outside.json",
        "..%2Foutside.json",
        "%2e%2e/outside.json",
        outside.to_str().unwrap(),
        "link.json",
        "keys.json",
        "%00.json",
    ] {
        let (file, page) = (
            server.get(&format!("/data/{name}")),
            server.get(&format!("/browse?url={name}")),
        );
        assert_eq!(file.status, 404, "{name}");
        assert!(page.text().contains("Cannot show"), "{name}");
        assert!(!file.text().contains("hunter2") && !page.text().contains("hunter2"));
    }
    assert!(
        server
            .get("/browse?url=keys.json")
            .text()
            .contains("keys.json: not a result")
    );
    assert_eq!(server.get("/data/index.tsv").text(), "TsvHttpData-1.0\n");
}
