//! `culvert ca`, and the command line as a whole.

use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::path::Path;
use std::process::Command;
use std::time::{Duration, SystemTime};

use culvert_identity::Credentials;

const ISSUE: &str = "ca issue --ca-dir ca --identity spiffe://td/ns/shop/sa/web --out certs/web";

/// Standard output on success, and standard error otherwise.
fn culvert(dir: &Path, arguments: &str) -> Result<String, String> {
    let mut command = Command::new(env!("CARGO_BIN_EXE_culvert"));
    let output = command
        .current_dir(dir)
        .args(arguments.split_whitespace())
        .output()
        .unwrap();
    match output.status.success() {
        true => Ok(String::from_utf8(output.stdout).unwrap()),
        false => Err(String::from_utf8(output.stderr).unwrap()),
    }
}

#[test]
fn issues_a_usable_folder_with_private_keys() {
    let dir = tempfile::tempdir().unwrap();
    assert!(
        culvert(dir.path(), ISSUE)
            .unwrap_err()
            .contains("culvert ca init")
    );
    culvert(dir.path(), "ca init --ca-dir ca").unwrap();
    culvert(dir.path(), &format!("{ISSUE} --ttl 2h")).unwrap();

    let credentials = Credentials::from_dir(&dir.path().join("certs/web")).unwrap();
    assert_eq!(credentials.id().principal(), "td/ns/shop/sa/web");
    let valid_after = |hours| {
        credentials
            .validity()
            .contains(SystemTime::now() + Duration::from_hours(hours))
    };
    assert_eq!([0, 1, 3].map(valid_after), [true, true, false]);
    for key in ["ca/root-key.pem", "certs/web/key.pem"] {
        assert_eq!(
            fs::metadata(dir.path().join(key))
                .unwrap()
                .permissions()
                .mode()
                & 0o777,
            0o600
        );
    }
}

#[test]
fn replaces_nothing_without_force() {
    let dir = tempfile::tempdir().unwrap();
    for (command, folder, key) in [
        ("ca init --ca-dir ca", "ca", "root-key.pem"),
        (ISSUE, "certs/web", "key.pem"),
    ] {
        culvert(dir.path(), command).unwrap();
        let (folder, read) = (dir.path().join(folder), |path: &Path| {
            fs::read(path).unwrap()
        });
        let key = folder.join(key);
        let before = read(&key);
        assert!(
            culvert(dir.path(), command)
                .unwrap_err()
                .contains("--force")
        );
        assert_eq!(read(&key), before);

        // A certificate alone stops the command too, before any key is written.
        fs::remove_file(&key).unwrap();
        let count = fs::read_dir(&folder).unwrap().count();
        culvert(dir.path(), command).unwrap_err();
        assert_eq!(fs::read_dir(&folder).unwrap().count(), count);

        fs::write(&key, "old").unwrap();
        culvert(dir.path(), &format!("{command} --force")).unwrap();
        assert_ne!(read(&key), b"old");
        assert_eq!(
            fs::metadata(&key).unwrap().permissions().mode() & 0o777,
            0o600
        );
    }
}

#[test]
fn every_help_has_an_example() {
    for command in [
        "", "proxy", "ca", "ca init", "ca issue", "ca serve", "version",
    ] {
        let help = culvert(Path::new("."), &format!("{command} --help")).unwrap();
        assert!(help.contains("Example"), "{command}");
    }
    assert_eq!(
        culvert(Path::new("."), "version"),
        Ok(format!("culvert {}\n", env!("CARGO_PKG_VERSION")))
    );
}
