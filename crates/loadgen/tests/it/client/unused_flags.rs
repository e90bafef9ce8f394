//! A flag works or is refused. Where Fortio's scripts pass one that does not apply, it gets a warning.

use std::fs;

use tempfile::TempDir;

use super::mock::{Mock, OK};
use super::{assert_contains, every_server, run, run_at};
use crate::harness::{Server, fortio_result};

#[test]
fn a_flag_that_would_be_ignored_is_refused() {
    let (directory, mock) = (TempDir::new().unwrap(), Mock::answering(OK));
    let result = fortio_result("http-fixed");
    for (line, named) in [
        (
            "load -grpc-method a.B/C URL",
            "-grpc-method is for gRPC; add -grpc",
        ),
        ("load -ping URL", "-ping is for gRPC"),
        ("load -healthservice db URL", "-healthservice is for gRPC"),
        (
            "load -grpc -ping -grpc-method a.B/C URL",
            "-grpc-method has",
        ),
        ("load -stream URL", "-stream has"),
        ("load -qps 50 -qps-steps 1,2 URL", "-qps has"),
        ("load -qps 50 -bulk tcp://HOST", "-qps has"),
        ("load -discard-port 127.0.0.1:0 URL", "-discard-port has"),
        ("curl -grpc URL", "-grpc has no effect on `curl`"),
        ("curl -json out URL", "-json has"),
        ("load -curl -html out URL", "-html has"),
        ("curl -arrivals even URL", "-arrivals has"),
        ("grpcping -grpc-method a.B/C HOST", "-grpc-method has"),
        ("grpcping -a HOST", "-a has"),
        ("nc -hbone HOST HOST", "-hbone has"),
        ("proxies -html out", "-html has"),
        (
            "compare -json out FILE FILE",
            "-json has no effect on `compare`",
        ),
        ("compare -labels x FILE FILE", "-labels has"),
        ("export -json out -csv csv FILE", "-json has"),
        ("merge -a FILE", "-a has"),
        (
            "report -html out -http-port 127.0.0.1:0 FILE",
            "-http-port has",
        ),
        ("report -html out -data-dir other FILE", "-data-dir has"),
    ] {
        let line = line
            .replace("URL", &mock.url())
            .replace("HOST", &mock.address.to_string())
            .replace("FILE", result.to_str().unwrap());
        assert_contains(&run_at(directory.path(), &line, 2).1, named);
    }
    assert_eq!(mock.requests(), [""; 0]);
    assert_eq!(fs::read_dir(&directory).unwrap().count(), 0);
}

#[test]
fn fortios_command_lines_run_and_each_idle_flag_is_named() {
    let server = every_server();
    let (http, grpc) = (server.url("/"), server.address("grpc"));
    let tcp = server.address("tcp-echo");
    let istio = "load -n 1 -H=A:b -jitter=False -uniform=True -keepalive=False -httpbufferkb=128";
    for (line, idle) in [
        (format!("{istio} -timeout 60s {http}"), &[][..]),
        (
            format!("{istio} -grpc -ping -payload-size 9 {grpc}"),
            &["keepalive"],
        ),
        (
            format!("{istio} -cacert ca.pem tcp://{tcp}"),
            &["H", "keepalive", "cacert"],
        ),
        (
            format!("load -n 1 -keepalive=True -s 1 -ping=false tcp://{tcp}"),
            &[],
        ),
        (
            format!("load -n 1 -qps 0 -jitter -halfclose {http}"),
            &["jitter", "halfclose"],
        ),
        (
            format!("load -n 1 -grpc -health -payload x {grpc}"),
            &["payload"],
        ),
        (format!("load -curl -qps 5 -timeout 60s {http}"), &["qps"]),
        (
            format!("grpcping -n 1 -c 2 -healthservice x {grpc}"),
            &["c", "healthservice"],
        ),
    ] {
        let (_, text) = run(&line, 0);
        let warnings = text.lines().filter_map(|line| {
            let (name, _) = line
                .split_once(r#""msg":"-"#)?
                .1
                .split_once(" has no effect")?;
            Some(name)
        });
        assert_eq!(Vec::from_iter(warnings), idle, "{line}");
    }
    let report = Server::command("report", &[]);
    assert_contains(
        &report.log.join("\n"),
        "-grpc-port has no effect on `report`",
    );
}
