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
    let archive = cmd!(sh, "{xtask} dist --bin-dir {built} --out {home}")
        .read()
        .unwrap();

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
