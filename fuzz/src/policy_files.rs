//! Files of Istio resources: what is accepted, what is said of the rest, and what they decide.

use std::time::UNIX_EPOCH;

use culvert_mesh::service_entry::{self, ServiceEntry};
use culvert_policy::{Admission, Decision, Engine, Options, Resources, Scratch, Traffic, Workload};
use culvert_yaml::File;

use crate::request_text::{connections, request};

/// A policy file. It must decide alike with and without the index, and however it was saved.
pub fn check(input: &[u8]) {
    let decisions = decide(input);
    let (problems, _) = service_entry::validate(&[File::new("p.yaml", input)], &options());
    // Each has a snippet of the file, which must not be able to drive a terminal.
    assert!(!problems.to_string().contains('\x1b'));
    assert!(problems.iter().all(|it| !it.one_line().contains('\n')));
    assert!(
        decisions.is_some() || problems.errors() > 0,
        "valid, yet refused"
    );

    if let Ok(text) = str::from_utf8(input)
        && !text.contains(['\0', '\r', '\u{feff}'])
    {
        let windows = format!("\u{feff}{}", text.replace('\n', "\r\n"));
        let saved = Vec::from_iter(windows.encode_utf16().flat_map(u16::to_le_bytes));
        assert_eq!(decide(&saved), decisions, "UTF-16 or CRLF changes it");
    }
}

fn options() -> Options {
    Options {
        default_namespace: Some("foo".into()),
        ..Options::default()
    }
}

/// `None` if the file is refused.
fn decide(file: &[u8]) -> Option<Vec<Decision>> {
    let files = [File::new("p.yaml", file)];
    let (resources, _) = Resources::parse_with::<ServiceEntry>(&files, &options()).ok()?;
    let workload = Workload {
        namespace: "foo".into(),
        labels: [("app".into(), "web".into())].into(),
        ..Workload::default()
    };
    let engine = Engine::compile(&resources, &[], &workload);
    let (linear, mut scratch) = (engine.linear(), Scratch::new());
    let mut decisions = Vec::new();
    for connection in &connections() {
        let opaque = engine.check_tcp(connection, &mut scratch);
        assert_eq!(opaque, linear.check_tcp(connection, &mut scratch));
        decisions.push(opaque.decision());

        let admission = engine.admit(connection, &mut scratch);
        let open = engine.recheck(connection, Traffic::Http, &mut scratch);
        for head in ["GET /", "POST /api/a/b\nhost:web.foo:80\nx-a:1\nx-a:abc"] {
            let request = || request(head.as_bytes()).unwrap();
            let verdict = engine.check_http(connection, &mut request(), UNIX_EPOCH, &mut scratch);
            let explained = linear.explain(connection, Some(&mut request()), UNIX_EPOCH);
            assert_eq!(verdict, explained.verdict);
            if let Admission::Decided(early) = admission {
                assert_eq!(early.is_allowed(), verdict.is_allowed());
            }
            assert!(open.is_ok() || !verdict.is_allowed());
            decisions.push(verdict.decision());
        }
    }
    Some(decisions)
}
