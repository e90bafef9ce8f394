use std::fs;
use std::path::{Path, PathBuf};

use serde_json::Value;
use xshell::{Shell, TempDir, cmd};

use crate::workspace;

const XTASK: &str = env!("CARGO_BIN_EXE_xtask");

/// Packs the programs that `cargo xtask e2e` has built.
fn pack(sh: &Shell, umask: &str) -> TempDir {
    let (out, bin) = (
        sh.create_temp_dir().unwrap(),
        Path::new(XTASK).parent().unwrap(),
    );
    let (script, dir) = (format!(r#"umask {umask}; exec "$0" "$@""#), out.path());
    let pack = cmd!(
        sh,
        "sh -c {script} {XTASK} images --bin-dir {bin} --out {dir}"
    );
    let colour = if umask == "022" { "always" } else { "never" };
    let pack = pack.env("CARGO_TERM_COLOR", colour);
    pack.quiet().ignore_stdout().run().unwrap();
    out
}

/// An image, read as a runtime reads it: from the index down, checking each digest.
struct Unpacked {
    config: Value,
    root: PathBuf,
}

impl Unpacked {
    fn new(sh: &Shell, out: &Path, name: &str) -> Self {
        let layout = sh.create_dir(out.join(name)).unwrap();
        let root = sh.create_dir(layout.join("root")).unwrap();
        cmd!(sh, "tar -xf {out}/{name}.tar -C {layout}")
            .quiet()
            .run()
            .unwrap();
        let json = |path| serde_json::from_slice::<Value>(&fs::read(path).unwrap()).unwrap();
        let blob = |descriptor: &Value| {
            let hash = descriptor["digest"]
                .as_str()
                .unwrap()
                .strip_prefix("sha256:")
                .unwrap();
            let path = layout.join("blobs/sha256").join(hash);
            assert!(
                cmd!(sh, "sha256sum {path}")
                    .read()
                    .unwrap()
                    .starts_with(hash)
            );
            assert_eq!(descriptor["size"], fs::metadata(&path).unwrap().len());
            path
        };
        let manifest = json(blob(&json(layout.join("index.json"))["manifests"][0]));
        let (config, layer) = (blob(&manifest["config"]), blob(&manifest["layers"][0]));

        let docker = &json(layout.join("manifest.json"))[0];
        assert_eq!(docker["RepoTags"][0], format!("localhost/{name}:dev"));
        assert_eq!(layout.join(docker["Config"].as_str().unwrap()), config);
        assert_eq!(layout.join(docker["Layers"][0].as_str().unwrap()), layer);

        cmd!(sh, "tar -xf {layer} -C {root}").quiet().run().unwrap();
        let config = json(config)["config"].take();
        Self { config, root }
    }

    /// A shell's words for starting the image.
    fn start(&self) -> String {
        let text = |value: &Value| value.as_str().unwrap().to_owned();
        let entrypoint = self.config["Entrypoint"].as_array().unwrap().iter();
        format!(
            "env -i {} chroot --userspec={} '{}' {}",
            text(&self.config["Env"][0]),
            text(&self.config["User"]),
            self.root.display(),
            entrypoint.map(text).collect::<Vec<_>>().join(" ")
        )
    }
}

/// Runs `script` with a loopback of its own. All that it started ends with it.
fn isolated(sh: &Shell, script: &str) -> String {
    let script = format!("ip link set lo up; exec 2>&1; {script}");
    let unshare = cmd!(
        sh,
        "timeout 120 unshare --net --pid --kill-child sh -c {script}"
    );
    unshare.ignore_status().read().unwrap()
}

#[test]
fn the_same_programs_give_the_same_bytes() {
    let sh = workspace();
    let (first, second) = (pack(&sh, "022"), pack(&sh, "077"));
    for name in ["culvert.tar", "culvert-capture.tar", "loadgen.tar"] {
        let read = |out: &TempDir| fs::read(out.path().join(name)).unwrap();
        assert!(read(&first) == read(&second), "{name} differs");
    }
}

#[test]
fn each_image_runs_on_its_own_files() {
    let sh = workspace();
    let out = pack(&sh, "077");
    let [culvert, capture, loadgen] =
        ["culvert", "culvert-capture", "loadgen"].map(|name| Unpacked::new(&sh, out.path(), name));

    let version = isolated(&sh, &format!("{} --version", culvert.start()));
    assert_eq!(version, concat!("culvert ", env!("CARGO_PKG_VERSION")));

    let listed = sh.read_file(culvert.root.join("usr/share/doc/culvert/DEPENDENCIES.txt"));
    let listed = listed.unwrap();
    for name in ["\nca-certificates ", "\nlibc6 2.", "\nrustls v0.23."] {
        assert!(listed.contains(name), "{name} is not in {listed}");
    }

    let install = format!("{} install --proxy-uid 1337 --dns", capture.start());
    let rules = isolated(&sh, &format!("{install} && iptables-nft-save"));
    assert!(rules.contains("--to-ports 15001"), "{rules}");

    fs::write(loadgen.root.join("etc/hosts"), "127.0.0.1 echo.test\n").unwrap();
    let fortio = loadgen.start();
    let command = loadgen.config["Cmd"][0].as_str().unwrap();
    let reply = isolated(
        &sh,
        &format!(
            "{fortio} {command} & until {fortio} curl -payload hello echo.test:8080; do sleep 1; done"
        ),
    );
    assert!(reply.ends_with("hello"), "{reply}");
}

#[test]
fn a_private_root_of_the_packing_machine_stays_out() {
    const BUNDLE: &str = "etc/ssl/certs/ca-certificates.crt";
    const PRIVATE: &str = "-----BEGIN CERTIFICATE-----\ncHJpdmF0ZQ==\n-----END CERTIFICATE-----\n";
    let sh = workspace();
    let scratch = sh.create_temp_dir().unwrap();
    let (out, bin) = (scratch.path(), Path::new(XTASK).parent().unwrap());
    let trusted = out.join("trusted.crt");
    fs::write(
        &trusted,
        sh.read_file(format!("/{BUNDLE}")).unwrap() + PRIVATE,
    )
    .unwrap();
    let script = format!(r#"mount --bind "$0" /{BUNDLE} && exec "$@""#);
    let pack = cmd!(
        sh,
        "unshare --mount sh -c {script} {trusted} {XTASK} images --bin-dir {bin} --out {out}"
    );
    pack.quiet().ignore_stdout().run().unwrap();

    let public = fs::read_dir("/usr/share/ca-certificates/mozilla")
        .unwrap()
        .count();
    for name in ["culvert", "loadgen"] {
        let roots = sh
            .read_file(Unpacked::new(&sh, out, name).root.join(BUNDLE))
            .unwrap();
        assert!(!roots.contains(PRIVATE), "{name}");
        assert_eq!(roots.matches("BEGIN CERTIFICATE").count(), public, "{name}");
    }
}
