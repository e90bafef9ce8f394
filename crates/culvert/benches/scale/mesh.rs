//! A mesh of Deployments with ten pods and a Service each, named as Kubernetes would name them.

use std::net::{IpAddr, Ipv4Addr};

use culvert_testkit::api::workload::{Locality, Service, Workload};
use culvert_testkit::istiod::resources::{Resource, behind, pod, service};

/// The first three pods in a hundred are also endpoints of service 0.
fn is_in_large_service(size: u32, number: u32) -> bool {
    number < size * 3 / 100
}

/// Every resource differs from one `revision` to another, since the proxy skips those that do not.
pub(crate) fn resources(size: u32, revision: u32) -> Vec<Resource> {
    let workloads = (0..size).map(|number| workload(size, number, revision).into());
    let services = (0..size / 10).map(|number| {
        let mut service = service_of(number);
        service.ports[0].target_port += revision;
        service.into()
    });
    workloads.chain(services).collect()
}

/// A change to one workload. Each `turn` takes another, far from the last.
pub(crate) fn update(size: u32, in_large_service: bool, turn: u32) -> Resource {
    let large = size * 3 / 100;
    let range = if in_large_service {
        0..large
    } else {
        large..size
    };
    let number = range.start + turn * 7919 % range.len() as u32;
    let mut workload = workload(size, number, 0);
    workload.capacity = Some(turn + 1);
    workload.into()
}

fn service_of(deployment: u32) -> Service {
    let namespace = format!("team-{:03}", deployment / 20);
    let name = format!("application-{deployment:05}");
    service(
        &namespace,
        &name,
        address([172, 16, 0, 0], deployment),
        80,
        8080,
    )
}

fn workload(size: u32, number: u32, revision: u32) -> Workload {
    let service = service_of(number / 10);
    let name = format!("{}-7d9f8c6b5d-{number:05x}", service.name);
    let workload = Workload {
        service_account: service.name.clone(),
        workload_name: service.name.clone(),
        canonical_name: service.name.clone(),
        canonical_revision: format!("v{revision}"),
        cluster_id: "Kubernetes".into(),
        node: format!("worker-pool-a-{:04}", number % 2000),
        locality: Some(Locality {
            region: "region-1".into(),
            zone: format!("region-1{}", number % 3),
            subzone: String::new(),
        }),
        ..pod(&service.namespace, &name, &[address([10, 0, 0, 0], number)])
    };
    match behind(&service, workload) {
        workload if is_in_large_service(size, number) => behind(&service_of(0), workload),
        workload => workload,
    }
}

fn address(first: [u8; 4], offset: u32) -> IpAddr {
    Ipv4Addr::from(u32::from_be_bytes(first) + offset).into()
}
