//! Packing for arm64 on amd64, as skopeo and dpkg read it and qemu runs it.

use std::fs;
use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};

use serde_json::Value;
use xshell::{Shell, cmd};

const XTASK: &str = env!("CARGO_BIN_EXE_xtask");

/// Building our own programs for arm64 takes minutes. This one uses the C library's resolver, as they do.
const STAND_IN: &str = r#"
#include <netdb.h>
#include <stdio.h>
int main(int count, char **words) {
    return puts(count > 1 ? "Stands in" : gethostbyname("echo.test") ? "resolved" : "failed") < 0;
}
"#;

fn stand_ins(sh: &Shell, out: &Path) -> PathBuf {
    let bin = sh.create_dir(out.join("bin")).unwrap();
    for name in ["culvert", "loadgen", "meshbench"] {
        let compile = cmd!(sh, "aarch64-linux-gnu-gcc -x c -o {bin}/{name} -");
        compile.stdin(STAND_IN).run().unwrap();
    }
    bin
}

#[test]
fn the_debian_package_depends_on_that_architectures_own_libraries() {
    let sh = crate::workspace();
    let scratch = sh.create_temp_dir().unwrap();
    let (out, bin) = (scratch.path(), stand_ins(&sh, scratch.path()));
    let written = cmd!(sh, "{XTASK} dist --deb --bin-dir {bin} --out {out}").read();
    let written = written.unwrap();
    let (archive, package) = written.split_once('\n').unwrap();
    assert!(archive.ends_with("-aarch64-linux.tar.gz"), "{archive}");
    let fields = cmd!(sh, "dpkg-deb --field {package} Architecture Depends").read();
    assert_eq!(
        fields.unwrap(),
        "Architecture: arm64\nDepends: libc6 (>= 2.34), passwd"
    );
}

#[test]
fn one_archive_has_an_image_that_runs_for_each_platform() {
    let sh = crate::workspace();
    let scratch = sh.create_temp_dir().unwrap();
    let (out, native) = (scratch.path(), Path::new(XTASK).parent().unwrap());
    let foreign = stand_ins(&sh, out);
    let pack = || cmd!(sh, "{XTASK} images --out {out} --bin-dir {foreign}");
    pack().arg("--bin-dir").arg(native).run().unwrap();

    let archive = format!("oci-archive:{}/culvert-capture.tar", out.display());
    let inspect = |flags: &[&str]| -> Value {
        let printed = cmd!(sh, "skopeo inspect {flags...} {archive}").read();
        serde_json::from_str(&printed.unwrap()).unwrap()
    };
    let index = inspect(&["--raw"]);
    let platforms = index["manifests"].as_array().unwrap().iter();
    let platforms = Vec::from_iter(platforms.map(|it| &it["platform"]["architecture"]));
    assert_eq!(platforms, ["amd64", "arm64"]);

    // skopeo checks each digest as it copies.
    let (copy, root) = (out.join("copy"), sh.create_dir(out.join("root")).unwrap());
    cmd!(
        sh,
        "skopeo --insecure-policy --override-arch=arm64 copy {archive} dir:{copy}"
    )
    .run()
    .unwrap();
    let image = inspect(&["--override-arch=arm64"]);
    assert_eq!(image["Architecture"], "arm64");
    let layer = image["Layers"][0].as_str().unwrap().replace("sha256:", "");
    cmd!(sh, "tar -xf {copy}/{layer} -C {root}").run().unwrap();

    let kinds = cmd!(sh, "find {root} -type f -exec file --brief '{}' +").read();
    assert!(!kinds.unwrap().contains("x86-64"));
    let listed = sh.read_file(root.join("usr/share/doc/culvert/DEPENDENCIES.txt"));
    let listed = listed.unwrap();
    for name in [
        "\nlibc6 2.",
        "\niptables 1.",
        "\niproute2 ",
        "\nrustls v0.23.",
    ] {
        assert!(listed.contains(name), "{name} is not in {listed}");
    }

    fs::copy("/usr/bin/qemu-aarch64-static", root.join("qemu")).unwrap();
    sh.write_file(root.join("etc/hosts"), "127.0.0.1 echo.test\n")
        .unwrap();
    for (command, expected) in [
        ("/usr/local/bin/culvert", "resolved"),
        ("/usr/sbin/ip -V", "iproute2"),
        ("/usr/sbin/iptables-legacy -j REDIRECT -h", "--to-ports"),
    ] {
        let words = command.split(' ');
        let printed = cmd!(sh, "unshare --net chroot {root} /qemu {words...}").read();
        assert!(printed.unwrap().contains(expected), "{command}");
    }

    let broken = sh.create_dir(out.join("broken")).unwrap();
    symlink("/bin/false", broken.join("qemu-aarch64-static")).unwrap();
    let path = format!("{}:{}", broken.display(), sh.var("PATH").unwrap());
    let failure = pack().env("PATH", path).ignore_status().read_stderr();
    assert!(failure.unwrap().contains("broken/qemu-aarch64-static"));

    let twice = pack().arg("--bin-dir").arg(&foreign).ignore_status();
    assert!(twice.read_stderr().unwrap().contains("two of the folders"));
    fs::copy(native.join("loadgen"), foreign.join("loadgen")).unwrap();
    let mixed = pack().ignore_status().read_stderr().unwrap();
    assert!(mixed.contains("loadgen is a program for amd64"), "{mixed}");
}
