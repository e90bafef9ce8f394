//! Emulated links. A busy machine can only slow them, so no test asks for speed.

use std::io::{ErrorKind, Read, Write};
use std::net::{IpAddr, TcpStream};
use std::thread;
use std::time::{Duration, Instant};

use culvert_netns::{Lan, Nodes, Pod, Pods, Shape};

use super::{addresses, listen};

fn connect(client: &Pod, server: &Pod, address: IpAddr) -> (TcpStream, TcpStream) {
    let listener = listen(server, 8080);
    let near = client.enter(|| TcpStream::connect((address, 8080)));
    (near.unwrap(), listener.accept().unwrap().0)
}

/// Sends `size` bytes, checks them, and returns how long that took.
fn transfer((mut near, mut far): (TcpStream, TcpStream), size: usize) -> Duration {
    let sent = Vec::from_iter(0..=250).repeat(size / 251);
    let (mut received, started) = (Vec::new(), Instant::now());
    thread::scope(|scope| {
        let sent = &sent;
        scope.spawn(move || near.write_all(sent).unwrap());
        far.read_to_end(&mut received).unwrap();
    });
    assert!(received == sent);
    started.elapsed()
}

#[test]
fn the_kernel_sees_the_loss_that_was_asked_for_in_both_families() {
    for family in 0..2 {
        let (Pods { client, server }, link) = Pods::shaped(Shape {
            loss: 0.01,
            ..Shape::default()
        })
        .unwrap();
        let address = addresses(&server)[family];
        transfer(connect(&client, &server, address), 40 << 20);

        // These count wire-sized packets, however large the frames were.
        let count = |pod: &Pod, names: &str| -> f64 {
            let table = pod.run("nstat", &format!("-asz {names}")).unwrap();
            let value = |line: &str| line.split_whitespace().nth(1)?.parse::<f64>().ok();
            table.lines().filter_map(value).sum()
        };
        // On a busy machine TCP also sends again what was only late, so this has no upper bound.
        let resent = count(&client, "TcpRetransSegs") / count(&client, "TcpOutSegs");
        assert!(resent > 0.007, "{resent}");
        assert_eq!(count(&server, "TcpInErrs IpInHdrErrors"), 0.0);
        let stats = link.stats().unwrap();
        let loss = stats.lost as f64 / (stats.lost + stats.delivered) as f64;
        assert!((0.007..0.013).contains(&loss), "{stats:?}");
    }
}

#[test]
fn nothing_is_faster_than_the_rate_and_the_delay_in_any_network() {
    let shape = Shape {
        rate: Some(20_000_000),
        delay: Duration::from_millis(20),
        ..Shape::default()
    };
    let (pods, nodes) = (Pods::shaped(shape).unwrap(), Nodes::shaped(shape).unwrap());
    let lan = Lan::new().unwrap();
    let (near, far) = (lan.join(1).unwrap(), lan.join_shaped(2, shape).unwrap());
    for (client, server) in [
        (&pods.0.client, &pods.0.server),
        (&nodes.0.pods.client, &nodes.0.pods.server),
        (&near, &far.0),
    ] {
        let started = Instant::now();
        let streams = connect(client, server, server.ipv4().into());
        assert!(started.elapsed() >= 3 * shape.delay);
        assert!(transfer(streams, 1_000_000) >= Duration::from_millis(400));
    }
}

#[test]
fn an_outage_stalls_a_connection_in_its_direction_until_it_ends() {
    let up = Shape::default();
    let (pods, link) = Pods::shaped(up).unwrap();
    let (mut near, mut far) = connect(&pods.client, &pods.server, pods.server.ipv4().into());
    link.set_each(Shape { loss: 1.0, ..up }, up);
    near.write_all(b"?").unwrap();
    far.write_all(b"!").unwrap();
    near.read_exact(&mut [0]).unwrap();
    far.set_read_timeout(Some(Duration::from_millis(300)))
        .unwrap();
    let stalled = far.read(&mut [0]).unwrap_err();
    assert_eq!(stalled.kind(), ErrorKind::WouldBlock);

    link.set(up);
    far.set_read_timeout(Some(Duration::from_secs(60))).unwrap();
    far.read_exact(&mut [0]).unwrap();
}
