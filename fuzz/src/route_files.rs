//! A waypoint's routes: whatever their filters say, the next hop reads one request of the same length.

use std::sync::Arc;

use culvert_policy::Target;
use culvert_proto::h1::{Framing, encode_request, parse_request};
use culvert_proto::head::Head;
use culvert_routes::{BoundService, Resource, Routes, Waypoint};
use culvert_yaml::File;
use rand::SeedableRng;
use rand::rngs::Xoshiro256PlusPlus;

use crate::request_text::request;

const REQUESTS: [&[u8]; 3] = [
    b"GET /\ncontent-length:5",
    b"POST /v1/a?b=c\ncontent-length:5\nversion:two",
    b"POST /shop.Cart/Add\ncontent-length:5",
];

/// A file of routes.
pub fn check(input: &[u8]) {
    let Ok(resources) = Resource::read(&File::new("r.yaml", input), "foo") else {
        return;
    };
    let resources = Vec::from_iter(resources.into_iter().map(|(it, _)| Arc::new(it)));
    let target = Target::new("Service", "foo", "web");
    let service = BoundService {
        target: target.clone(),
        hostname: "web.foo.svc.cluster.local".into(),
        has_endpoints: true,
        tcp_ports: [].into(),
    };
    let waypoint = Waypoint {
        domain: "cluster.local".into(),
        services: vec![service],
        ..Waypoint::default()
    };
    let (routes, rng) = (
        Routes::compile(&resources, waypoint),
        &mut Xoshiro256PlusPlus::seed_from_u64(1),
    );
    for mut head in REQUESTS.into_iter().filter_map(request) {
        let Some(found) = routes.table(&target, 80).and_then(|it| it.find(&head)) else {
            continue;
        };
        let of_backend = found.rule.choose(rng).map(|it| &it.filters);
        for filters in [&found.rule.filters].into_iter().chain(of_backend) {
            if let Some((status, location)) = filters.redirect(&head, found.prefix, 80) {
                assert!(status.is_redirection() && location.iter().all(u8::is_ascii_graphic));
            }
            if filters.edit_request(&mut head, found.prefix).is_ok() {
                check_edited(&head);
            }
        }
    }
}

fn check_edited(head: &Head) {
    let (mut sent, mut read) = (Vec::new(), Head::default());
    encode_request(head, &mut sent);
    assert_eq!(parse_request(&sent, &mut read), Ok(Some(sent.len())));
    assert!(read.target().starts_with(b"/") && read.get_all("host").count() == 1);
    let unedited = request(REQUESTS[0]).map(|it| Framing::of_request(&it));
    assert_eq!(Some(Framing::of_request(&read)), unedited);
}
