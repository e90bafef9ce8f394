//! Test certificates, scripted peers and network namespaces.
