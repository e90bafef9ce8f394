//! Reports and the server's guards, in headless Chromium.

use std::fs;

use culvert_testkit::browser::{Scheme, inspect, open};

use crate::harness::{FREE, Server, fortio_result, run_in};

const LABEL: &str = r#""><img src=x onerror=alert(1)></svg><script>alert(2)</script>"#;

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
    let fortio = fortio_result("http-fixed");
    for (files, scheme, lines) in [
        (&["run.json"][..], Scheme::Light, 7),
        (&["run.json", fortio.to_str().unwrap()], Scheme::Dark, 4),
    ] {
        run_in(
            directory,
            &[&["report", "-html=report.html"], files].concat(),
            0,
        );
        for page in inspect(directory, scheme) {
            assert!(page["text"].as_str().unwrap().contains(LABEL), "{page}");
            assert_eq!(page["lines"], lines);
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
    let typed = typed.replacen("//", &format!("//me:{}@", server.token()), 1);
    assert!(open(&typed, &[]).contains("Latency by percentile"));
    assert_eq!(runs(), "1");
}

#[test]
fn the_logged_link_signs_a_browser_in() {
    let server = Server::start(&[]);
    // Through a relay, as a port-forward is.
    let relay = Server::command("proxies", &["-P", &format!("{FREE} {}", server.http())]);
    let [own, forwarded] = [&server, &relay].map(|it| format!(":{}/", it.http().port()));
    assert!(open(&relay.url("/fortio/"), &[]).contains("sign in"));
    let form = open(&server.link().replace(&own, &forwarded), &[]);
    assert!(
        form.contains("Run a load test") && !form.contains("sign in"),
        "{form}"
    );
}
