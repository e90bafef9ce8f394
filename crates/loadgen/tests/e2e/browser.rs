//! Reports and the server's guards, in headless Chromium.

use std::fs;
use std::process::Command;

use serde_json::Value;

use crate::harness::{Server, fortio_result, run_in};

const LABEL: &str = r#""><img src=x onerror=alert(1)></svg><script>alert(2)</script>"#;

/// The document at `url` once it has settled.
fn open(url: &str, flags: &[&str]) -> String {
    let profile = tempfile::tempdir().unwrap();
    let mut chromium = Command::new("chromium");
    chromium
        .args([
            "--headless",
            "--disable-gpu",
            "--disable-quic",
            "--no-first-run",
            "--disable-sync",
        ])
        .args([
            "--disable-background-networking",
            "--disable-component-update",
        ])
        .args(["--dump-dom", "--virtual-time-budget=5000"])
        .arg(format!("--user-data-dir={}", profile.path().display()))
        .args(
            rustix::process::geteuid()
                .is_root()
                .then_some("--no-sandbox"),
        );
    let output = chromium
        .args(flags)
        .arg(url)
        .output()
        .expect("chromium must be on PATH");
    assert!(
        output.status.success(),
        "{}",
        String::from_utf8_lossy(&output.stderr)
    );
    String::from_utf8(output.stdout).unwrap()
}

#[test]
fn reports_are_drawn_wide_and_narrow_light_and_dark() {
    let server = Server::start(&[]);
    let (directory, url) = (server.directory(), server.url("/?status=503:10"));
    run_in(
        directory,
        &[
            "load",
            "-qps=200",
            "-n=400",
            "-labels",
            LABEL,
            "-json=run.json",
            &url,
        ],
        0,
    );
    fs::write(directory.join("inspect.html"), include_str!("inspect.html")).unwrap();
    let fortio = fortio_result("http-fixed");
    let dark = "--blink-settings=preferredColorScheme=0";
    for (files, scheme, background, lines) in [
        (&["run.json"][..], None, "rgb(246, 247, 249)", 7),
        (
            &["run.json", fortio.to_str().unwrap()],
            Some(dark),
            "rgb(17, 21, 27)",
            4,
        ),
    ] {
        run_in(
            directory,
            &[&["report", "-html=report.html"], files].concat(),
            0,
        );
        let flags: Vec<_> = scheme
            .into_iter()
            .chain(["--allow-file-access-from-files"])
            .collect();
        let dom = open(
            &format!("file://{}/inspect.html", directory.display()),
            &flags,
        );
        let found = dom
            .split_once(r#"id="found">"#)
            .unwrap()
            .1
            .split_once("</pre>")
            .unwrap()
            .0;
        let found: [Value; 2] =
            serde_json::from_str(&found.replace("&lt;", "<").replace("&gt;", ">")).unwrap();
        for page in found {
            assert!(page["text"].as_str().unwrap().contains(LABEL), "{page}");
            assert_eq!(
                [&page["overflow"], &page["foreign"], &page["requests"]],
                [0; 3],
                "{page}"
            );
            assert_eq!(page["background"], background);
            assert_eq!(page["lines"], lines);
            assert_eq!(page["tipOpens"], true);
        }
    }
}

#[test]
fn only_the_user_can_make_the_browser_start_a_run() {
    let server = Server::start(&[]);
    let runs = || {
        server
            .get("/debug/metrics")
            .text()
            .lines()
            .find_map(|line| line.strip_prefix("fortio_runs_total "))
            .unwrap()
            .to_owned()
    };
    let run = server.url(&format!("/fortio/rest/run?n=1&url={}", server.http()));
    // The form has the echo serve a script from the server's own origin.
    let page = format!(
        r#"<img src="{run}"><iframe src="{run}"></iframe>
        <form method=post enctype=text/plain action="{}">
        <input name="<p>echoed<script>fetch('{run}')</script>"></form>
        <script>onload = () => document.forms[0].submit()</script>"#,
        server.url("/echo?header=Content-Type:text/html"),
    );
    let path = server.directory().join("page.html");
    fs::write(&path, page).unwrap();
    assert!(open(&format!("file://{}", path.display()), &[]).contains("<p>echoed"));

    let rebound = run.replacen("127.0.0.1", "rebound.test", 1);
    assert!(
        open(
            &rebound,
            &[
                "--host-resolver-rules=MAP rebound.test 127.0.0.1",
                "--no-proxy-server"
            ]
        )
        .contains("host name")
    );
    assert_eq!(runs(), "0");

    let typed = server.url(&format!(
        "/fortio/?load=Start&save=on&n=2&url={}",
        server.http()
    ));
    assert!(open(&typed, &[]).contains("Latency by percentile"));
    assert_eq!(runs(), "1");
}
