//! Both ends of a channel in one process. The tests of `culvert` play each against a real proxy.

use std::fs;
use std::io::{self, Read, Write};
use std::os::unix::fs::{PermissionsExt, symlink};
use std::os::unix::net::{UnixListener, UnixStream};
use std::thread;
use std::time::Duration;

use culvert_handover::{Caller, Error, Link, Offered, Pod, Receiver, Rendezvous, Sender};
use culvert_identity::Credentials;
use culvert_testkit::certs::TestCa;

const WEB: &str = "cluster.local/ns/shop/sa/web";
const PATIENCE: Duration = Duration::from_secs(30);

fn open(
    (near, far): (Link, impl FnOnce() -> Link + Send),
    [ours, theirs]: [&Credentials; 2],
) -> (Result<Sender, Error>, Result<Receiver, Error>) {
    thread::scope(|scope| {
        let receiver = scope.spawn(|| Caller::greet(far())?.prove(theirs)?.0.accept());
        let sender = Sender::open(near, Pod::default(), ours, None);
        (sender, receiver.join().unwrap())
    })
}

fn pair() -> (Link, impl FnOnce() -> Link + Send) {
    let (near, far) = Link::pair().unwrap();
    (near, || far)
}

fn channel() -> (Sender, Receiver) {
    let credentials = TestCa::new().credentials(WEB);
    let (sender, receiver) = open(pair(), [&credentials; 2]);
    (sender.unwrap(), receiver.unwrap())
}

fn unit(state: Vec<u8>, sockets: impl IntoIterator<Item = UnixStream>) -> Offered {
    Offered {
        state: state.into(),
        sockets: sockets.into_iter().map(Into::into).collect(),
    }
}

fn accept(listener: &UnixListener) -> UnixStream {
    listener.set_nonblocking(false).unwrap();
    listener.accept().unwrap().0
}

#[test]
fn state_and_sockets_come_with_the_offer_and_secrets_only_for_what_is_accepted() {
    let (sender, mut receiver) = channel();
    let (mut kept, given) = UnixStream::pair().unwrap();
    // More than one `sendmsg` can carry.
    let many = Vec::from_iter((0..260).map(|_| given.try_clone().unwrap()));
    let units = vec![unit(vec![7; 1 << 20], many), unit(vec![8], [given])];
    let sending = thread::spawn(move || {
        let (prepared, refusals) = sender.offer(units, PATIENCE).unwrap();
        assert_eq!(refusals, [Some("too large".to_owned()), None]);
        let committed = prepared.commit(vec![b"secret".to_vec().into()]);
        committed.unwrap().wait().unwrap();
    });

    let mut units = receiver.next_offer().unwrap();
    assert_eq!(
        (units[0].state.len(), units[0].sockets.len()),
        (1 << 20, 260)
    );
    let secrets = receiver
        .prepare(vec![Some("too large".into()), None])
        .unwrap();
    assert_eq!((secrets.len(), &secrets[0][..]), (1, &b"secret"[..]));
    receiver.report_running().unwrap();
    sending.join().unwrap();
    UnixStream::from(units[1].sockets.remove(0))
        .write_all(b"!")
        .unwrap();
    kept.read_exact(&mut [0]).unwrap();
    assert!(matches!(receiver.next_offer(), Err(Error::HungUp)));
}

#[test]
fn an_offer_that_has_timed_out_can_never_be_committed() {
    let (sender, mut receiver) = channel();
    let late = sender.offer(vec![unit(vec![1], [])], Duration::from_millis(1));
    assert!(matches!(late, Err(Error::Timeout)));
    assert_eq!(receiver.next_offer().unwrap().len(), 1);
    assert!(matches!(receiver.prepare(vec![None]), Err(Error::HungUp)));
}

#[test]
fn both_ends_must_prove_the_same_identity() {
    let ca = TestCa::new();
    let right = ca.credentials(WEB);
    let wrong = [
        ca.credentials("cluster.local/ns/shop/sa/other"),
        ca.foreign_credentials(WEB),
        ca.expired_credentials(WEB),
    ];
    for wrong in &wrong {
        for ends in [[&*right, wrong], [wrong, &right]] {
            let (sender, receiver) = open(pair(), ends);
            assert!(sender.is_err() && receiver.is_err());
        }
    }
}

