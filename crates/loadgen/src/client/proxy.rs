//! Which calls obey `HTTP_PROXY`, `HTTPS_PROXY` and `NO_PROXY`: those that do in Fortio's HTTP clients.

use std::sync::{LazyLock, Once};

use culvert_http_proxy::{Proxies, Proxy};

use super::Url;
use crate::cli::Flags;

pub(crate) static PROXIES: LazyLock<Proxies> = LazyLock::new(Proxies::from_env);

/// The HTTP proxy that calls to `url` go through. It changes what is measured, and so does its
/// absence where the environment names one, so the log tells of both.
pub(super) fn choose(flags: &Flags, url: &Url) -> anyhow::Result<Option<Proxy>> {
    static USED: Once = Once::new();
    static UNUSED: Once = Once::new();

    // gRPC's libraries read `HTTPS_PROXY` whatever the scheme.
    let is_https = url.is_secure() || flags.grpc.grpc;
    let Some(named) = PROXIES.choose(is_https, &url.host, url.port).transpose() else {
        return Ok(None);
    };
    if let Some(reason) = reason_to_go_direct(flags, url) {
        let variable = named.map_or_else(|unusable| unusable.variable, |proxy| proxy.variable);
        UNUSED.call_once(|| log!(Warning, "{variable} is set but not used: {reason}"));
        return Ok(None);
    }
    let proxy = named?;
    USED.call_once(|| log!(Info, "Calls go through the HTTP proxy {proxy}"));
    Ok(Some(proxy))
}

fn reason_to_go_direct(flags: &Flags, url: &Url) -> Option<&'static str> {
    let (http, connection) = (&flags.http, &flags.connection);
    let h2 = http.h2 || http.stream;
    let ways = [
        &connection.resolve,
        &connection.unix_socket,
        &flags.hbone.hbone,
    ];
    if flags.grpc.grpc {
        Some("gRPC calls go straight to the target")
    } else if ways.iter().any(|way| !way.is_empty()) {
        Some("-resolve, -unix-socket and -hbone each say where to connect")
    } else if h2 && !url.is_secure() {
        Some("HTTP/2 without TLS goes straight to the target")
    } else if !(http.stdclient || h2 || http.follow_redirects) {
        Some("add -stdclient to go through the proxy")
    } else {
        None
    }
}
