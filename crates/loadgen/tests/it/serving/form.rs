//! The run form and a run's page, as a browser would use them. `e2e/pages.rs` has a real one.

use std::fs;

use crate::harness::{FREE, Reply, Server, eventually, fortio_result};

/// Sends the form with its first values, but for `changes`.
fn submit(server: &Server, changes: &[(&str, &str)]) -> Reply {
    let (url, nonce) = (server.url("/"), rand::random::<u64>().to_string());
    let first = [
        ("nonce", &*nonce),
        ("url", &url),
        ("qps", "1000"),
        ("pacing", "even"),
        ("c", "8"),
        ("t", "3s"),
        ("protocol", "http"),
        ("timeout", "60s"),
        ("save", "on"),
        ("load", "Start"),
    ];
    let kept = first
        .iter()
        .filter(|it| changes.iter().all(|change| change.0 != it.0));
    let body = form_urlencoded::Serializer::new(String::new())
        .extend_pairs(kept.chain(changes))
        .finish();
    server.post("/fortio/", &[], body.as_bytes())
}

fn page_of(started: &Reply) -> String {
    assert_eq!(started.status, 303, "{}", started.text());
    started
        .header("Location")
        .unwrap()
        .replacen('.', "/fortio", 1)
}

/// The run's page once it has ended.
fn report(server: &Server, started: &Reply) -> String {
    let path = page_of(started);
    eventually(|| server.get(&path).header("Refresh").is_none());
    server.get(&path).text().to_owned()
}

fn stop(server: &Server, started: &Reply) -> Reply {
    server.post(&page_of(started), &[], b"stop=Stop")
}

#[test]
fn a_bad_value_returns_the_filled_form_with_a_message_at_its_field() {
    let server = Server::start(&[]);
    for (name, values) in [
        ("t", &["10", "-3s", "0", ""][..]),
        ("qps", &["fast", "-50", "0", ""]),
        ("c", &["-3", "0"]),
        ("n", &["-5"]),
        ("url", &["htp://a/", ""]),
        ("H", &["A: b\r\nbroken"]),
        ("threshold", &["p99", "ttft.p99<1s"]),
    ] {
        for value in values {
            let reply = submit(&server, &[(name, value), ("labels", "kept \"<b>")]);
            let page = reply.text();
            assert_eq!(
                (reply.status, page.matches("class=\"mistake\"").count()),
                (400, 1),
                "{name}={value}"
            );
            assert!(
                page.contains(&format!("id=\"{name}-message\"")),
                "{name}={value}"
            );
            assert!(
                page.contains("value=\"kept ")
                    && !page.contains("<b>")
                    && !page.contains(&format!(" -{name} "))
            );
        }
    }
    assert!(
        server
            .get("/debug/metrics")
            .text()
            .contains("fortio_runs_total 0")
    );
}

#[test]
fn every_kind_of_target_gives_its_report() {
    let server = Server::start(&["-grpc-port", FREE, "-tcp-port", FREE, "-udp-port", FREE]);
    let [grpc, tcp, udp] =
        ["grpc", "tcp-echo", "udp-echo"].map(|name| server.address(name).to_string());
    for (url, protocol, expected) in [
        (format!("tcp://{tcp}"), "http", "TCP load"),
        (format!("udp://{udp}"), "http", "UDP load"),
        (grpc, "ping", "GRPC Ping load"),
        (format!("https://{}/", server.http()), "http", ">tls<"),
        (
            "http://127.0.0.1:1/".into(),
            "http",
            "The target did not answer",
        ),
        ("127.0.0.1:1".into(), "health", "id=\"url-message\""),
    ] {
        let page = report(
            &server,
            &submit(
                &server,
                &[("url", &url), ("protocol", protocol), ("t", "20ms")],
            ),
        );
        assert!(page.contains(expected), "{url}: {page}");
    }
}

