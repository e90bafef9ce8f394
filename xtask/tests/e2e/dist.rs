//! The release archive, unpacked as its manual says.

use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::Command;

use xshell::cmd;

#[test]
fn the_archive_installs_programs_that_run_and_their_manual() {
    let (sh, xtask) = (crate::workspace(), Path::new(env!("CARGO_BIN_EXE_xtask")));
    let (folder, built) = (sh.create_temp_dir().unwrap(), xtask.parent().unwrap());
    let home = folder.path();
    let written = cmd!(sh, "{xtask} dist --deb --bin-dir {built} --out {home}")
        .read()
        .unwrap();
    let (archive, package) = written.split_once('\n').unwrap();
    install_upgrade_and_remove(package, &home.join("debian"));

    sh.change_dir(home);
    cmd!(sh, "sha256sum -c {archive}.sha256").run().unwrap();
    cmd!(sh, "tar -xzf {archive} --strip-components 1")
        .run()
        .unwrap();
    for program in ["culvert", "loadgen", "meshbench"] {
        let version = cmd!(sh, "{home}/bin/{program} --version").read().unwrap();
        assert!(version.ends_with(env!("CARGO_PKG_VERSION")), "{version}");
        for path in [
            format!("man/man1/{program}.1"),
            format!("zsh/site-functions/_{program}"),
        ] {
            assert!(home.join("share").join(&path).is_file(), "{path}");
        }
    }
    assert!(home.join("lib/systemd/system/culvert.service").is_file());
    let crates = sh.read_file("share/doc/culvert/DEPENDENCIES.txt").unwrap();
    assert!(
        crates.contains("\nrustls v0.23.") && !crates.contains("(/"),
        "{crates}"
    );
    // As `nobody`, with no other program to be found.
    cmd!(sh, "chmod a+rwx {home}").run().unwrap();
    let mut study = Command::new(home.join("bin/meshbench"));
    study.args([
        "run",
        "quick",
        "--rounds=1",
        "--duration=100ms",
        "--out=results",
    ]);
    study.env_clear().current_dir(home).uid(65534).gid(65534);
    assert!(study.status().unwrap().success());
    assert!(home.join("results/report.html").is_file());

    for path in [
        "LICENSE",
        "docs/install.md",
        "deploy/charts/culvert/Chart.yaml",
    ] {
        assert!(
            home.join("share/doc/culvert").join(path).is_file(),
            "{path}"
        );
    }
}

/// With dpkg, in a `root` of its own, where a script stands in for systemctl.
fn install_upgrade_and_remove(package: &str, root: &Path) {
    let sh = crate::workspace();
    sh.change_dir(sh.create_dir(root).unwrap());
    for file in ["etc/passwd", "etc/group", "var/lib/dpkg/status"] {
        sh.write_file(file, "").unwrap();
    }
    let script = "#!/bin/sh\necho \"$*\" >> \"$DPKG_ROOT/calls\"\n";
    sh.write_file("stand-in/systemctl", script).unwrap();
    cmd!(sh, "chmod +x stand-in/systemctl").run().unwrap();
    let path = format!("{}/stand-in:/usr/sbin:/usr/bin:/sbin:/bin", root.display());
    let dpkg = |action: &str, what: &str| {
        let flags = [
            "--force-depends",
            "--force-script-chrootless",
            "--log=/dev/null",
        ];
        let command = cmd!(sh, "dpkg --root {root} {flags...} {action} {what}");
        command.env("PATH", &path).run().unwrap();
    };

    dpkg("--install", package);
    assert!(sh.read_file("etc/passwd").unwrap().starts_with("culvert:"));
    let unit = sh.read_file("usr/lib/systemd/system/culvert.service");
    assert!(unit.unwrap().contains("\nExecStart=/usr/bin/culvert proxy"));
    cmd!(sh, "{root}/usr/bin/culvert --version").run().unwrap();
    assert!(
        sh.read_file("var/lib/dpkg/status")
            .unwrap()
            .contains("libc6 (>= 2.")
    );

    sh.create_dir("run/systemd/system").unwrap();
    dpkg("--install", package);
    dpkg("--purge", "culvert");
    assert_eq!(
        sh.read_file("calls").unwrap(),
        "daemon-reload\n--quiet is-active culvert\nreload culvert\nstop culvert\n"
    );
    assert!(!root.join("usr/bin/culvert").exists());
}
