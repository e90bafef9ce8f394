//! SPIFFE identities, certificates, TLS configuration and a development CA.
