//! The values in the configuration file, each checked as it is read.

use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use std::time::Duration;

use culvert_identity::SpiffeId;
use culvert_mesh::egress::{Host, Target};
use serde::{Deserialize, Deserializer, de};

use super::tuning::{MAX_SECONDS, MAX_WORKERS};

/// Declares newtypes, each read by a function from `&str` to `Result<_, String>`.
macro_rules! scalars {
    ($($name:ident($inner:ty) = $parse:ident $(+ $copy:ident)?;)*) => {$(
        #[derive(Clone $(, $copy)?)]
        pub(super) struct $name(pub(super) $inner);

        impl<'de> Deserialize<'de> for $name {
            fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
                let text = String::deserialize(deserializer)?;
                $parse(text.trim()).map(Self).map_err(de::Error::custom)
            }
        }
    )*};
}

scalars! {
    Version(()) = version;
    Name(String) = name;
    Identity(SpiffeId) = identity;
    Number(u16) = port + Copy;
    Remote(Host) = host;
    HostPort(Target) = host_and_port;
    Hbone((Option<IpAddr>, u16)) = port_or_address + Copy;
    NameServer(SocketAddr) = name_server + Copy;
    Listen(SocketAddr) = address + Copy;
    Dial(SocketAddr) = particular_address + Copy;
    Switch(Option<SocketAddr>) = address_or_off + Copy;
    Admin(Option<SocketAddr>) = loopback_or_off + Copy;
    Workers(usize) = workers + Copy;
    Deadline(Duration) = duration + Copy;
    Period(Duration) = period + Copy;
}

fn version(text: &str) -> Result<(), String> {
    match text {
        "1" => Ok(()),
        _ => Err(format!(
            "version {text:?} is unknown; this Culvert reads `version: 1`"
        )),
    }
}

fn name(text: &str) -> Result<String, String> {
    let allowed =
        |byte: u8| byte.is_ascii_lowercase() || byte.is_ascii_digit() || b"-._".contains(&byte);
    if !(1..=253).contains(&text.len()) || !text.bytes().all(allowed) {
        return Err(format!(
            "{text:?} is not a name; use lower-case letters, digits, `-` and `.`"
        ));
    }
    Ok(text.to_owned())
}

fn identity(text: &str) -> Result<SpiffeId, String> {
    SpiffeId::from_uri_or_principal(text).map_err(|error| error.to_string())
}

fn host(text: &str) -> Result<Host, String> {
    Host::parse(text)
        .ok_or_else(|| format!("{text:?} is not an IP address or a DNS name; give no port here"))
}

fn host_and_port(text: &str) -> Result<Target, String> {
    if address(text).is_ok() {
        return particular_address(text).map(|address| Target {
            host: Host::Address(address.ip()),
            port: address.port(),
        });
    }
    match (text.rsplit_once(':')).map(|(host, number)| (Host::parse(host), number)) {
        Some((Some(host @ Host::Name(_)), number)) => {
            port(number).map(|port| Target { host, port })
        }
        _ => Err(format!(
            "{text:?} is not an address; write HOST:PORT, like orders.example.com:80, 192.0.2.2:80 or \"[fd00::2]:80\""
        )),
    }
}

fn port_or_address(text: &str) -> Result<(Option<IpAddr>, u16), String> {
    match text.bytes().all(|byte| byte.is_ascii_digit()) {
        true => port(text).map(|port| (None, port)),
        false => particular_address(text).map(|address| (Some(address.ip()), address.port())),
    }
}

fn name_server(text: &str) -> Result<SocketAddr, String> {
    text.parse::<IpAddr>()
        .map_or_else(|_| particular_address(text), |ip| Ok((ip, 53).into()))
}

fn port(text: &str) -> Result<u16, String> {
    match text.parse() {
        Ok(port @ 1..) => Ok(port),
        _ => Err(format!(
            "{text:?} is not a port; give a number from 1 to 65535"
        )),
    }
}

fn workers(text: &str) -> Result<usize, String> {
    match text.parse() {
        Ok(count @ 0..=MAX_WORKERS) => Ok(count),
        _ => Err(format!(
            "give up to {MAX_WORKERS} workers, or 0 for one per core"
        )),
    }
}

fn address(text: &str) -> Result<SocketAddr, String> {
    let parsed = match text.strip_prefix("localhost:") {
        Some(port) => port
            .parse()
            .ok()
            .map(|port| (Ipv4Addr::LOCALHOST, port).into()),
        None => text.parse().ok().map(culvert_mesh::canonical),
    };
    parsed.ok_or_else(|| {
        format!("{text:?} is not an address; write IP:PORT, like 127.0.0.1:8080 or \"[::1]:8080\"")
    })
}

fn particular_address(text: &str) -> Result<SocketAddr, String> {
    match address(text)? {
        address if address.port() != 0 && !address.ip().is_unspecified() => Ok(address),
        _ => Err(format!(
            "{text} cannot be dialled; give a particular IP and port"
        )),
    }
}

fn loopback_or_off(text: &str) -> Result<Option<SocketAddr>, String> {
    let address = address_or_off(text)?;
    if address.is_some_and(|address| !address.ip().is_loopback()) {
        return Err(
            "whoever reaches admin can stop the proxy; put it on 127.0.0.1 or [::1]".into(),
        );
    }
    Ok(address)
}

fn address_or_off(text: &str) -> Result<Option<SocketAddr>, String> {
    // A YAML 1.1 tool rewrites `off` as `false`.
    if ["off", "false"]
        .iter()
        .any(|word| text.eq_ignore_ascii_case(word))
    {
        return Ok(None);
    }
    address(text)
        .map(Some)
        .map_err(|message| format!("{message}, or `off`"))
}

fn duration(text: &str) -> Result<Duration, String> {
    match crate::duration::parse(text)? {
        long if long.as_secs() > MAX_SECONDS => Err("give a year or less".to_owned()),
        duration => Ok(duration),
    }
}

fn period(text: &str) -> Result<Duration, String> {
    match duration(text)? {
        period if period.as_secs() == 0 => Err("give one second or more".to_owned()),
        period => Ok(period),
    }
}
