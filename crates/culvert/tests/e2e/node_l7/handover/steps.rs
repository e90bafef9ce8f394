//! The test plays one end of the channel against a real proxy, and dies or stops at each step.

use culvert_handover::{Error, Offered, Pod, Sender};
use culvert_testkit::cni::pod_uid;

use super::{Fixture, Scripted, stop};
use crate::harness::cluster::ConnectionEnds;
use crate::harness::wire::{Application, End};
use crate::harness::{DEADLINE, SERVER, STRANGER, eventually};

#[test]
fn a_receiver_that_dies_or_stops_before_the_commit_costs_nothing() {
    let (fixture, database) = Fixture::with_two_ports();
    let mut old = fixture.node_at(101, &[]);
    let mut flows = [true, false].map(|is_tunnelled| fixture.tcp(&database, is_tunnelled));
    let scripted = Scripted::beside(&old);
    old.proxy.terminate();

    let credentials = fixture.cluster.ca.credentials(SERVER);
    let caller = || scripted.caller("httpbin");
    let receiver = || scripted.receiver(&fixture, "httpbin", SERVER);
    let offered = || {
        let mut receiver = receiver();
        let units = receiver.next_offer().unwrap();
        (receiver, units)
    };
    let steps: [&dyn Fn() -> Box<dyn std::any::Any>; 4] = [
        &|| Box::new(caller()),
        &|| Box::new(caller().prove(&credentials).unwrap()),
        &|| Box::new(receiver()),
        &|| Box::new(offered()),
    ];
    for step in steps {
        drop(step());
        flows.iter_mut().for_each(ConnectionEnds::converse);
        let _stopped = step();
        flows.iter_mut().for_each(ConnectionEnds::converse);
    }

    // It wakes up after the offer has been withdrawn, and gets no secret.
    let (mut late, units) = offered();
    flows.iter_mut().for_each(ConnectionEnds::converse);
    assert!(late.prepare(vec![None; units.len()]).is_err());
    let (mut refusing, units) = offered();
    let refusals = vec![Some("no".to_owned()); units.len()];
    assert!(refusing.prepare(refusals).unwrap().is_empty());
    drop((late, refusing, scripted));
    flows.iter_mut().for_each(ConnectionEnds::converse);

    let _new = fixture.node_at(102, &[]);
    assert!(old.process.proxy.wait_for_exit().success());
    flows.iter_mut().for_each(ConnectionEnds::converse);
}

#[test]
fn after_the_commit_the_sender_keeps_nothing_and_a_dead_receivers_flows_are_reset() {
    let (fixture, database) = Fixture::with_two_ports();
    let old = fixture.node_at(101, &[("RUST_LOG", "trace")]);
    let flows = [true, false].map(|is_tunnelled| fixture.tcp(&database, is_tunnelled));
    // This keeps the process there to be searched.
    let external = (fixture.outsider).enter(|| Application::bind("0.0.0.0:0"));
    let _open = (
        fixture
            .web
            .call((fixture.outsider.ipv4(), external.address().port())),
        external.accept(),
    );
    let scripted = Scripted::beside(&old);
    old.proxy.terminate();

    let (mut receiver, units, secrets) = eventually("a commit", || {
        let mut receiver = scripted.receiver(&fixture, "httpbin", SERVER);
        let units = receiver.next_offer().ok()?;
        let secrets = receiver.prepare(vec![None; units.len()]).ok()?;
        Some((receiver, units, secrets))
    });
    let mut all = vec![(units, secrets)];
    // The pod's connections may be on two workers.
    while receiver.report_running().is_ok()
        && let Ok(units) = receiver.next_offer()
    {
        let secrets = receiver.prepare(vec![None; units.len()]).unwrap();
        all.push((units, secrets));
    }
    let secret = all
        .iter()
        .flat_map(|(_, it)| it)
        .find(|it| !it.is_empty())
        .unwrap()
        .clone();
    for (units, _) in &all {
        let holds = |unit: &Offered| {
            secret[30..60]
                .windows(16)
                .any(|part| unit.state.windows(16).any(|it| it == part))
        };
        assert!(!units.iter().any(holds), "a secret was in the offer");
    }
    drop(all);
    for mut flow in flows {
        assert_eq!(flow.server.rest(), (String::new(), End::Reset));
        assert_eq!(flow.client.rest(), (String::new(), End::Reset));
    }
    // The tunnel's other end was in the same process, and has gone with the reset.
    eventually("the secret to be wiped", || {
        (!old.proxy.heap_holds(&secret[30..60])).then_some(())
    });
}

