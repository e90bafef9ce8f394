//! `-targets` and `-data`, and each endpoint's figures wherever they go.

use std::collections::BTreeSet;
use std::fs;

use serde_json::{Value, json};

use super::mock::{Mock, OK};
use super::{assert_contains, directory_with, load_at, run_at};
use crate::harness::{Server, loadgen};

fn counts(result: &Value) -> Value {
    let endpoints = result["Endpoints"].as_array().unwrap().iter();
    endpoints
        .map(|it| json!([it["Name"], it["Calls"], it["Errors"]]))
        .collect()
}

#[test]
fn targets_are_sent_as_written_to_each_origin() {
    let (first, second) = (Mock::answering(OK), Mock::answering(OK));
    let targets = format!(
        "GET /users/{{id}}?q={{Full Name}}\r\nX-Id: {{id}}\r\nX-Both: own\r\n\r\n\
         POST {}orders\r\nContent-Type: application/json\r\n@body.json\r\n",
        second.url()
    );
    let directory = directory_with(&[
        ("body.json", r#"{"id":{id},"name":"{full_name}"}"#),
        (
            "ids.csv",
            "\u{feff}id;full name\r\n1;\"A \"\"B\"\"\"\r\n22;é\r\n",
        ),
        ("headers", "X-Both: flag\r\nUser-Agent:\r\n"),
    ]);
    let utf16 = "\u{feff}".encode_utf16().chain(targets.encode_utf16());
    let utf16 = Vec::from_iter(utf16.flat_map(u16::to_le_bytes));
    fs::write(directory.path().join("targets"), utf16).unwrap();
    let flags = "-qps 0 -c 1 -n 6 -targets targets -data ids.csv -H @headers";
    let (result, _) = load_at(&directory, &format!("{flags} {}", first.url()), 0);

    let (one, two) = (first.address, second.address);
    let get = |id, name| {
        format!(
            "GET /users/{id}?q={name} HTTP/1.1\r\nHost: {one}\r\nX-Both: own\r\nX-Id: {id}\r\n\r\n"
        )
    };
    let rows = [get(1, "A%20%22B%22"), get(22, "%C3%A9")];
    assert_eq!(first.requests(), [&*rows[0], &rows[1], &rows[0]]);
    let expected = format!(
        "POST /orders HTTP/1.1\r\nHost: {two}\r\nX-Both: flag\r\nContent-Type: application/json\r\n\
         Content-Length: 25\r\n\r\n{}",
        r#"{"id":1,"name":"A \"B\""}"#
    );
    assert_eq!(second.requests()[0], expected);
    assert_eq!(result["SocketCount"], 2);
    assert_eq!(
        result["Endpoints"][1]["Name"],
        format!("POST http://{two}/orders")
    );
}

#[test]
fn each_endpoint_has_its_figures_in_rules_reports_merges_and_comparisons() {
    let server = Server::start(&[]);
    let targets = "# @name fast\n# @weight 6\n/fast\n\
                   # @name slow, really\n# @weight 3\n/?delay=30ms\n\
                   # @expect-status 404\n/gone?status=404\n";
    let directory = directory_with(&[
        ("mix", targets),
        ("slower", &targets.replace("30ms", "400ms")),
    ]);
    let (path, url) = (directory.path(), server.url("/"));
    let flags = "-qps 0 -c 2 -n 20 -h2 -targets mix";
    let (result, report) = load_at(&directory, &format!("{flags} -html a.html {url}"), 0);
    let expected = |times: u64| {
        json!([
            ["fast", 12 * times, 0],
            ["slow, really", 6 * times, 0],
            ["GET /gone?status=404", 2 * times, 0]
        ])
    };
    assert_eq!(counts(&result), expected(1));
    assert!(result["Endpoints"][1]["Times"]["schedule"]["Min"].as_f64() >= Some(0.03));
    assert_contains(&report, "  slow, really\n");
    assert_contains(
        &fs::read_to_string(path.join("a.html")).unwrap(),
        "slow, really",
    );
    fs::write(path.join("a.json"), result.to_string()).unwrap();

    for (rule, code, expected) in [
        (
            "p50{name:slow, really}>=30ms,errors{name:*}<=0",
            0,
            "passed",
        ),
        ("p50{name:*}<30ms", 3, "FAILED"),
        ("p50{name:slo}<1s", 1, "names no endpoint"),
    ] {
        let mut command = loadgen(&["load", "-timeout=60s", "-json=b.json", "-threshold", rule]);
        let output = command
            .args(flags.split(' '))
            .arg(&url)
            .current_dir(path)
            .output()
            .unwrap();
        assert_eq!(output.status.code(), Some(code), "{rule}");
        assert_contains(&String::from_utf8_lossy(&output.stderr), expected);
    }

    let (merged, log) = run_at(
        path,
        "merge -json - -endpoints-csv all.csv a.json b.json",
        0,
    );
    let merged: Value = serde_json::from_str(&merged).unwrap();
    assert_eq!(
        (counts(&merged), &merged["URL"]),
        (expected(2), &result["URL"])
    );
    assert_eq!(merged["Times"]["ttfb"]["Count"], 40);
    assert!(!log.contains("different endpoints"), "{log}");
    assert_contains(
        &fs::read_to_string(path.join("all.csv")).unwrap(),
        r#""slow, really",12,0,"#,
    );

    let flags = flags.replace("mix", "slower");
    run_at(
        path,
        &format!("load -timeout 60s -json c.json {flags} {url}"),
        0,
    );
    let (table, _) = run_at(
        path,
        "compare -max-regression p50{name:*}=150ms a.json c.json",
        3,
    );
    assert_contains(&table, "differs in its mix");
    assert_contains(
        &table,
        "Regression: c.json: p50 service time for slow, really went",
    );
    let (table, _) = run_at(
        path,
        "compare -max-regression p50{name:x}=1s a.json a.json",
        3,
    );
    assert_contains(&table, "no such endpoint");
}

#[test]
fn a_failing_endpoint_cannot_hide_among_the_others() {
    let server = Server::start(&[]);
    let directory = directory_with(&[("mix", "# @weight 199\n/\n# @name rare\n/?status=503")]);
    let flags = format!("-qps 0 -c 1 -n 200 -targets mix {}", server.url("/"));
    let (result, report) = load_at(
        &directory,
        &format!("-threshold p99{{name:rare}}<60s,p99<60s {flags}"),
        3,
    );
    assert_contains(&report, "{name:rare}<60s: FAILED (no call succeeded)");
    assert_eq!(result["Thresholds"][1]["Passed"], true);
    assert_eq!(
        result["Endpoints"][1]["ErrorCauses"],
        json!({"http-503": 1})
    );

    fs::write(directory.path().join("bad.json"), result.to_string()).unwrap();
    fs::write(
        directory.path().join("mix"),
        "# @weight 199\n/\n# @name rare\n/",
    )
    .unwrap();
    run_at(
        directory.path(),
        &format!("load -timeout 60s -json good.json {flags}"),
        0,
    );
    let (table, _) = run_at(
        directory.path(),
        "compare -max-regression errors=1%,p50{name:rare}=60s good.json bad.json",
        3,
    );
    assert_contains(&table, "Regression: bad.json: errors for rare went");
}

#[test]
fn a_search_holds_an_endpoints_rule_and_keeps_its_figures_for_each_trial() {
    let server = Server::start(&[]);
    let directory = directory_with(&[("mix", "/\n# @name slow\n/?delay=20ms")]);
    let flags =
        "-qps-search 40:80 -t 200ms -arrivals even -targets mix -threshold p50{name:slow}<20ms";
    let (result, _) = load_at(&directory, &format!("{flags} {}", server.url("/")), 3);
    assert_eq!(result["Search"]["HighestRate"], Value::Null);
    let slow = &result["Steps"][0]["Endpoints"][1]["Times"]["schedule"];
    assert!(slow["Percentiles"]["p50"].as_f64() >= Some(0.02) && slow["HDR"].is_null());
}

#[test]
fn rows_are_shared_among_threads_and_generators_or_drawn_by_a_seed() {
    let rows = String::from_iter((0..40).map(|row| format!("{row}\n")));
    let directory = directory_with(&[("ids.csv", &format!("id\n{rows}"))]);
    let sent = |flags: &str| {
        let mock = Mock::answering(OK);
        load_at(
            &directory,
            &format!("-qps 0 -data ids.csv {flags} {}{{id}}/", mock.url()),
            0,
        );
        let id = |request: String| request.split('/').nth(1).unwrap().parse::<u32>().unwrap();
        Vec::from_iter(mock.requests().into_iter().map(id))
    };
    assert_eq!(
        BTreeSet::from_iter(sent("-c 4 -gomaxprocs 4 -n 40")).len(),
        40
    );
    assert_eq!(sent("-c 1 -n 3 -data-part 2/10"), [1, 11, 21]);
    assert_eq!(sent("-c 1 -n 3 -data-part 2/30"), [1, 31, 1]);
    assert!(
        sent("-c 1 -n 9 -data-part 1/4 -data-order random")
            .iter()
            .all(|row| row % 4 == 0)
    );
    let random = |seed| sent(&format!("-c 1 -n 12 -data-order random -data-seed {seed}"));
    assert_eq!(random(1), random(1));
    assert_ne!(random(1), random(2));
}

#[test]
fn secrets_are_sent_and_never_saved_or_logged() {
    let mock = Mock::answering("HTTP/1.1 500 No\r\nContent-Length: 0\r\n\r\n");
    let targets = "POST {env:BASE}a/{env:SECRET}/{pin}?api_key=hunter2\nAuthorization: Bearer {env:SECRET}\nX-Key: hunter2";
    let directory = directory_with(&[("mix", targets), ("pins.csv", "pin\nhunter2")]);
    for flags in [
        "-targets mix",
        "-H X-A:{env:SECRET} {env:BASE}{env:SECRET}/{pin}",
    ] {
        let line = format!(
            "load -qps 0 -c 1 -n 1 -timeout 60s -json - -html r.html -data pins.csv -payload {{env:SECRET}} {flags}"
        );
        let mut command = loadgen(&Vec::from_iter(line.split(' ')));
        command.env("SECRET", "hunter2").env("BASE", mock.url());
        let output = command.current_dir(&directory).output().unwrap();
        let page = fs::read(directory.path().join("r.html")).unwrap();
        let all = String::from_utf8([output.stdout, output.stderr, page].concat()).unwrap();
        assert!(output.status.success() && !all.contains("hunter2"), "{all}");
    }
    let sent = Vec::from_iter(
        mock.requests()
            .iter()
            .map(|it| it.matches("hunter2").count()),
    );
    assert_eq!(sent, [6, 4]);
}

#[test]
fn a_run_over_http_reads_neither_the_servers_environment_nor_its_files() {
    let (server, mock) = (Server::start(&[]), Mock::answering(OK));
    let run = format!("/fortio/rest/run?n=1&c=1&timeout=60s&url={}", mock.url());
    assert_eq!(
        server
            .get(&format!("{run}&payload=%7Benv:CANARY%7D"))
            .status,
        200
    );
    assert!(mock.requests()[0].ends_with("{env:CANARY}"));
    fs::write(server.directory().join("headers"), "A: b").unwrap();
    for more in ["H=@headers", "targets=headers", "data=headers"] {
        assert_eq!(server.get(&format!("{run}&{more}")).status, 400, "{more}");
    }
}

#[test]
fn a_har_file_is_replayed_only_to_the_hosts_that_are_named() {
    let mock = Mock::answering(OK);
    let header = |name, value| json!({"name": name, "value": value});
    let har = json!({"log": {"entries": [
        {"request": {"method": "GET", "url": "data:image/png;base64,AA"}},
        {"request": {"method": "GET", "url": "https://tracker.invalid/t"}},
        {"request": {
            "method": "POST",
            "url": format!("{}login;id=1?user=me", mock.url()),
            "headers": [header(":path", "/"), header("Cookie", "old"), header("cookie", "older"), header("User-Agent", "{env:HOME}"),
                        header("Content-Length", "99"), header("If-None-Match", "1")],
            "postData": {"mimeType": "text/plain", "text": "{uuid}"},
        }},
    ]}});
    let directory = directory_with(&[("page.har", &har.to_string())]);
    let (_, log) = run_at(directory.path(), "load -targets page.har", 1);
    assert_contains(&log, "-har-hosts, from 127.0.0.1, tracker.invalid");
    let flags = "-qps 0 -c 1 -n 1 -targets page.har -har-hosts 127.0.0.1 -H Cookie:new";
    assert_eq!(
        counts(&load_at(&directory, flags, 0).0),
        json!([["POST /login", 1, 0]])
    );
    let expected = format!(
        "POST /login;id=1?user=me HTTP/1.1\r\nHost: {}\r\nCookie: new\r\nUser-Agent: {{env:HOME}}\r\n\
         Content-Type: text/plain\r\nContent-Length: 6\r\n\r\n{{uuid}}",
        mock.address
    );
    assert_eq!(mock.requests(), [expected]);

    let flags = flags.replace(" -H Cookie:new", "");
    load_at(&directory, &flags, 0);
    assert_contains(&mock.requests()[1], "Cookie: old; older\r\n");
    let (_, log) = run_at(directory.path(), &format!("load {flags} -payload a"), 1);
    assert_contains(&log, "the payload has no effect");
}

#[test]
fn targets_are_read_from_standard_input() {
    let mock = Mock::answering(OK);
    let directory = directory_with(&[("mix", &format!("GET {}piped", mock.url()))]);
    let mut command = loadgen(&["load", "-qps", "0", "-c", "1", "-n", "1", "-targets", "-"]);
    command.stdin(fs::File::open(directory.path().join("mix")).unwrap());
    assert!(command.output().unwrap().status.success());
    assert_contains(&mock.requests()[0], "GET /piped ");
}

#[test]
fn targets_beyond_a_thousand_names_share_one() {
    let server = Server::start(&[]);
    let urls = String::from_iter((0..1100).map(|id| format!("/{id}?a=b\n")));
    let directory = directory_with(&[("urls", &format!("{urls}# @name last\n/"))]);
    let flags = format!("-qps 0 -c 1 -n 3 -targets urls {}", server.url("/"));
    let endpoints = counts(&load_at(&directory, &flags, 0).0);
    assert_eq!(endpoints[0], json!(["GET /0", 1, 0]));
    assert_eq!([&endpoints[998][0], &endpoints[999][0]], ["others", "last"]);
}

#[test]
fn a_mistake_names_its_line_before_anything_is_sent() {
    let mock = Mock::answering(OK);
    for (second, flags, expected) in [
        ("/{id}", "", "mix: line 2: bad target"),
        (
            "/{idd}",
            " -data ids.csv",
            "mix: line 2: ids.csv has no column {idd}",
        ),
        ("/{env:LOADGEN_UNSET}", "", "LOADGEN_UNSET is not set"),
        ("POST /\n@missing", "", "mix: line 2: cannot read missing"),
        ("http://a:0/", "", "mix: line 2"),
        (
            "http://{id}/",
            " -data ids.csv",
            "only the path and the query",
        ),
        ("/", " -data ids.csv", "-data has no effect"),
        ("POST /\n@body", "", "{id} needs a CSV file"),
        (
            "/{id}",
            " -data ids.csv -user {id}:a",
            "-user is not filled",
        ),
        (
            "/{id}",
            " -data ids.csv -expect-json $.id=={id}",
            "a check is not filled",
        ),
        ("/{id}/{uuid}", " -data ids.csv", "write {UUID}"),
        (
            "/{id}",
            " -data ids.csv -data-part 2/2",
            "no row for -data-part",
        ),
    ] {
        let directory = directory_with(&[
            ("mix", &format!("/\n{second}")),
            ("ids.csv", "id,uuid\n1,2"),
            ("body", r#"{"a":"{id}"}"#),
        ]);
        let line = format!("load -targets mix{flags} {}", mock.url());
        assert_contains(&run_at(directory.path(), &line, 1).1, expected);
    }
    assert_eq!(mock.requests(), [""; 0]);
}

#[test]
fn a_body_from_windows_and_a_variable_in_a_query_are_escaped_and_no_input_is_overwritten() {
    let mock = Mock::answering(OK);
    let body = "\u{feff}{\"n\":\"{n}\"}";
    let directory = directory_with(&[("d.csv", "n\na\"b"), ("utf8", body)]);
    let utf16 = Vec::from_iter(body.encode_utf16().flat_map(u16::to_le_bytes));
    fs::write(directory.path().join("utf16"), utf16).unwrap();
    let url = format!("{}?k={{env:K}}&z=1", mock.url());
    for (file, page, code) in [
        ("utf8", "page", 0),
        ("utf16", "page", 0),
        ("utf8", "utf8", 2),
    ] {
        let mut command = loadgen(&[
            "load",
            "-qps=0",
            "-c=1",
            "-n=1",
            "-timeout=60s",
            "-data=d.csv",
        ]);
        command
            .args(["-payload-file", file, "-html", page, &url])
            .env("K", "a+&#");
        assert_eq!(
            command
                .current_dir(&directory)
                .output()
                .unwrap()
                .status
                .code(),
            Some(code)
        );
    }
    let is_right = |it: &String| {
        it.starts_with("POST /?k=a%2B%26%23&z=1 ") && it.ends_with("\n{\"n\":\"a\\\"b\"}")
    };
    assert_eq!(
        Vec::from_iter(mock.requests().iter().map(is_right)),
        [true; 2]
    );
}
