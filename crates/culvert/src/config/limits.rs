//! How much the data path may hold, from the environment and from what the system allows.

use std::fs;
use std::path::Path;

use anyhow::{Result, bail};
use culvert_proxy::{Counts, Limits};
use rustix::process::{Resource, getrlimit};

use super::Env;

const MAX_COUNT: usize = 1 << 30;
const BYTES: std::ops::RangeInclusive<usize> = 4 << 20..=1 << 40;

pub(super) fn limits(env: &Env, is_node: bool) -> Result<Limits> {
    let descriptors = getrlimit(Resource::Nofile).maximum;
    let total = Counts {
        connections: default_connections(descriptors.map_or(usize::MAX, |limit| limit as usize)),
        tunnels: 65_536,
        // Anybody can start one, and keep it for its deadline.
        handshakes: 4096,
    };
    let total = counts(env, "CULVERT_MAX", total)?;
    let per_pod = counts(env, "CULVERT_MAX_POD", total)?;
    if !is_node && per_pod != total {
        bail!(
            "the CULVERT_MAX_POD_ variables are for a node proxy, and this one serves one workload; \
             leave POD_ out of the name"
        );
    }

    let cgroups = fs::read_to_string("/proc/self/cgroup").unwrap_or_default();
    let container = memory_limit(Path::new("/sys/fs/cgroup"), &cgroups);
    let wanted = "a size like 256Mi or 2Gi, from 4Mi to 1024Gi";
    let buffered_bytes = env.parse("CULVERT_MAX_BUFFERED_BYTES", wanted, |text| {
        size(text).filter(|bytes| BYTES.contains(bytes))
    })?;
    Ok(Limits {
        total,
        per_pod: is_node.then_some(per_pod),
        buffered_bytes: buffered_bytes.unwrap_or(default_buffered_bytes(container)),
    })
}

fn counts(env: &Env, prefix: &str, default: Counts) -> Result<Counts> {
    let count = |name, default| {
        // A tunnel and its first stream are two connections.
        let least = if name == "CONNECTIONS" { 8 } else { 1 };
        let given = env.number(&format!("{prefix}_{name}"), least..=MAX_COUNT)?;
        anyhow::Ok(given.unwrap_or(default))
    };
    Ok(Counts {
        connections: count("CONNECTIONS", default.connections)?,
        tunnels: count("TUNNELS", default.tunnels)?,
        handshakes: count("HANDSHAKES", default.handshakes)?,
    })
}

/// Keeps descriptors back for listeners, DNS, probes and the control plane, and one to refuse with.
fn default_connections(descriptors: usize) -> usize {
    let reserve = (descriptors / 16).max(48).min(descriptors / 2);
    (descriptors - reserve).min(1 << 20)
}

/// The tightest memory limit on this process. `cgroups` is the text of `/proc/self/cgroup`.
///
/// Under v1, a container has its own cgroup mounted at `root`. Under v2, a privileged container or
/// a systemd service sees the whole tree, and the limit may be on any cgroup along its path.
fn memory_limit(root: &Path, cgroups: &str) -> Option<usize> {
    let own = cgroups.lines().find_map(|line| line.strip_prefix("0::/"));
    Path::new(own.unwrap_or_default())
        .ancestors()
        .map(|cgroup| root.join(cgroup).join("memory.max"))
        .chain([root.join("memory/memory.limit_in_bytes")])
        .filter_map(|file| fs::read_to_string(file).ok()?.trim().parse().ok())
        .min()
}

/// A container's limit also has to cover the mesh, each connection's state and the kernel's buffers.
fn default_buffered_bytes(container: Option<usize>) -> usize {
    container
        .map_or(usize::MAX, |limit| limit / 4)
        .clamp(*BYTES.start(), 1 << 30)
}

/// Bytes, as Kubernetes writes a whole number of them.
fn size(text: &str) -> Option<usize> {
    let (number, unit) = text.split_at(
        text.find(|c: char| !c.is_ascii_digit())
            .unwrap_or(text.len()),
    );
    let unit: usize = match unit {
        "" => 1,
        "k" => 1000,
        "M" => 1_000_000,
        "G" => 1_000_000_000,
        "Ki" => 1 << 10,
        "Mi" => 1 << 20,
        "Gi" => 1 << 30,
        _ => return None,
    };
    unit.checked_mul(number.parse().ok()?)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn defaults_follow_what_the_system_allows() {
        let descriptors = [64, 1024, 20_000, usize::MAX];
        assert_eq!(
            descriptors.map(default_connections),
            [32, 960, 18_750, 1 << 20]
        );
        let containers = [None, Some(1 << 62), Some(256 << 20), Some(1)];
        assert_eq!(
            containers.map(default_buffered_bytes),
            [1 << 30, 1 << 30, 64 << 20, 4 << 20]
        );
    }

    #[test]
    fn the_tightest_memory_limit_is_found_under_either_cgroup_version() {
        let limit = |cgroups, files: &[(&str, &str)]| {
            let root = tempfile::tempdir().unwrap();
            for (file, text) in files {
                let file = root.path().join(file);
                fs::create_dir_all(file.parent().unwrap()).unwrap();
                fs::write(file, format!("{text}\n")).unwrap();
            }
            memory_limit(root.path(), cgroups)
        };
        let v1 = [("memory/memory.limit_in_bytes", "100")];
        assert_eq!(limit("4:memory:/pod/app\n0::/pod/app\n", &v1), Some(100));
        assert_eq!(limit("0::/\n", &[("memory.max", "100")]), Some(100));
        assert_eq!(limit("", &[("memory.max", "100")]), Some(100));
        assert_eq!(limit("0::/\n", &[("memory.max", "max")]), None);

        let tree = [
            ("pod/memory.max", "200"),
            ("pod/small/memory.max", "100"),
            ("pod/large/memory.max", "300"),
            ("pod/unlimited/memory.max", "max"),
        ];
        assert_eq!(limit("0::/pod/small\n", &tree), Some(100));
        assert_eq!(limit("0::/pod/large\n", &tree), Some(200));
        assert_eq!(limit("0::/pod/unlimited\n", &tree), Some(200));
        assert_eq!(limit("0::/elsewhere\n", &tree), None);
    }

    #[test]
    fn variables_are_read_or_named() {
        let read = |name, value, is_node| {
            limits(&Env::new([(format!("CULVERT_MAX_{name}"), value)]), is_node)
                .map_err(|error| error.to_string())
        };
        for (text, bytes) in [("64Mi", 64 << 20), ("5M", 5_000_000), ("8388608", 8 << 20)] {
            assert_eq!(
                read("BUFFERED_BYTES", text, false).unwrap().buffered_bytes,
                bytes
            );
        }
        let node = read("POD_TUNNELS", "7", true).unwrap();
        assert_eq!(
            (node.total.tunnels, node.per_pod.unwrap().tunnels),
            (65_536, 7)
        );

        for (name, value, complaint) in [
            ("BUFFERED_BYTES", "64MB", "like 256Mi"),
            ("BUFFERED_BYTES", "64", "from 4Mi"),
            ("BUFFERED_BYTES", "99999999999999Gi", "to 1024Gi"),
            ("CONNECTIONS", "0", "from 8"),
            ("POD_TUNNELS", "7", "for a node proxy"),
        ] {
            let error = read(name, value, false).unwrap_err();
            assert!(error.contains(complaint), "{error}");
        }
    }
}
