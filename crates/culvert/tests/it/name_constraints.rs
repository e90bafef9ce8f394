//! CAs that are confined by name constraints (RFC 5280, section 4.2.1.10).

use std::fs;
use std::net::TcpStream;

use rcgen::{BasicConstraints, CertificateParams, CustomExtension, IsCa, SanType, date_time_ymd};

use crate::harness::pair::{Server, call};
use crate::harness::tunnel::{Certificate, Tunnel};
use crate::harness::wire::converse;
use crate::harness::{CLIENT, SERVER};
use crate::pki::{Authority, leaf_alone, pem, uri, write_dir};

fn der(tag: u8, contents: &[u8]) -> Vec<u8> {
    assert!(contents.len() < 128);
    [&[tag, contents.len() as u8], contents].concat()
}

/// Each of `subtrees` is like `+URI:example.com` if it is permitted, or `-DNS:example.com` if excluded.
fn confined(subtrees: &str) -> impl FnOnce(&mut CertificateParams) + use<> {
    let mut fields = Vec::new();
    for (sign, tag) in [('+', 0xa0), ('-', 0xa1)] {
        let listed = subtrees.split(' ').filter_map(|it| it.strip_prefix(sign));
        let list = Vec::from_iter(listed.flat_map(|subtree| {
            let base = match subtree.split_once(':').unwrap() {
                ("URI", base) => der(0x86, base.as_bytes()),
                ("DNS", base) => der(0x82, base.as_bytes()),
                ("MAXIMUM", base) => [der(0x86, base.as_bytes()), der(0x81, &[1])].concat(),
                _ => unreachable!(),
            };
            der(0x30, &base)
        }));
        if !list.is_empty() {
            fields.extend(der(tag, &list));
        }
    }
    let mut extension = CustomExtension::from_oid_content(&[2, 5, 29, 30], der(0x30, &fields));
    extension.set_criticality(true);
    |params| params.custom_extensions.push(extension)
}

fn server_trusting<'a>(authorities: impl IntoIterator<Item = &'a Authority>) -> Server {
    let server = Server::start("");
    let roots = String::from_iter(authorities.into_iter().map(Authority::root_pem));
    let write = || fs::write(server.path("server/root-cert.pem"), roots).unwrap();
    server.proxy.reload(write);
    server
}

fn admits(server: &Server, certificate: &Certificate) -> bool {
    let stream = TcpStream::connect(server.proxy.listener("inbound")).unwrap();
    Tunnel::open(stream, Some(certificate), None)
        .is_ok_and(|tunnel| tunnel.connect(server.authority(), b"").is_ok())
}

#[test]
fn a_caller_gets_in_only_with_every_name_inside_its_cas_constraints() {
    // The subtrees, a name that the caller has beside its identity in cluster.local, and the verdict.
    let cases = [
        ("+URI:cluster.local", "", true),
        ("+URI:CLUSTER.Local", "", true),
        ("+URI:.local", "", true),
        ("+URI:other.test +URI:cluster.local", "", true),
        ("+URI:other.test", "", false),
        ("+URI:local", "", false),
        ("+URI:.cluster.local", "", false),
        ("+URI:uster.local", "", false),
        ("-URI:other.test", "", true),
        ("-URI:.cluster.local", "", true),
        ("-URI:cluster.local", "", false),
        ("-URI:.LOCAL", "", false),
        ("+URI:.local -URI:cluster.local", "", false),
        // Subtrees that are not understood.
        ("+URI:spiffe://cluster.local", "", false),
        ("+URI:", "", false),
        ("-URI:spiffe://other.test", "", false),
        ("-URI:", "", false),
        ("+MAXIMUM:cluster.local", "", false),
        // A second URI.
        ("+URI:cluster.local", "https://cluster.local:8443/", true),
        ("+URI:cluster.local", "spiffe://other.test/ns/a/sa/b", false),
        (
            "+URI:cluster.local",
            "spiffe://cluster.local@other.test/",
            false,
        ),
        (
            "+URI:cluster.local",
            "spiffe://cluster.local:1@other.test/",
            false,
        ),
        ("+URI:.local", "spiffe://other.test#.local/ns/a/sa/b", false),
        ("-URI:other.test", "spiffe://other.test./ns/a/sa/b", false),
        ("-URI:other.test", "spiffe://%6fther.test/ns/a/sa/b", false),
        ("-URI:other.test", "spiffe://192.0.2.1/ns/a/sa/b", false),
        ("-URI:other.test", "urn:example:a", false),
        // Other kinds of subtree keep their force.
        ("+URI:cluster.local +DNS:shop.test", "web.shop.test", true),
        ("+URI:cluster.local +DNS:shop.test", "bank.test", false),
        ("+URI:cluster.local -DNS:shop.test", "web.shop.test", false),
        ("+DNS:shop.test", "", true),
    ];
    let places = cases.map(|(subtrees, ..)| {
        let root = || Authority::root(|_| {});
        [
            Authority::root(confined(subtrees)),
            Authority::root(confined(subtrees)).intermediate(|_| {}),
            root().intermediate(confined(subtrees)),
            (root().intermediate(confined(subtrees))).intermediate(confined("+URI:cluster.local")),
        ]
    });
    let server = server_trusting(places.iter().flatten());
    for ((subtrees, other_name, verdict), places) in cases.iter().zip(&places) {
        for (place, authority) in places.iter().enumerate() {
            let certificate = authority.issue(CLIENT, |params| match *other_name {
                "" => {}
                name if name.contains(':') => params.subject_alt_names.push(uri(name)),
                name => (params.subject_alt_names).push(SanType::DnsName(name.try_into().unwrap())),
            });
            let admitted = admits(&server, &certificate);
            assert_eq!(admitted, *verdict, "{subtrees} {other_name} at {place}");
        }
    }
}

