//! `cargo xtask guest`: proves the kernel's WireGuard and IPsec planes, on a kernel that has them.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use xshell::{Shell, cmd};

use crate::images::Rootfs;
use crate::programs::Programs;
use crate::shell;

/// Prove meshbench's kernel WireGuard and IPsec in an emulated guest, with Debian's kernel
#[derive(clap::Args)]
#[command(after_help = "Example:\n  cargo xtask guest --profile quick")]
pub(crate) struct Guest {
    #[command(flatten)]
    programs: Programs,
    /// An amd64 linux-image package [default: download the current cloud kernel with apt]
    #[arg(long, value_name = "FILE")]
    kernel: Option<PathBuf>,
}

const PROGRAMS: &[(&str, &str)] = &[
    ("busybox", "Debian: busybox"),
    ("depmod", "Debian: kmod"),
    ("dpkg-deb", "Debian: dpkg"),
    ("ip", "Debian: iproute2"),
    ("qemu-system-x86_64", "Debian: qemu-system-x86"),
    ("wg", "Debian: wireguard-tools"),
];
const OURS: [&str; 3] = ["culvert", "loadgen", "meshbench"];
/// Where the modules for networking and ciphers are.
const MODULES: [&str; 6] = [
    "arch",
    "crypto",
    "drivers/net/veth.ko",
    "drivers/net/wireguard",
    "lib",
    "net",
];
/// What the guest's init prints last, if all went well.
const PASSED: &str = "guest: passed";

impl Guest {
    pub(crate) fn run(self) -> Result<()> {
        shell::require(&shell::missing_programs(PROGRAMS))?;
        let bin = self.programs.folder(&OURS)?;
        let (sh, kernel) = (shell::workspace()?, self.kernel.map(std::path::absolute));
        let files = sh.current_dir().join("deploy/guest");
        let scratch = sh.create_temp_dir()?;
        sh.change_dir(scratch.path());
        let package = kernel.map_or_else(|| download(&sh), |path| Ok(path?))?;
        cmd!(sh, "dpkg-deb --extract {package} kernel")
            .quiet()
            .run()?;

        let root = Rootfs::new(scratch.path(), "guest")?;
        let version = add_modules(&sh, &root)?;
        for name in OURS {
            let path = format!("/usr/bin/{name}");
            root.program(&bin.join(name), &path)?;
            root.strip(&path)?;
        }
        for (name, path) in [
            ("busybox", "/usr/bin/busybox"),
            ("ip", "/usr/bin/ip"),
            ("modprobe", "/sbin/modprobe"),
            ("wg", "/usr/bin/wg"),
        ] {
            root.program(&shell::find_program(name).context(name)?, path)?;
        }
        root.iptables()?;
        root.copy(&files.join("init"), "/init", 0o755)?;
        root.copy(&files.join("study.yaml"), "/study.yaml", 0o644)?;
        let (pack, dir) = (
            r#"cd "$0" && find . | busybox cpio -o -H newc >../initrd"#,
            root.dir(),
        );
        cmd!(sh, "sh -c {pack} {dir}")
            .quiet()
            .ignore_stderr()
            .run()?;

        // KVM is not tried: where /dev/kvm exists but cannot nest, qemu hangs.
        let console = cmd!(
            sh,
            "timeout --foreground 600 qemu-system-x86_64 -accel tcg -cpu max -m 1536
             -nodefaults -nic none -display none -serial stdio -no-reboot
             -kernel kernel/boot/vmlinuz-{version} -initrd initrd -append 'console=ttyS0 quiet panic=-1'"
        );
        let printed = console.stdin("").read()?;
        println!("{printed}");
        ensure!(printed.contains(PASSED), "the guest failed; see above");
        Ok(())
    }
}

fn download(sh: &Shell) -> Result<PathBuf> {
    let depends = cmd!(sh, "apt-cache depends linux-image-cloud-amd64").read()?;
    let name = (depends.lines())
        .find_map(|line| line.trim().strip_prefix("Depends: "))
        .context("apt knows no cloud kernel; run `apt-get update`, or give --kernel")?;
    cmd!(sh, "apt-get download -qq {name}").run()?;
    sh.read_dir(".")?.pop().context("apt downloaded nothing")
}

/// Gives the guest's kernel modules that it can load on demand, and returns its version.
fn add_modules(sh: &Shell, root: &Rootfs) -> Result<String> {
    let from = ["kernel/lib/modules", "kernel/usr/lib/modules"]
        .into_iter()
        .find_map(|dir| sh.read_dir(dir).ok()?.pop())
        .context("the package holds no kernel modules")?;
    let version = from.file_name().unwrap_or_default().display().to_string();
    let (top, wanted) = (root.dir(), MODULES.map(|part| format!("./kernel/{part}")));
    let to = sh.create_dir(top.join(Path::new("lib/modules").join(&version)))?;
    let _inside = sh.push_dir(from);
    let listing = cmd!(sh, "find . -type f").read()?;
    let files = listing.lines().filter(|file| {
        file.starts_with("./modules.") || wanted.iter().any(|part| file.starts_with(part))
    });
    cmd!(sh, "cp --parents --target-directory {to} {files...}")
        .quiet()
        .run()?;
    let depmod = shell::find_program("depmod").context("depmod")?;
    cmd!(sh, "{depmod} --basedir {top} {version}")
        .quiet()
        .run()?;
    Ok(version)
}
