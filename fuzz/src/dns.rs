//! DNS messages, as a pod's query and as an upstream server's reply.

use std::net::IpAddr;

use culvert_dns::message::{self, Answer, Query, Records, Transport, TtlFields};
use culvert_mesh::Family;
use domain::base::Rtype;
use domain::base::iana::Rcode;

/// A DNS message. Every reply of ours must fit its transport, and read back as what was meant.
pub fn check(input: &[u8]) {
    for (kind, is_ipv4) in [(Rtype::A, true), (Rtype::AAAA, false)] {
        let addresses = Answer::read(input, kind).map_or(Vec::new(), |it| it.addresses);
        assert!(addresses.iter().all(|ip| ip.is_ipv4() == is_ipv4));
    }
    if let Some(ttls) = TtlFields::find(input) {
        let mut aged = input.to_vec();
        ttls.age(&mut aged, ttls.lifetime);
        // A name may be compressed into a TTL, and the reply may then not parse.
        let again = TtlFields::find(&aged);
        assert!(again.is_none_or(|it| it.lifetime <= ttls.lifetime));
    }
    let ours = message::question("example.com", Rtype::A).unwrap();
    let ours = [&[0, 1], &ours[2..]].concat();
    if Query::new(&ours, Transport::Udp)
        .unwrap()
        .outcome(input)
        .is_some()
    {
        assert_eq!(input[..2], ours[..2], "a reply to another query counts");
    }

    for (transport, limit) in [(Transport::Udp, 4096), (Transport::Tcp, 65_535)] {
        let Some(query) = Query::new(input, transport) else {
            return;
        };
        let has_extensions = input[10..12] != [0, 0];
        let limit = match transport {
            Transport::Udp if !has_extensions => 512,
            _ => limit,
        };
        let failure = query.failure(Rcode::SERVFAIL);
        assert!(failure.len() <= limit && failure[..2] == input[..2]);
        assert!(Query::new(&failure, transport).is_none(), "replies loop");
        assert!(!query.is_transfer() || transport == Transport::Tcp);
        if let Some((name, family)) = query.address_question() {
            assert_eq!(name, name.to_ascii_lowercase());
            check_answer(&query, family, limit);
        }
    }
}

fn check_answer(query: &Query<'_>, family: Family, limit: usize) {
    // The id picks how many addresses there are, and whether the name is an alias.
    let (count, is_alias) = (query.bytes()[0], query.bytes()[1] & 1 == 1);
    let (kind, address): (_, fn(u8) -> IpAddr) = match family {
        Family::V4 => (Rtype::A, |n| [n; 4].into()),
        Family::V6 => (Rtype::AAAA, |n| [n; 16].into()),
    };
    let found = Records {
        canonical: is_alias.then_some("web.shop.svc.cluster.local"),
        addresses: (0..count).map(address).collect(),
    };
    let reply = query.answer(&found);
    assert!(reply.len() <= limit);
    assert_eq!(query.outcome(&reply), Some(Rcode::NOERROR));
    let answer = Answer::read(&reply, kind).unwrap();
    // An unknown version of EDNS gets an error that lies outside the header, and no authority.
    let is_authoritative = reply[2] & 4 != 0;
    if is_authoritative && !answer.is_truncated {
        assert_eq!(answer.addresses, found.addresses);
    }
}
