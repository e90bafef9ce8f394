//! The protobuf messages that the proxy exchanges with istiod, the CNI agent and external authorizers.
//!
//! They are declared by hand, so the build needs no `protoc`. Fields that Culvert has no use for are
//! left out, and decoding skips them. Only the proxy's clients and the scripted servers that test
//! them see these types.

#![expect(
    missing_docs,
    reason = "the fields are those of Istio's and Envoy's protocols"
)]

pub mod ca;
pub mod discovery;
pub mod ext_authz;
pub mod grpc;
pub mod security;
pub mod workload;
pub mod zds;
