//! Images of the programs that a cluster is given, since it can pull none.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use xshell::cmd;

use crate::images::{Image, Rootfs};
use crate::shell;

/// What every cluster needs: the process that holds a pod's namespaces, and DNS.
pub(super) fn system(out: &Path) -> Result<Vec<PathBuf>> {
    let sh = shell::workspace()?;
    let scratch = sh.create_temp_dir()?;
    let pause = scratch.path().join("pause");
    let compile = cmd!(sh, "cc -Os -s -o {pause} deploy/cluster/pause.c");
    compile.quiet().run()?;
    let coredns = shell::find_program("coredns").context("cannot find `coredns`")?;
    Ok(vec![
        single_program("pause", &["/pause"], &pause, out)?,
        single_program("coredns", &["/coredns"], &coredns, out)?,
    ])
}

/// Istio's three images, from the programs in `bin`.
pub(super) fn istio(bin: &Path, out: &Path) -> Result<Vec<PathBuf>> {
    const AGENT: Image = Image {
        name: "install-cni",
        command: &["/usr/local/bin/install-cni"],
        workdir: "/opt/cni/bin",
        ..Image::DEFAULT
    };
    let agent = Rootfs::new(out, AGENT.name)?;
    agent.program(&bin.join("install-cni"), AGENT.command[0])?;
    agent.program(&bin.join("istio-cni"), "/opt/cni/bin/istio-cni")?;
    agent.iptables()?;
    // The agent mounts over this file.
    agent.text("/etc/nsswitch.conf", "")?;

    let pilot = bin.join("pilot-discovery");
    Ok(vec![
        AGENT.write(&[agent], "localhost", "dev")?,
        single_program("pilot", &["/pilot-discovery"], &pilot, out)?,
        single_program("ztunnel", &["/ztunnel"], &bin.join("ztunnel"), out)?,
    ])
}

/// Linkerd's two images, with its programs where its charts look for them.
pub(super) fn linkerd(bin: &Path, out: &Path) -> Result<Vec<PathBuf>> {
    const CONTROLLER: Image = Image {
        name: "linkerd-controller",
        entrypoint: &["/controller"],
        ..Image::DEFAULT
    };
    const PROXY: Image = Image {
        name: "linkerd-proxy",
        entrypoint: &["/usr/lib/linkerd/linkerd2-proxy-identity"],
        ..Image::DEFAULT
    };
    let controller = Rootfs::new(out, CONTROLLER.name)?;
    for name in ["controller", "linkerd-policy-controller"] {
        controller.program(&bin.join(name), &format!("/{name}"))?;
    }
    let proxy = Rootfs::new(out, PROXY.name)?;
    for suffix in ["", "-identity", "-init"] {
        let name = format!("linkerd2-proxy{suffix}");
        proxy.program(&bin.join(&name), &format!("/usr/lib/linkerd/{name}"))?;
    }
    proxy.iptables()?;
    Ok(vec![
        CONTROLLER.write(&[controller], "localhost", "dev")?,
        PROXY.write(&[proxy], "localhost", "dev")?,
    ])
}

pub(super) fn kindnet(bin: &Path, out: &Path) -> Result<PathBuf> {
    const IMAGE: Image = Image {
        name: "kindnet",
        command: &["/bin/kindnetd"],
        ..Image::DEFAULT
    };
    let root = Rootfs::new(out, IMAGE.name)?;
    root.program(&bin.join("kindnetd"), IMAGE.command[0])?;
    root.program(&bin.join("cni-kindnet"), "/opt/cni/bin/cni-kindnet")?;
    // Its init container copies the plugin with these.
    for (name, package) in [("sh", "dash"), ("cat", "coreutils"), ("chmod", "coreutils")] {
        root.system_program(name, package, &format!("/usr/bin/{name}"))?;
    }
    IMAGE.write(&[root], "localhost", "dev")
}

/// An image of one program.
fn single_program(
    name: &'static str,
    entrypoint: &'static [&'static str; 1],
    program: &Path,
    out: &Path,
) -> Result<PathBuf> {
    let root = Rootfs::new(out, name)?;
    root.program(program, entrypoint[0])?;
    let image = Image {
        name,
        // Istio's chart refuses to run istiod as root, and sets ztunnel's user itself.
        user: "1337:1337",
        entrypoint,
        ..Image::DEFAULT
    };
    image.write(&[root], "localhost", "dev")
}