#[test]
fn a_slow_rate_is_kept_and_a_payload_is_sent_as_typed() {
    let server = Server::start(&[]);
    let started = submit(
        &server,
        &[
            ("qps", "5"),
            ("t", "1s"),
            ("payload", "a\r\nb"),
            ("H", "X-Key: hunter2"),
        ],
    );
    let page = report(&server, &started);
    let file = page
        .split_once("href=\"data/")
        .unwrap()
        .1
        .split_once('"')
        .unwrap()
        .0;
    let result = server.get(&format!("/fortio/data/{file}")).json();
    assert_eq!(
        (&result["DurationHistogram"]["Count"], &result["Payload"]),
        (&5.into(), &"YQpi".into())
    );
    assert!(
        server
            .get(&format!("{}&again=on", page_of(&started)))
            .text()
            .contains("X-Key: hunter2")
    );
}

#[test]
fn a_form_sent_twice_starts_one_run_whose_values_only_its_sender_sees() {
    let server = Server::start(&[]);
    let values = [
        ("nonce", "1"),
        ("t", "60s"),
        ("qps", "10"),
        ("H", "X-Key: hunter2"),
        ("save", ""),
    ];
    let (first, second) = (submit(&server, &values), submit(&server, &values));
    assert_eq!(page_of(&first), page_of(&second));
    let overview = server.get("/fortio/");
    let listed = overview
        .text()
        .split_once("href=\"./?run=")
        .unwrap()
        .1
        .split_once('"')
        .unwrap()
        .0;
    assert!(
        !server
            .get(&format!("/fortio/?run={listed}&again=on"))
            .text()
            .contains("hunter2")
    );

    // A page from before a restart stops nothing.
    let stale = stop(&Server::start(&[]), &first);
    let elsewhere = server.post("/fortio/", &[], b"stop=Stop&run=0123");
    assert!(
        stale.status == 303
            && server
                .get(&page_of(&elsewhere))
                .text()
                .contains("That run has ended")
    );
    eventually(|| server.echoes() > 10);
    assert!(!server.get(&page_of(&first)).text().contains("Stopping"));
    assert!(report(&server, &stop(&server, &first)).contains("This result is not saved"));
}

#[test]
fn a_result_outlives_its_data_folder() {
    let outer = tempfile::tempdir().unwrap();
    let folder = outer.path().join("data");
    fs::create_dir(&folder).unwrap();
    let server = Server::start(&["-data-dir", folder.to_str().unwrap()]);
    let started = submit(&server, &[("t", "60s"), ("qps", "50")]);
    eventually(|| server.echoes() > 10);
    fs::rename(&folder, outer.path().join("moved")).unwrap();
    let page = report(&server, &stop(&server, &started));
    assert!(page.contains("The result was not saved") && page.contains("Latency by percentile"));
    assert!(
        server
            .get("/fortio/browse")
            .text()
            .contains("Latency by percentile")
    );
}

#[test]
fn saved_results_are_found_by_their_labels_and_told_apart() {
    let server = Server::start(&[]);
    fs::write(server.directory().join("package.json"), "{}").unwrap();
    assert!(!server.get("/fortio/browse").text().contains("package"));
    fs::copy(fortio_result("tcp"), server.directory().join("other.json")).unwrap();
    for changes in [("labels", "負荷テスト Größe"), ("X", "POST"), ("X", "GET")] {
        report(&server, &submit(&server, &[("n", "2"), changes]));
    }
    let found = server.get("/fortio/browse?s=gr%C3%B6%C3%9Fe+%E8%B2%A0%E8%8D%B7");
    assert_eq!(found.text().matches("<option").count(), 1);
    assert!(
        found
            .text()
            .contains("type=\"hidden\" name=\"s\" value=\"größe")
    );
    let all = server.get(&format!("/fortio/browse?s={}", server.http()));
    assert!(all.text().contains("POST http://") && all.text().contains("<small>GET 20"));
    let newest = server.get("/fortio/browse");
    assert!(newest.text().contains("<h2>20") && !newest.text().contains("package"));
}
