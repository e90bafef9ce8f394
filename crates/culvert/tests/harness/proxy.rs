//! A `culvert proxy` process, its log and its endpoints.

use std::io::{BufRead, BufReader, Read};
use std::net::SocketAddr;
use std::path::Path;
use std::process::{Child, Command, ExitStatus, Stdio};
use std::sync::{Arc, Mutex};

use rustix::process::{Pid, Signal, kill_process};
use serde_json::Value;

use super::eventually;
use super::wire::Wire;

pub(crate) struct Proxy {
    child: Child,
    /// The process that has taken its place, and that writes to the same log.
    successor: Mutex<Option<Pid>>,
    log: Arc<Mutex<Vec<String>>>,
}

impl Proxy {
    /// `culvert proxy` with none of the caller's environment, logging JSON.
    pub(crate) fn command() -> Command {
        let mut command = Command::new(env!("CARGO_BIN_EXE_culvert"));
        command
            .arg("proxy")
            .env_clear()
            .env("RUST_LOG", "info")
            .env("LOG_FORMAT", "json");
        command
    }

    /// Writes `config` to `path`, and gives the command for a proxy on it with one worker.
    pub(crate) fn configured(path: &Path, config: &str) -> Command {
        std::fs::write(path, config).unwrap();
        let mut command = Self::command();
        command
            .arg("--config")
            .arg(path)
            .env("ZTUNNEL_WORKER_THREADS", "1");
        command
    }

    /// Starts a [configured](Self::configured) proxy, and waits until it is ready.
    pub(crate) fn with_config(path: &Path, config: &str) -> Self {
        Self::start(&mut Self::configured(path, config))
    }