#[test]
fn a_sender_that_dies_or_stops_before_the_commit_has_its_sockets_left_alone() {
    let (fixture, database) = Fixture::with_two_ports();
    let mut old = fixture.node_at(101, &[]);
    let mut flows = [true, false].map(|is_tunnelled| fixture.tcp(&database, is_tunnelled));
    let scripted = Scripted::beside(&old);
    old.proxy.terminate();
    // A real offer, which is withdrawn. It is replayed while the old proxy serves on.
    let units = scripted
        .receiver(&fixture, "httpbin", SERVER)
        .next_offer()
        .unwrap();
    let copies = || {
        Vec::from_iter(units.iter().map(|unit| Offered {
            state: unit.state.clone(),
            sockets: Vec::from_iter(unit.sockets.iter().map(|it| it.try_clone().unwrap())),
        }))
    };

    let (new, stopped) = old.proxy.paused(|| {
        let new = fixture.node_at(102, &[]);
        let httpbin = Pod {
            uid: pod_uid(&fixture.httpbin.workload),
            ..Pod::default()
        };
        let successor = &scripted.rendezvous.others().unwrap()[0];
        let open = |identity, namespace: &dyn std::os::fd::AsFd| {
            let credentials = fixture.cluster.ca.credentials(identity);
            Sender::open(
                successor.connect().unwrap(),
                httpbin.clone(),
                &credentials,
                Some(namespace.as_fd()),
            )
        };
        let sender = || eventually("a channel", || open(SERVER, &fixture.httpbin.pod).ok());
        // From then on it has the pod's certificate.
        drop(sender());
        assert!(matches!(
            open(STRANGER, &fixture.httpbin.pod),
            Err(Error::Proof(_))
        ));
        assert!(matches!(
            open(SERVER, &fixture.web.pod),
            Err(Error::Refused(_))
        ));
        let offer = |units| sender().offer(units, DEADLINE).unwrap();

        let (mut damaged, mut foreign) = (copies(), copies());
        damaged[0].state = [&damaged[0].state[..], &[0]].concat().into();
        foreign[0].sockets[0] = std::net::TcpListener::bind("127.0.0.1:0").unwrap().into();
        for (units, cause) in [(damaged, "bytes follow"), (foreign, "network namespace")] {
            let refusal = offer(units).1.remove(0).unwrap();
            assert!(refusal.contains(cause), "{refusal}");
        }
        let prepared = || {
            eventually("its policy", || {
                Some(offer(copies())).filter(|(_, it)| it.iter().all(Option::is_none))
            })
        };
        drop(prepared());
        let stopped = prepared();
        assert_eq!(new.metric("istio_tcp_connections_opened_total", &[]), 0.0);
        (new, stopped)
    });
    drop((scripted, units));
    assert!(old.process.proxy.wait_for_exit().success());
    drop(stopped);
    flows.iter_mut().for_each(ConnectionEnds::converse);
    assert!(new.metric("culvert_handover_units_total", &["withdrawn"]) > 0.0);
    let _next = fixture.node_at(103, &[]);
    stop(new);
    flows.iter_mut().for_each(ConnectionEnds::converse);
}

#[test]
fn a_process_without_the_pods_identity_gets_nothing() {
    let (fixture, database) = Fixture::with_two_ports();
    let old = fixture.node_at(101, &[]);
    let mut flow = fixture.tcp(&database, false);
    let scripted = Scripted::beside(&old);
    old.proxy.terminate();
    let ca = &fixture.cluster.ca;
    for credentials in [
        ca.credentials(STRANGER),
        ca.foreign_credentials(SERVER),
        ca.expired_credentials(SERVER),
    ] {
        assert!(scripted.caller("httpbin").prove(&credentials).is_err());
        flow.converse();
    }
    old.proxy.wait_for_log(&["identity was not proved"]);
}
