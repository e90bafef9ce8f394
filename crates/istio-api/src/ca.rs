//! `istio.v1.auth`: the certificate service.

use prost_types::Struct;

/// The gRPC path of the one method.
pub const CREATE_CERTIFICATE: &str = "/istio.v1.auth.IstioCertificateService/CreateCertificate";
/// The metadata key under which a node proxy names the pod's identity.
pub const IMPERSONATED_IDENTITY: &str = "ImpersonatedIdentity";

/// `IstioCertificateRequest`.
#[derive(Clone, PartialEq, prost::Message)]
pub struct CertificateRequest {
    /// A PEM signing request.
    #[prost(string, tag = "1")]
    pub csr: String,
    /// The lifetime wanted, in seconds.
    #[prost(int64, tag = "3")]
    pub validity_duration: i64,
    #[prost(message, optional, tag = "4")]
    pub metadata: Option<Struct>,
}

/// `IstioCertificateResponse`.
#[derive(Clone, PartialEq, prost::Message)]
pub struct CertificateResponse {
    /// PEM certificates: the leaf first, and all the roots in the last element.
    #[prost(string, repeated, tag = "1")]
    pub cert_chain: Vec<String>,
}
