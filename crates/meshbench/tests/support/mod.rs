//! Runs the real meshbench, and watches the processes that it starts.

use std::fs::{self, File};
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Child, Command};
use std::sync::LazyLock;
use std::thread;
use std::time::{Duration, Instant};

use rustix::process::{Pid, Signal, kill_process};
use serde_json::Value;
use tempfile::TempDir;

/// The folder of the three programs. `cargo test --workspace` has built them all by now, but
/// `cargo test -p culvert-meshbench` builds only meshbench.
pub(crate) static PROGRAMS: LazyLock<&Path> = LazyLock::new(|| {
    let dir = Path::new(env!("CARGO_BIN_EXE_meshbench")).parent().unwrap();
    if !(dir.join("culvert").exists() && dir.join("loadgen").exists()) {
        let profile = dir.file_name().unwrap();
        let mut cargo = Command::new(env!("CARGO"));
        cargo.args(["build", "--workspace", "--bin=culvert", "--bin=loadgen"]);
        cargo.arg("--target-dir").arg(dir.parent().unwrap());
        if profile != "debug" {
            cargo.arg("--profile").arg(profile);
        }
        assert!(cargo.status().unwrap().success());
    }
    dir
});

/// A meshbench with folders of its own.
pub(crate) struct Meshbench {
    child: Child,
    dir: TempDir,
}

impl Meshbench {
    /// Starts `meshbench run ARGUMENTS --out ...`, with the arguments split at spaces.
    pub(crate) fn start(arguments: &str) -> Self {
        Self::start_with(arguments, |_| {})
    }

    pub(crate) fn start_with(arguments: &str, adjust: impl FnOnce(&mut Command)) -> Self {
        let dir = tempfile::tempdir().unwrap();
        fs::create_dir(dir.path().join("tmp")).unwrap();
        let printed = File::create(dir.path().join("printed")).unwrap();
        let mut command = Command::new(PROGRAMS.join("meshbench"));
        command.arg("run").args(arguments.split(' '));
        command.args(["--out", "out"]).current_dir(&dir);
        command
            .env("TMPDIR", dir.path().join("tmp"))
            .process_group(0);
        command.stdout(printed.try_clone().unwrap()).stderr(printed);
        adjust(&mut command);
        let child = command.spawn().unwrap();
        Self { child, dir }
    }

    /// Runs `study` from the file `study.yaml`, with at least one flag.
    pub(crate) fn start_file(study: &str, flags: &str, adjust: impl FnOnce(&mut Command)) -> Self {
        Self::start_with(&format!("study.yaml {flags}"), |command| {
            fs::write(command.get_current_dir().unwrap().join("study.yaml"), study).unwrap();
            adjust(command);
        })
    }

    /// Runs another command in the same folder, checks its status, and returns what it printed.
    #[track_caller]
    pub(crate) fn again(&self, arguments: &str, code: i32) -> String {
        let mut command = Command::new(PROGRAMS.join("meshbench"));
        command.args(arguments.split(' ')).current_dir(&self.dir);
        let output = command.output().unwrap();
        let printed = String::from_utf8([output.stdout, output.stderr].concat()).unwrap();
        assert_eq!(output.status.code(), Some(code), "{printed}");
        printed
    }

    pub(crate) fn id(&self) -> u32 {
        self.child.id()
    }

    /// Waits for the exit, and checks its status.
    #[track_caller]
    pub(crate) fn expect_exit(&mut self, code: Option<i32>) {
        let status = eventually("meshbench exits", || self.child.try_wait().unwrap());
        assert_eq!(status.code(), code, "{}", self.printed());
    }

    /// Standard output and standard error.
    pub(crate) fn printed(&self) -> String {
        fs::read_to_string(self.dir.path().join("printed")).unwrap()
    }

    pub(crate) fn out(&self, file: &str) -> PathBuf {
        self.dir.path().join("out").join(file)
    }

    pub(crate) fn read(&self, file: &str) -> String {
        fs::read_to_string(self.out(file)).unwrap()
    }

    /// One of the lists in `summary.json`.
    pub(crate) fn summary(&self, key: &str) -> Vec<Value> {
        let summary: Value = serde_json::from_str(&self.read("summary.json")).unwrap();
        summary[key].as_array().unwrap().clone()
    }

    /// Waits until a load is running through two proxies, and returns all of meshbench's children.
    pub(crate) fn children_under_load(&mut self, generator: &str) -> Vec<Process> {
        eventually("a load runs through proxies", || {
            let status = self.child.try_wait().unwrap();
            assert_eq!(status, None, "{}", self.printed());
            let children: Vec<_> = processes().filter(|p| p.parent == self.id()).collect();
            let count = |words| {
                children
                    .iter()
                    .filter(|p| p.command.contains(words))
                    .count()
            };
            (count("culvert proxy") == 2 && count(generator) == 1).then_some(children)
        })
    }

    /// Whether these processes, their groups and the throw-away files are all gone.
    pub(crate) fn has_cleaned_up(&self, children: &[Process]) -> bool {
        let related = |p: Process| children.iter().any(|child| child.group == p.group);
        let mut temporary = fs::read_dir(self.dir.path().join("tmp")).unwrap();
        !processes().any(related) && temporary.next().is_none()
    }
}

impl Drop for Meshbench {
    fn drop(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}

/// A process that is running, not merely waiting to be reaped.
pub(crate) struct Process {
    pub(crate) id: u32,
    pub(crate) command: String,
    parent: u32,
    group: u32,
}

fn processes() -> impl Iterator<Item = Process> {
    fs::read_dir("/proc").unwrap().filter_map(|entry| {
        let dir = entry.ok()?.path();
        let id = dir.file_name()?.to_str()?.parse().ok()?;
        let stat = fs::read_to_string(dir.join("stat")).ok()?;
        let mut fields = stat.rsplit_once(") ")?.1.split(' ');
        fields.next().filter(|state| *state != "Z")?;
        Some(Process {
            id,
            parent: fields.next()?.parse().ok()?,
            group: fields.next()?.parse().ok()?,
            command: fs::read_to_string(dir.join("cmdline"))
                .ok()?
                .replace('\0', " "),
        })
    })
}

pub(crate) fn signal(id: u32, signal: Signal) {
    kill_process(Pid::from_raw(id.cast_signed()).unwrap(), signal).unwrap();
}

#[track_caller]
pub(crate) fn eventually<T>(what: &str, mut attempt: impl FnMut() -> Option<T>) -> T {
    let deadline = Instant::now() + Duration::from_secs(600);
    loop {
        if let Some(value) = attempt() {
            return value;
        }
        assert!(Instant::now() < deadline, "timed out until {what}");
        thread::sleep(Duration::from_millis(20));
    }
}
