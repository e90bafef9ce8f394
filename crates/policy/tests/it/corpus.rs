//! Decisions recorded from Envoy running the configuration that Istio builds.

use std::fs;
use std::path::{Path, PathBuf};
use std::time::{Duration, UNIX_EPOCH};

use culvert_policy::cases::{self, Expected, Request};
use culvert_policy::input::File;
use culvert_policy::{Admission, Decision, Engine, Options, Resources, Scratch};

fn entries(folder: &str) -> Vec<PathBuf> {
    let folder = Path::new(env!("CARGO_MANIFEST_DIR")).join(folder);
    fs::read_dir(folder)
        .unwrap()
        .map(|entry| entry.unwrap().path())
        .collect()
}

#[test]
fn every_decision_is_istios() {
    let now = UNIX_EPOCH + Duration::from_secs(1_800_000_000);
    let scratch = &mut Scratch::new();
    let (mut count, mut wrong) = (0, Vec::new());
    for suite in entries("tests/cases")
        .iter()
        .filter(|path| path.join("policies.yaml").exists())
    {
        let file = |name| File::read(&suite.join(name)).unwrap();
        let resources = Resources::parse(&[file("policies.yaml")], &Options::default())
            .unwrap_or_else(|e| panic!("{e}"));
        let workload = cases::read_workload(&file("workload.json")).unwrap();
        let indexed = Engine::compile(&resources, &[], &workload).unwrap();
        let requests = cases::read_lines::<Request>(&file("requests.jsonl")).unwrap();
        let expected = cases::read_lines::<Expected>(&file("expected.jsonl")).unwrap();
        assert_eq!(requests.len(), expected.len());

        for ((_, request), (_, expected)) in requests.iter().zip(&expected) {
            count += 1;
            let connection = request.connection();
            for engine in [&indexed, &indexed.linear()] {
                let verdict = match &request.http {
                    Some(http) => {
                        engine.check_http(&connection, &mut http.to_parts().unwrap(), now, scratch)
                    }
                    None => engine.check_tcp(&connection, scratch),
                };
                // What the proxy settles before it reads a request must agree with the request's own verdict.
                let is_admitted_rightly = match engine.admit(&connection, scratch) {
                    _ if expected.decision == Decision::BadRequest => true,
                    Admission::Relay(early) | Admission::Refuse(early) => {
                        early.decision() == expected.decision
                    }
                    Admission::Inspect => true,
                };
                if verdict.decision() != expected.decision || !is_admitted_rightly {
                    wrong.push(format!(
                        "{} {}: wanted {}: {verdict}",
                        suite.display(),
                        request.id,
                        expected.decision
                    ));
                }
            }
        }
    }
    assert!(wrong.is_empty(), "{}", wrong.join("\n"));
    assert_eq!(count, 5182);
}

#[test]
fn every_invalid_file_is_refused_with_one_error_at_a_line() {
    let files = entries("tests/cases/invalid");
    assert_eq!(files.len(), 30);
    for path in files {
        let errors = Resources::load(&path, &Options::default()).expect_err(path.to_str().unwrap());
        assert_eq!(errors.errors(), 1, "{errors}");
        assert!(
            errors
                .iter()
                .all(|error| error.line.is_some() && error.help.is_some()),
            "{errors}"
        );
    }
}
