//! The REST API, the run form and the fetchers.

use culvert_results::RunResult;
use serde_json::{Value, json};

use crate::harness::{FREE, Server, eventually};

/// Starts an endless run that is saved, and waits for its first calls.
fn start_endless(server: &Server) -> Value {
    let reply = server.get(&format!(
        "/fortio/rest/run?url={}&t=on&qps=50&async=on&save=on&labels=a+b",
        server.url("/")
    ));
    assert_eq!(reply.status, 200, "{}", reply.text());
    // Four calls are the warm-up.
    eventually(|| server.echoes() > 8);
    reply.json()
}

#[test]
fn a_run_replies_with_its_result_for_every_protocol() {
    let server = Server::start(&["-grpc-port", FREE, "-tcp-port", FREE, "-udp-port", FREE]);
    for (params, codes) in [
        (
            json!({"url": server.url("/?status=503")}),
            json!({"503": 6}),
        ),
        (
            json!({"url": server.url("/"), "h2": "on", "payload": "hi"}),
            json!({"200": 6}),
        ),
        (
            json!({"url": server.address("grpc"), "runner": "grpc", "ping": "on"}),
            json!({"SERVING": 6}),
        ),
        (
            json!({"url": format!("tcp://{}", server.address("tcp-echo"))}),
            json!({"OK": 6}),
        ),
        (
            json!({"url": format!("udp://{}", server.address("udp-echo")), "timeout": "30s"}),
            json!({"OK": 6}),
        ),
    ] {
        let body = json!({"metadata": params}).to_string();
        let result = server
            .post(
                "/fortio/rest/run?jsonPath=.metadata&n=6&c=2&qps=-1",
                &[],
                body.as_bytes(),
            )
            .json();
        assert_eq!(
            (&result["RetCodes"], &result["RequestedQPS"]),
            (&codes, &json!("max")),
            "{result}"
        );
        assert_eq!(result["Labels"], "");
    }
    let stop = server.get("/fortio/rest/stop");
    assert_eq!(
        stop.text(),
        r#"{"message":"stopping","RunID":0,"Count":0,"ResultID":"","ResultURL":""}"#
    );
    assert_eq!(server.directory().read_dir().unwrap().count(), 0);
}

#[test]
fn an_endless_run_is_listed_stopped_and_saved() {
    let server = Server::start(&[]);
    let started = start_endless(&server);
    assert_eq!(
        (&started["message"], &started["RunID"]),
        (&json!("started"), &json!(1))
    );
    let id = started["ResultID"].as_str().unwrap();
    assert!(id.ends_with("_1_a_b"), "{id}");
    assert_eq!(
        started["ResultURL"],
        format!("http://localhost/fortio/data/{id}.json")
    );

    let status = &server.get("/fortio/rest/status").json()["Statuses"]["1"];
    assert_eq!(
        (&status["State"], &status["RunnerOptions"]["QPS"]),
        (&json!(2), &json!(50))
    );
    assert!(
        server
            .get("/debug/metrics")
            .text()
            .contains("\nfortio_running 1\n")
    );
    assert_eq!(server.get("/fortio/rest/stop?runid=one").status, 400);
    assert_eq!(server.get("/fortio/rest/stop?runid=2").json()["Count"], 0);

    let stopped = server.get("/fortio/rest/stop?runid=1&wait=on").json();
    assert_eq!(
        (&stopped["message"], &stopped["ResultID"]),
        (&json!("stopped"), &json!(id))
    );
    assert_eq!(
        server.get("/fortio/rest/status").json(),
        json!({"Statuses": {}})
    );
    let saved = server.get(&format!("/fortio/data/{id}.json")).json();
    assert_eq!(
        (&saved["ID"], &saved["RequestedDuration"]),
        (&json!(id), &json!("until stop"))
    );
}

#[test]
fn an_open_loop_and_its_thresholds_work() {
    let server = Server::start(&[]);
    let run = |rule: &str| {
        let query = format!(
            "arrivals=poisson&qps=200&n=10&timeout=30s&threshold=errors%3C1%25&threshold={rule}"
        );
        server.get(&format!("/fortio/rest/run?{query}&url={}", server.url("/")))
    };
    let (met, missed) = (run("p50%3C1m"), run("p50%3C1us"));
    assert_eq!([met.status, missed.status], [200, 422], "{}", met.text());
    assert_eq!(met.json()["Arrivals"], "poisson");
    assert_eq!(met.json()["Thresholds"].as_array().unwrap().len(), 2);
    assert_eq!(missed.json()["exception"], "p50<1us");
    assert_eq!(RunResult::from_json(&missed.body).unwrap().calls(), 10);
}

#[test]
fn a_run_that_is_stopped_in_its_warm_up_saves_nothing() {
    let server = Server::start(&[]);
    server.get(&format!(
        "/fortio/rest/run?warmup=1m&async=on&save=on&url={}",
        server.url("/")
    ));
    eventually(|| server.echoes() > 0);
    let stopped = server.get("/fortio/rest/stop?wait=on").json();
    assert_eq!(
        [&stopped["Count"], &stopped["ResultURL"]],
        [&json!(1), &json!("")]
    );
    assert_eq!(server.directory().read_dir().unwrap().count(), 0);
}