    /// Starts `command` and waits until the proxy is ready.
    pub(crate) fn start(command: &mut Command) -> Self {
        let mut proxy = Self::spawn(command);
        eventually("the proxy to be ready", || {
            assert_eq!(proxy.child.try_wait().unwrap(), None, "the proxy stopped");
            let in_either_format = [r#""message":"ready""#, "\tready\t"];
            (in_either_format.iter()).find_map(|ready| proxy.logged(&[ready]).pop())
        });
        proxy
    }

    pub(crate) fn spawn(command: &mut Command) -> Self {
        let mut child = command
            .stdin(Stdio::null())
            .stdout(Stdio::piped())
            .stderr(Stdio::piped())
            .spawn()
            .unwrap();
        let log = Arc::default();
        collect(child.stdout.take().unwrap(), &log);
        collect(child.stderr.take().unwrap(), &log);
        Self {
            child,
            successor: Mutex::default(),
            log,
        }
    }

    pub(crate) fn pid(&self) -> u32 {
        self.current().as_raw_pid().unsigned_abs()
    }

    fn current(&self) -> Pid {
        let successor = *self.successor.lock().unwrap_or_else(|it| it.into_inner());
        successor.unwrap_or(Pid::from_child(&self.child))
    }

    /// Sends SIGUSR2, and waits until a successor has everything and the old process has stopped.
    #[track_caller]
    pub(crate) fn upgrade(&self) {
        self.try_upgrade().unwrap();
    }

    /// The same, or else gives the reason why the old process serves on.
    #[track_caller]
    pub(crate) fn try_upgrade(&self) -> Result<(), String> {
        let parts = [
            "the successor has taken over",
            "the upgrade failed",
            r#""message":"stopped""#,
        ];
        let before = parts.map(|part| self.logged(&[part]).len());
        let new = |index: usize| self.logged(&[parts[index]]).get(before[index]).cloned();
        self.request_upgrade();
        let line = eventually("the upgrade to end", || new(0).or_else(|| new(1)));
        let pid = line["pid"]
            .as_i64()
            .ok_or_else(|| line["error"].to_string())?;
        *self.successor.lock().unwrap() = Pid::from_raw(pid as i32);
        eventually("the old process to stop", || new(2));
        Ok(())
    }

    /// Only sends SIGUSR2.
    pub(crate) fn request_upgrade(&self) {
        kill_process(self.current(), Signal::USR2).unwrap();
    }

    /// Waits for the successor after `earlier` others to take over, and follows it.
    pub(crate) fn wait_for_successor(&self, earlier: usize) {
        let pid = eventually("a successor", || {
            self.logged(&["the successor has taken over"])
                .get(earlier)?["pid"]
                .as_i64()
        });
        *self.successor.lock().unwrap() = Pid::from_raw(pid as i32);
    }

    /// The addresses of the listeners of one kind, in the configuration's order.
    pub(crate) fn listeners(&self, kind: &str) -> Vec<SocketAddr> {
        let lines = self.logged(&[
            r#""message":"listening""#,
            &format!(r#""listener":"{kind}""#),
        ]);
        let plain = self.logged(&[&format!("\tlistening\tlistener=\"{kind}\"")]);
        let plain = plain.iter().map(|line| line.as_str()?.rsplit('=').next());
        let addresses = lines.iter().map(|line| line["address"].as_str());
        Vec::from_iter(
            addresses
                .chain(plain)
                .map(|it| it.unwrap().parse().unwrap()),
        )
    }

    pub(crate) fn listener(&self, kind: &str) -> SocketAddr {
        self.listeners(kind)[0]
    }

    /// The log lines so far that contain all of `parts`.
    pub(crate) fn logged(&self, parts: &[&str]) -> Vec<Value> {
        let log = self.log.lock().unwrap();
        let lines = log
            .iter()
            .filter(|line| parts.iter().all(|part| line.contains(part)));
        lines
            .map(|line| serde_json::from_str(line).unwrap_or_else(|_| line.as_str().into()))
            .collect()
    }

    /// Waits for a log line that contains all of `parts`.
    #[track_caller]
    pub(crate) fn wait_for_log(&self, parts: &[&str]) -> Value {
        eventually(&format!("a log line with {parts:?}"), || {
            self.logged(parts).pop()
        })
    }

    /// Runs `edit`, and waits until the proxy has put the result in force.
    #[track_caller]
    pub(crate) fn reload(&self, edit: impl FnOnce()) {
        let reloads = || self.logged(&[r#""message":"reloaded""#]).len();
        let before = reloads();
        edit();
        eventually("a reload", || (reloads() > before).then_some(()));
    }

    /// The sum of the series called `name` that have all of `labels`, each as `key="value"`.
    pub(crate) fn metric(&self, name: &str, labels: &[&str]) -> f64 {
        let response = Wire::connect(self.listener("metrics")).get("/metrics");
        let series = response
            .body
            .lines()
            .filter_map(|line| line.strip_prefix(name));
        series
            .filter(|rest| {
                rest.starts_with(['{', ' ']) && labels.iter().all(|label| rest.contains(label))
            })
            .map(|rest| rest.rsplit(' ').next().unwrap().parse::<f64>().unwrap())
            .sum()
    }

    #[track_caller]
    pub(crate) fn wait_for_metric(&self, name: &str, labels: &[&str], value: f64) {
        let what = format!("{name}{labels:?} to be {value}");
        eventually(&what, || (self.metric(name, labels) == value).then_some(()));
    }

    /// Sends SIGHUP.
    pub(crate) fn hang_up(&self) {
        kill_process(self.current(), Signal::HUP).unwrap();
    }

    /// Stops the process while `meanwhile` runs.
    pub(crate) fn paused<T>(&self, meanwhile: impl FnOnce() -> T) -> T {
        kill_process(self.current(), Signal::STOP).unwrap();
        // Its threads go on until one of them has taken the signal.
        eventually("the proxy to stop", || {
            let threads = std::fs::read_dir(format!("/proc/{}/task", self.pid())).unwrap();
            let stat = |it: std::fs::DirEntry| std::fs::read_to_string(it.path().join("stat")).ok();
            let mut stats = threads.flatten().filter_map(stat);
            stats.all(|it| it.contains(") T ")).then_some(())
        });
        let result = meanwhile();
        kill_process(self.current(), Signal::CONT).unwrap();
        result
    }

    /// Sends SIGTERM.
    pub(crate) fn terminate(&self) {
        kill_process(self.current(), Signal::TERM).unwrap();
    }

    #[track_caller]
    pub(crate) fn wait_for_exit(&mut self) -> ExitStatus {
        eventually("the proxy to exit", || self.child.try_wait().unwrap())
    }
}

impl Drop for Proxy {
    fn drop(&mut self) {
        if self.current() != Pid::from_child(&self.child) {
            let _ = kill_process(self.current(), Signal::KILL);
        }
        let _ = self.child.kill();
        let _ = self.child.wait();
        let log = self
            .log
            .lock()
            .unwrap_or_else(|poisoned| poisoned.into_inner());
        let panicked = log.iter().any(|line| line.contains("panicked at"));
        if panicked || std::thread::panicking() {
            let tail = &log[log.len().saturating_sub(10)..];
            eprintln!(
                "--- the end of proxy {}'s log\n{}",
                self.child.id(),
                tail.join("\n")
            );
        }
        assert!(!panicked || std::thread::panicking(), "the proxy panicked");
    }
}

fn collect(output: impl Read + Send + 'static, log: &Arc<Mutex<Vec<String>>>) {
    let log = log.clone();
    std::thread::spawn(move || {
        for line in BufReader::new(output).lines().map_while(Result::ok) {
            log.lock().unwrap().push(line);
        }
    });
}
