//! Runs the real binary, and plays its callers and applications as a dialogue.
//!
//! Everything blocks with a deadline, and panics on what the test did not expect.

#![allow(dead_code, reason = "each test binary uses a part")]

pub(crate) mod cluster;
pub(crate) mod frames;
pub(crate) mod kube;
mod memory;
pub(crate) mod pair;
pub(crate) mod proxy;
pub(crate) mod tunnel;
pub(crate) mod usage;
pub(crate) mod wire;

use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};
use std::thread;
use std::time::{Duration, Instant};

/// How long anything may take. Only a failing test waits this long.
pub(crate) const DEADLINE: Duration = Duration::from_secs(30);

pub(crate) const CLIENT: &str = "cluster.local/ns/shop/sa/web";
pub(crate) const SERVER: &str = "cluster.local/ns/foo/sa/httpbin";
pub(crate) const STRANGER: &str = "cluster.local/ns/sandbox/sa/default";

/// Another program, which ends with the test.
pub(crate) struct Peer(pub(crate) std::process::Child);

impl Drop for Peer {
    fn drop(&mut self) {
        let _ = self.0.kill();
        let _ = self.0.wait();
    }
}

/// Repeats `attempt` until it gives a value.
#[track_caller]
pub(crate) fn eventually<T>(what: &str, mut attempt: impl FnMut() -> Option<T>) -> T {
    let start = Instant::now();
    loop {
        if let Some(value) = attempt() {
            return value;
        }
        assert!(start.elapsed() < DEADLINE, "timed out waiting for {what}");
        thread::sleep(
            (start.elapsed() / 8).clamp(Duration::from_micros(200), Duration::from_millis(20)),
        );
    }
}

/// Runs `disturbance` while another thread repeats `call`, and fails if a call does. The disturbance
/// is given a function that waits for twenty more.
pub(crate) fn under_load(call: impl Fn() + Sync, disturbance: impl FnOnce(&dyn Fn())) {
    struct Stop<'a>(&'a AtomicBool);
    impl Drop for Stop<'_> {
        fn drop(&mut self) {
            self.0.store(true, Ordering::Relaxed);
        }
    }

    let (stop, made) = (AtomicBool::new(false), AtomicUsize::new(0));
    thread::scope(|scope| {
        let _stop = Stop(&stop);
        let load = scope.spawn(|| {
            while !stop.load(Ordering::Relaxed) {
                call();
                made.fetch_add(1, Ordering::Relaxed);
                thread::sleep(Duration::from_millis(1));
            }
        });
        let progress = || {
            let target = made.load(Ordering::Relaxed) + 20;
            eventually("more connections", || {
                assert!(!load.is_finished(), "a connection failed");
                (made.load(Ordering::Relaxed) >= target).then_some(())
            });
        };
        progress();
        disturbance(&progress);
        progress();
    });
}

/// One Istio security resource in the server's namespace. `spec` is YAML in flow style.
pub(crate) fn resource(kind: &str, name: &str, spec: &str) -> String {
    format!(
        "---\napiVersion: security.istio.io/v1\nkind: {kind}\n\
         metadata: {{name: {name}, namespace: foo}}\nspec: {spec}\n"
    )
}

pub(crate) fn authorization(name: &str, spec: &str) -> String {
    resource("AuthorizationPolicy", name, spec)
}

/// Bytes in which a lost, repeated or moved piece shows.
pub(crate) fn pattern(length: usize, seed: u64) -> Vec<u8> {
    let mut bytes = vec![0; length.next_multiple_of(8)];
    for (index, word) in bytes.chunks_exact_mut(8).enumerate() {
        word.copy_from_slice(
            &(index as u64 + (seed << 32))
                .wrapping_mul(0x9e37_79b9_7f4a_7c15)
                .to_le_bytes(),
        );
    }
    bytes.truncate(length);
    bytes
}

/// Runs `inner` where `file` is `/etc/resolv.conf`.
pub(crate) fn with_resolv_conf(
    inner: &std::process::Command,
    file: &std::path::Path,
) -> std::process::Command {
    let mut command = std::process::Command::new("unshare");
    let script = r#"mount --bind "$0" /etc/resolv.conf && exec "$@""#;
    let variables = inner.get_envs();
    command
        .args(["--mount", "sh", "-c", script])
        .args([file.as_os_str(), inner.get_program()])
        .args(inner.get_args())
        .envs(variables.filter_map(|(name, value)| Some((name, value?))));
    if let Some(dir) = inner.get_current_dir() {
        command.current_dir(dir);
    }
    command
}
