//! The protobuf messages that istiod and the CNI agent exchange with a node proxy.
//!
//! They are declared by hand, so the build needs no `protoc`. Fields that Culvert has no use for are
//! left out, and decoding skips them. Only the proxy's clients and the scripted servers that test
//! them see these types.

#![expect(missing_docs, reason = "the fields are those of Istio's protocol")]

pub mod ca;
pub mod discovery;
pub mod grpc;
pub mod security;
pub mod workload;
pub mod zds;
