//! What istiod and the CNI agent send: gRPC framing, xDS responses and resources, and ZDS.

use std::sync::Arc;

use bytes::Bytes;
use culvert_control::xds::{DeltaState, Push};
use culvert_istio_api::discovery::{Any, DeltaResponse, Resource};
use culvert_istio_api::{grpc, security, workload, zds};
use culvert_mesh::Registry;
use culvert_policy::ztunnel::{Policy, Scope};
use culvert_policy::{Engine, Options, Resources, Scratch, Workload};
use prost::Message;

use crate::request_text::connections;
use crate::wire::pieces;

/// The control plane's messages. The first byte picks the kind.
pub fn check(input: &[u8]) {
    let Some((&kind, input)) = input.split_first() else {
        return;
    };
    match kind % 5 {
        0 => {
            let name = match workload::Address::decode(input).map(|it| it.kind) {
                Ok(Some(workload::AddressKind::Service(it))) => [it.namespace, it.hostname],
                _ => ["foo", "pod"].map(String::from),
            };
            check_response(response(workload::TYPE_URL, name.join("/"), input));
        }
        1 => {
            let name = security::Authorization::decode(input)
                .map_or("foo/p".into(), |it| format!("{}/{}", it.namespace, it.name));
            check_response(response(security::TYPE_URL, name, input));
        }
        2 => check_response(Bytes::copy_from_slice(input)),
        3 => assert_eq!(deframe(pieces(input)), deframe([input]), "cuts matter"),
        _ => {
            if let Ok(request) = zds::Request::decode(input) {
                assert!(zds::Request::decode(&*request.encode_to_vec()) == Ok(request));
            }
        }
    }
}

fn response(type_url: &str, name: String, value: &[u8]) -> Bytes {
    let resource = Resource {
        name,
        resource: Some(Any {
            value: Bytes::copy_from_slice(value),
            ..Any::default()
        }),
        ..Resource::default()
    };
    let response = DeltaResponse {
        type_url: type_url.into(),
        resources: vec![resource],
        ..DeltaResponse::default()
    };
    response.encode_to_vec().into()
}

fn check_response(response: Bytes) {
    let Ok(Some(decoded)) = DeltaState::new("istio-system".into()).read(response.clone()) else {
        return;
    };
    let sent = DeltaResponse::decode(response).unwrap();
    assert_eq!(decoded.reply.response_nonce, sent.nonce);
    assert_eq!(decoded.reply.error_detail.is_some(), decoded.rejected > 0);
    match decoded.push {
        Push::Addresses {
            workloads,
            services,
            ..
        } => {
            let mut registry = Registry::default();
            let mut addresses = Vec::new();
            for workload in workloads {
                let is_unclear = workload.rejected.is_some();
                assert!(workload.hbone || !is_unclear, "it would get plaintext");
                addresses.extend(&workload.addresses);
                registry.insert_workload(Arc::new(workload));
            }
            for service in services {
                addresses.extend(service.vips.iter().map(|vip| vip.1));
                registry.insert_service(service);
            }
            // A name is removed twice, as a workload and a service may share it.
            for resource in sent.resources.iter().chain(&sent.resources) {
                registry.remove(&resource.name);
            }
            assert!(!addresses.iter().any(|&ip| registry.lists(ip)));
            assert_eq!(registry.workloads().count(), 0);
        }
        Push::Policies {
            policies,
            unreadable,
            ..
        } => {
            let kept = policies.len() + unreadable.len();
            assert_eq!(kept, sent.resources.len(), "a policy was dropped");
            for policy in policies {
                allows_anyone(policy);
            }
            for policy in unreadable.into_iter().filter(|policy| !policy.dry_run) {
                assert!(!allows_anyone(policy), "an unreadable policy lets one in");
            }
        }
    }
}

/// Also checks the index against the plain evaluator.
fn allows_anyone(policy: Policy) -> bool {
    let key = format!("{}/{}", policy.namespace, policy.name);
    let workload = Workload {
        namespace: policy.namespace.clone(),
        authorization_policies: Vec::from_iter(
            (policy.scope == Scope::WorkloadSelector).then_some(key),
        ),
        ..Workload::default()
    };
    let resources = Resources::empty(&Options::default());
    let engine = Engine::compile(&resources, &[policy], &workload);
    let (linear, mut scratch) = (engine.linear(), Scratch::new());
    connections().iter().fold(false, |any, connection| {
        let verdict = engine.check_tcp(connection, &mut scratch);
        assert_eq!(verdict, linear.check_tcp(connection, &mut scratch));
        any | verdict.is_allowed()
    })
}

/// The messages, and whether the body ends inside another.
fn deframe<'a>(
    pieces: impl IntoIterator<Item = &'a [u8]>,
) -> Result<(Vec<Bytes>, bool), grpc::FrameError> {
    let (mut deframer, mut messages) = (grpc::Deframer::new(256), Vec::new());
    for piece in pieces {
        let mut piece = Bytes::copy_from_slice(piece);
        while let Some(message) = deframer.read(&mut piece)? {
            messages.push(message);
        }
    }
    Ok((messages, deframer.is_inside_message()))
}