#[test]
fn a_process_that_passes_the_proof_on_is_found_out() {
    let (folder, credentials) = (tempfile::tempdir().unwrap(), TestCa::new().credentials(WEB));
    let (shared, hidden) = (folder.path().join("shared"), folder.path().join("hidden"));
    let [(sender, _), (_relay, relay), (receiver, listener)] =
        [&shared, &shared, &hidden].map(|path| Rendezvous::join(path).unwrap());
    let successor = sender.others().unwrap().remove(0);
    drop(accept(&relay));
    let (link, near) = (successor.connect().unwrap(), accept(&relay));
    let socket = fs::read_dir(&hidden).unwrap().next().unwrap().unwrap();
    let far = UnixStream::connect(socket.path()).unwrap();
    for (from, to) in [(&near, &far), (&far, &near)] {
        let (mut from, mut to) = (from.try_clone().unwrap(), to.try_clone().unwrap());
        thread::spawn(move || {
            (
                io::copy(&mut from, &mut to),
                to.shutdown(std::net::Shutdown::Write),
            )
        });
    }
    let (sender, _) = open(
        (link, || receiver.link(accept(&listener))),
        [&credentials; 2],
    );
    assert!(matches!(sender, Err(Error::Relayed)));
}

#[test]
fn a_caller_with_only_later_versions_is_told_so() {
    let folder = tempfile::tempdir().unwrap();
    let (rendezvous, listener) = Rendezvous::join(&folder.path().join("a")).unwrap();
    let socket = fs::read_dir(folder.path().join("a"))
        .unwrap()
        .next()
        .unwrap()
        .unwrap();
    let mut caller = UnixStream::connect(socket.path()).unwrap();
    // The first message of every release: versions 100 to 101, and a pod without names.
    let (hello, pod) = (
        culvert_codec::tag("oldest newest pod "),
        culvert_codec::tag("uid namespace name service_account "),
    );
    let message = [&[0, 0, 0, 14], &hello[..], &[100, 101], &pod, &[0; 4]].concat();
    caller.write_all(&message).unwrap();
    assert!(Caller::greet(rendezvous.link(accept(&listener))).is_err());
    let mut answer = Vec::new();
    caller.read_to_end(&mut answer).unwrap();
    assert!(answer.ends_with(b"and not 100..=101"));
}

#[test]
fn a_folder_that_is_a_link_or_is_open_to_others_is_not_used() {
    let folder = tempfile::tempdir().unwrap();
    let [real, link] = ["real", "link"].map(|name| folder.path().join(name));
    Rendezvous::join(&real).unwrap();
    symlink(&real, &link).unwrap();
    assert!(Rendezvous::join(&link).is_err());
    fs::set_permissions(&real, fs::Permissions::from_mode(0o750)).unwrap();
    assert!(Rendezvous::join(&real).is_err());
}

#[test]
fn only_live_sockets_are_found_and_old_dead_ones_are_removed() {
    let parent = tempfile::tempdir().unwrap();
    let folder = parent.path().join("culvert");
    let [(ours, _listener), _live] = [(); 2].map(|()| Rendezvous::join(&folder).unwrap());
    let _elsewhere = UnixListener::bind(parent.path().join("elsewhere")).unwrap();
    symlink(parent.path().join("elsewhere"), folder.join("link")).unwrap();
    for name in ["young", "old"] {
        UnixListener::bind(folder.join(name)).unwrap();
    }
    let long_ago = rustix::fs::Timespec::default();
    let times = rustix::fs::Timestamps {
        last_access: long_ago,
        last_modification: long_ago,
    };
    rustix::fs::utimensat(
        rustix::fs::CWD,
        folder.join("old"),
        &times,
        rustix::fs::AtFlags::empty(),
    )
    .unwrap();

    assert_eq!(ours.others().unwrap().len(), 1);
    assert!(folder.join("young").exists() && !folder.join("old").exists());
}

#[test]
fn a_successor_is_found_even_if_its_socket_has_the_inode_that_ours_had() {
    let dir = tempfile::tempdir().unwrap();
    let folder = dir.path().join("culvert");
    let (old, _listener) = Rendezvous::join(&folder).unwrap();
    assert!(old.others().unwrap().is_empty());
    let socket = fs::read_dir(&folder).unwrap().next().unwrap().unwrap();
    fs::rename(socket.path(), folder.join("successor.sock")).unwrap();
    assert_eq!(old.others().unwrap().len(), 1);
}