#[test]
fn a_constrained_intermediate_meets_every_other_check() {
    let (root, stranger) = (Authority::root(|_| {}), Authority::root(|_| {}));
    let server = server_trusting([&root]);
    let under = |parent: &Authority, edit: fn(&mut CertificateParams)| {
        parent.intermediate(|params| {
            confined("+URI:cluster.local")(params);
            edit(params);
        })
    };
    let works = |issuer: Authority| admits(&server, &issuer.issue(CLIENT, |_| {}));
    let sound = under(&root, |_| {});

    assert!(works(under(&sound, |it| {
        it.subject_alt_names = vec![uri("spiffe://cluster.local")]
    })));
    assert!(!works(under(&sound, |it| {
        it.subject_alt_names = vec![uri("spiffe://other.test")]
    })));
    assert!(!works(under(&stranger, |_| {})));
    assert!(!works(under(&root, |it| it.is_ca = IsCa::ExplicitNoCa)));
    assert!(!works(under(&root, |it| {
        it.not_after = date_time_ymd(2001, 1, 1)
    })));
    let last = under(&root, |it| {
        it.is_ca = IsCa::Ca(BasicConstraints::Constrained(0))
    });
    assert!(!works(under(&last, |_| {})));
    assert!(works(last));
}

#[test]
fn a_caller_cannot_edit_its_cas_constraints_away() {
    let issuer = Authority::root(|_| {}).intermediate(confined("+URI:cluster.lokal"));
    let server = server_trusting([&issuer]);
    let (real, subtree) = (&issuer.chain[0], der(0x86, b"cluster.lokal"));
    let at = real.windows(subtree.len()).position(|it| it == subtree);
    let at = at.unwrap();
    // The first is the very form in which the proxy shows a constrained CA to webpki.
    for edited in [der(0xa5, b"cluster.lokal"), der(0x86, b"cluster.local")] {
        let mut forged = real.clone();
        forged[at..at + edited.len()].copy_from_slice(&edited);
        for chain in [&[&forged][..], &[&forged, real], &[real, &forged]] {
            let mut certificate = leaf_alone(issuer.issue(CLIENT, |_| {}));
            certificate.chain.extend(chain.iter().map(|it| pem(it)));
            assert!(!admits(&server, &certificate));
        }
    }
    server.application.expect_no_connection();
}

#[test]
fn a_client_holds_its_server_to_the_constraints_too() {
    let (server, root) = (Server::start(""), Authority::root(|_| {}));
    let inside = root.intermediate(confined("+URI:cluster.local"));
    let outside = root.intermediate(confined("+URI:other.test"));
    let install = |folder, issuer: &Authority, identity| {
        let certificate = issuer.issue(identity, |_| {});
        write_dir(&server.path(folder), &certificate, &root.root_pem());
    };
    install("client", &inside, CLIENT);
    let client = server.client_with("client", SERVER, server.proxy.listener("inbound"), "");

    server.proxy.reload(|| install("server", &outside, SERVER));
    call(&client).expect_nothing();
    client.wait_for_log(&["NameConstraintViolation", SERVER]);

    server.proxy.reload(|| install("server", &inside, SERVER));
    let (mut caller, mut application) = server.connect_through(&client);
    converse(&mut caller, &mut application);
}
