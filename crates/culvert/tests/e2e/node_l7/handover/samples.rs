//! The state of connections of every kind, as a real proxy offers it.
//!
//! With `CULVERT_WRITE_SAMPLES=FOLDER`, this makes the samples of a new version of the format.

use std::fs;
use std::path::PathBuf;

use culvert_codec::VERSION;

use super::{Fixture, Scripted, TCP_PORT, Via};
use crate::harness::frames::{Frames, PREFACE};
use crate::harness::wire::Wire;
use crate::harness::{CLIENT, SERVER, eventually};

#[test]
fn what_a_proxy_offers_is_read_and_written_unchanged() {
    let (fixture, database) = Fixture::denying("from: [{source: {namespaces: [sandbox]}}], ");
    let variables = [
        ("CULVERT_HTTP_METRICS", "true"),
        ("CULVERT_HTTP_ACCESS_LOG", "true"),
        ("ZTUNNEL_WORKER_THREADS", "1"),
    ];
    let old = fixture.node_at(101, &variables);
    let (mut wires, mut frames) = (Vec::new(), Vec::new());
    for via in [Via::Service, Via::Plaintext] {
        let inspected = || (fixture.call(via), fixture.httpbin.application.accept());
        let observed = || {
            let address = (fixture.httpbin.pod.ipv4(), TCP_PORT);
            let caller = match via {
                Via::Plaintext => fixture.outsider.enter(|| Wire::connect(address)),
                _ => fixture.web.call(address),
            };
            (caller, database.accept())
        };
        for connect in [&inspected as &dyn Fn() -> (Wire, Wire), &observed] {
            let (mut caller, mut application) = connect();
            caller.send(
                "POST /up HTTP/1.1\r\nHost: app\r\nTransfer-Encoding: chunked\r\n\r\n9\r\npart",
            );
            application.head();
            application.send("HTTP/1.1 200 OK\r\nContent-Length: 9\r\n\r\npart");
            caller.head();
            wires.push((caller, application));

            let (mut caller, mut application) = connect();
            application.send("220 mail ready\r\n");
            caller.expect("220 mail ready\r\n");
            caller.finish();
            wires.push((caller, application));

            let (mut caller, application) = connect();
            caller.send(&PREFACE[..2]);
            wires.push((caller, application));

            let (caller, application) = connect();
            let (mut caller, mut application) = Frames::pair(caller, application);
            caller.request(
                1,
                "POST",
                "/a.Chat/Talk",
                &[("content-type", "application/grpc")],
                false,
            );
            application.next();
            application.headers(1, &[(":status", "200")], false);
            caller.next();
            frames.push((caller, application));
        }
    }

    let scripted = Scripted::beside(&old);
    old.proxy.terminate();
    let mut samples = Vec::new();
    for (name, identity) in [("web", CLIENT), ("httpbin", SERVER)] {
        let (units, secrets) = eventually("a commit", || {
            let mut receiver = scripted.receiver(&fixture, name, identity);
            let units = receiver.next_offer().ok()?;
            let secrets = receiver.prepare(vec![None; units.len()]).ok()?;
            Some((units, secrets))
        });
        for (index, unit) in units.into_iter().enumerate() {
            assert!(culvert_proxy::recode_unit(&unit.state, VERSION).unwrap() == *unit.state);
            samples.push((format!("{name}-{index}"), unit));
        }
        if let Some(folder) = std::env::var_os("CULVERT_WRITE_SAMPLES").map(PathBuf::from) {
            fs::create_dir_all(&folder).unwrap();
            fs::write(folder.join("secrets"), &*secrets[0]).unwrap();
            for (name, unit) in &samples {
                fs::write(folder.join(name), &*unit.state).unwrap();
            }
        }
    }
    assert!(samples.len() >= 8, "{}", samples.len());
}
