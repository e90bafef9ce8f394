//! Decisions recorded from Envoy running the configuration that Istio builds.

use std::fs;
use std::path::{Path, PathBuf};
use std::time::{Duration, UNIX_EPOCH};

use culvert_policy::cases::{self, Expected, Request};
use culvert_policy::{
    Admission, Decision, Engine, Options, Reading, Resources, Scratch, Strictness, Traffic,
};
use culvert_yaml::File;

fn entries(folder: &str) -> Vec<PathBuf> {
    let folder = Path::new(env!("CARGO_MANIFEST_DIR")).join(folder);
    fs::read_dir(folder)
        .unwrap()
        .map(|entry| entry.unwrap().path())
        .collect()
}

#[test]
fn every_decision_is_istios() {
    let differences = differences(Strictness::Istio);
    assert!(differences.is_empty(), "{differences:#?}");
}

#[test]
fn by_default_only_an_unusual_path_or_an_unlisted_proxy_is_refused_where_istio_admits_it() {
    let differences = differences(Strictness::Strict);
    for difference in &differences {
        let Difference { request, .. } = difference;
        let http = request.http.as_ref().unwrap();
        let path = http
            .path
            .split('?')
            .next()
            .unwrap()
            .replace('\\', "/")
            .to_lowercase();
        let has_cause = match difference.reading {
            Some(Reading::Path) => path.contains("//") || path.contains(';'),
            Some(Reading::DecodedPath) => path.contains("%2f"),
            Some(Reading::OwnAddress) => {
                let is_forwarded_for = |name: &str| name.eq_ignore_ascii_case("x-forwarded-for");
                request.source.principal.is_none()
                    && http.headers.iter().any(|(name, _)| is_forwarded_for(name))
            }
            None => false,
        };
        assert!(has_cause, "{difference:#?}");
        let Difference {
            suite,
            istios,
            ours,
            ..
        } = difference;
        assert_eq!(
            (*istios, *ours),
            (Decision::Allow, Decision::Deny),
            "{} {}",
            suite.display(),
            request.id
        );
    }
    assert_eq!(differences.len(), 46);
}

#[derive(Debug)]
struct Difference {
    suite: PathBuf,
    request: Request,
    istios: Decision,
    ours: Decision,
    reading: Option<Reading>,
}

fn differences(strictness: Strictness) -> Vec<Difference> {
    let options = Options {
        strictness,
        ..Options::default()
    };
    let now = UNIX_EPOCH + Duration::from_secs(1_800_000_000);
    let scratch = &mut Scratch::new();
    let (mut count, mut differences) = (0, Vec::new());
    for suite in entries("tests/cases")
        .iter()
        .filter(|path| path.join("policies.yaml").exists())
    {
        let file = |name| File::read(&suite.join(name)).unwrap();
        let resources =
            Resources::parse(&[file("policies.yaml")], &options).unwrap_or_else(|e| panic!("{e}"));
        let workload = cases::read_workload(&file("workload.json")).unwrap();
        let indexed = Engine::compile(&resources, &[], &workload);
        let requests = cases::read_lines::<Request>(&file("requests.jsonl")).unwrap();
        let expected = cases::read_lines::<Expected>(&file("expected.jsonl")).unwrap();
        assert_eq!(requests.len(), expected.len());

        for ((_, request), (_, expected)) in requests.iter().zip(&expected) {
            count += 1;
            let connection = request.connection();
            let linear = indexed.linear();
            let [verdict, linear_verdict] = [&indexed, &linear].map(|engine| match &request.http {
                Some(http) => {
                    engine.check_http(&connection, &mut http.to_head().unwrap(), now, scratch)
                }
                None => engine.check_tcp(&connection, scratch),
            });
            assert_eq!(
                verdict,
                linear_verdict,
                "{} {}",
                suite.display(),
                request.id
            );
            // What the proxy settles before it reads a request must agree with the request's own verdict.
            let early = match indexed.admit(&connection, scratch) {
                Admission::Decided(verdict) => Some(verdict),
                Admission::Inspect => indexed.recheck(&connection, Traffic::Http, scratch).err(),
            };
            if let Some(early) = early
                && expected.decision != Decision::BadRequest
            {
                assert_eq!(
                    early.decision(),
                    expected.decision,
                    "{} {}",
                    suite.display(),
                    request.id
                );
            }
            if verdict.decision() != expected.decision {
                differences.push(Difference {
                    suite: suite.clone(),
                    request: request.clone(),
                    istios: expected.decision,
                    ours: verdict.decision(),
                    reading: verdict.reading,
                });
            }
        }
    }
    assert_eq!(count, 5182);
    differences
}

#[test]
fn every_invalid_file_is_refused_with_one_error_at_a_line() {
    let files = entries("tests/cases/invalid");
    assert_eq!(files.len(), 30);
    for path in files {
        let errors = Resources::parse(&[File::read(&path).unwrap()], &Options::default())
            .expect_err(path.to_str().unwrap());
        assert_eq!(errors.errors(), 1, "{errors}");
        assert!(
            errors
                .iter()
                .all(|error| error.line.is_some() && error.help.is_some()),
            "{errors}"
        );
    }
}