#[test]
fn a_result_that_cannot_be_saved_is_an_error_and_is_not_lost() {
    let directory = tempfile::tempdir().unwrap();
    let server = Server::start(&["-data-dir", directory.path().to_str().unwrap()]);
    let id = start_endless(&server)["ResultID"]
        .as_str()
        .unwrap()
        .to_owned();
    std::thread::scope(|scope| {
        let run = format!(
            "/fortio/rest/run?t=on&c=1&save=on&url={}",
            server.url("/?status=503")
        );
        let server = &server;
        let waiting = scope.spawn(move || server.get(&run));
        eventually(|| server.get("/fortio/rest/status").json()["Statuses"]["2"].is_object());
        directory.close().unwrap();

        let stopped = server.get("/fortio/rest/stop?runid=1&wait=on");
        assert!(
            stopped.status == 500 && stopped.text().contains(&id),
            "{}",
            stopped.text()
        );
        let kept = server.get(&format!("/fortio/data/{id}.json"));
        assert!(RunResult::from_json(&kept.body).unwrap().calls() > 0);

        let so_far = server.echoes();
        eventually(|| server.echoes() > so_far + 2);
        server.get("/fortio/rest/stop");
        let reply = waiting.join().unwrap();
        assert_eq!((reply.status, &reply.json()["error"]), (500, &json!(true)));
        assert!(RunResult::from_json(&reply.body).unwrap().calls() > 0);
    });
}

#[test]
fn stopping_the_server_saves_its_runs() {
    let mut server = Server::start(&[]);
    let id = start_endless(&server)["ResultID"]
        .as_str()
        .unwrap()
        .to_owned();
    assert!(server.terminate().success());
    RunResult::read(server.directory().join(id + ".json")).unwrap();
}

#[test]
fn a_bad_request_names_its_fault_and_starts_nothing() {
    let server = Server::start(&["-data-dir=absent"]);
    let run = format!("/fortio/rest/run?async=on&url={}", server.url("/"));
    for (target, body, fault) in [
        ("/fortio/rest/run".to_owned(), "", "URL is required"),
        (format!("{run}&t=5"), "", "-t"),
        (format!("{run}&qps=fast"), "", "fast"),
        (format!("{run}&H=nocolon"), "", "nocolon"),
        (format!("{run}&save=on"), "", "absent"),
        (format!("{run}&qsp=5"), "", "qsp"),
        (format!("{run}&uniform=yes"), "", "on or off"),
        (format!("{run}&ping=on"), "", "runner=grpc"),
        (format!("{run}&grpc-method=a/b"), "", "is for gRPC"),
        (format!("{run}&threshold=soon"), "", "soon"),
        (run.clone(), r#"{"qsp": 5}"#, "qsp"),
        (
            format!("{run}&jsonPath=a"),
            r#"{"a": {"keepalive": false}}"#,
            "keepalive",
        ),
        ("/fortio/rest/stop?id=1".to_owned(), "", "runid"),
        (format!("{run}&jsonPath=.a"), "{}", "not found in json"),
        (run, "{", "deserialization"),
    ] {
        let reply = server.post(&target, &[], body.as_bytes());
        assert_eq!(
            (reply.status, &reply.json()["error"]),
            (400, &json!(true)),
            "{target}"
        );
        assert!(reply.text().contains(fault), "{}", reply.text());
    }
    assert!(
        server
            .get("/debug/metrics")
            .text()
            .contains("\nfortio_runs_total 0\n")
    );
}

#[test]
fn the_form_starts_and_stops_runs() {
    let server = Server::start(&["-ui-path=/ui"]);
    assert_eq!(server.get("/ui").header("Location"), Some("/ui/"));
    let form = format!(
        "load=Start&save=on&n=2&qps=-1&c=1&labels=formal&url={}",
        server.url("/")
    );
    let reply = server.post("/ui/", &["Origin: http://localhost"], form.as_bytes());
    let report = server.get(&format!("/ui/{}", reply.header("Location").unwrap()));
    assert!(report.text().contains("Latency by percentile") && report.text().contains("formal"));

    server.get(&format!(
        "/ui/rest/run?async=on&t=on&url={}",
        server.url("/")
    ));
    assert!(server.get("/ui/").text().contains("Run 2 is in progress"));
    assert_eq!(server.post("/ui/", &[], b"stop=Stop&runid=2").status, 303);
    eventually(|| !server.get("/ui/").text().contains("in progress"));
}

#[test]
fn fetch_passes_a_reply_on() {
    let (server, origin) = (Server::start(&[]), Server::start(&[]));
    let reply = server.get(&format!(
        "/fortio/fetch/{}/x?status=404&size=3&header=A:b&next=http://a",
        origin.http()
    ));
    assert_eq!(
        (reply.status, reply.body.len(), reply.header("A")),
        (404, 3, Some("b"))
    );
    let reply = server.post(
        &format!(
            "/fortio/fetch2/?url={}&payload=hi&H=B:c",
            origin.url("/debug")
        ),
        &["X-Request-Id: 9"],
        b"",
    );
    assert!(
        ["POST /debug", "B: c", "X-Request-Id: 9", "\nhi\n"]
            .iter()
            .all(|text| reply.text().contains(text))
    );
    assert_eq!(server.get("/fortio/fetch2/?url=file://x/y").status, 400);
    assert_eq!(
        server.get("/fortio/rest/dns?name=127.0.0.1").json()["IPv4"],
        json!(["127.0.0.1"])
    );
}
