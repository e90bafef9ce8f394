//! Real namespaces: these need root, iproute2 and iptables.

mod link;

use std::net::{IpAddr, Ipv6Addr, SocketAddr, TcpListener, TcpStream};
use std::time::Duration;

use culvert_netns::{Pod, Pods};

fn addresses(pod: &Pod) -> [IpAddr; 2] {
    [pod.ipv4().into(), pod.ipv6().into()]
}

fn listen(pod: &Pod, port: u16) -> TcpListener {
    pod.enter(|| TcpListener::bind((Ipv6Addr::UNSPECIFIED, port)))
        .unwrap()
}

/// Connects from `pod`, and returns the source address that `listener` saw.
fn arrives(pod: &Pod, to: (IpAddr, u16), listener: &TcpListener) -> IpAddr {
    let to = SocketAddr::from(to);
    let _stream = pod
        .enter(|| TcpStream::connect_timeout(&to, Duration::from_secs(20)))
        .unwrap();
    listener.accept().unwrap().1.ip().to_canonical()
}

#[test]
fn pods_reach_each_other_in_both_families() {
    let pods = Pods::new().unwrap();
    let listener = listen(&pods.server, 8080);
    for (from, to) in addresses(&pods.client)
        .into_iter()
        .zip(addresses(&pods.server))
    {
        assert_eq!(arrives(&pods.client, (to, 8080), &listener), from);
    }
}

#[test]
fn no_route_leads_out() {
    let pods = Pods::new().unwrap();
    for pod in [&pods.client, &pods.server] {
        assert_eq!(pod.run("ip", "-4 route show default").unwrap(), "");
        assert_eq!(pod.run("ip", "-6 route show default").unwrap(), "");
    }
}

#[test]
fn an_extra_address_is_reachable_but_not_the_default_source() {
    let pods = Pods::new().unwrap();
    let (on_client, on_server) = (listen(&pods.client, 80), listen(&pods.server, 80));
    for (family, extra) in ["192.0.2.9", "2001:db8::9"].into_iter().enumerate() {
        let extra = extra.parse().unwrap();
        let client = addresses(&pods.client)[family];
        let server = addresses(&pods.server)[family];
        pods.client.add_address(extra).unwrap();
        assert_eq!(arrives(&pods.server, (extra, 80), &on_client), server);
        assert_eq!(arrives(&pods.client, (server, 80), &on_server), client);
    }
}

#[test]
fn capture_redirects_all_but_hbone() {
    let pods = Pods::new().unwrap();
    pods.server.capture().unwrap();
    let [outbound, plaintext, hbone] = [15001, 15006, 15008].map(|port| listen(&pods.server, port));
    for (client, server) in addresses(&pods.client)
        .into_iter()
        .zip(addresses(&pods.server))
    {
        assert_eq!(arrives(&pods.client, (server, 8080), &plaintext), client);
        assert_eq!(arrives(&pods.client, (server, 15008), &hbone), client);
        assert_eq!(arrives(&pods.server, (client, 8080), &outbound), server);
    }
}

#[test]
fn a_failing_tool_is_quoted() {
    let pods = Pods::new().unwrap();
    let error = pods.client.run("ip", "link set absent up").unwrap_err();
    let message = error.to_string();
    assert!(message.contains("`ip link set absent up`"), "{message}");
    assert!(message.contains("\"absent\""), "{message}");
}
