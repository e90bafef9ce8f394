//! kubectl, always with a context that the user named.

use std::fs::File;
use std::io::{Seek, Write};
use std::os::unix::fs::FileExt;
use std::os::unix::process::CommandExt;
use std::path::PathBuf;
use std::process::{Child, Command, Stdio};
use std::time::Duration;

use anyhow::{Context, Result, bail};
use serde_json::{Value, json};

use super::error::{self, ClusterError};
use crate::process::{TIMEOUT, poll_for};
use crate::tools::{Tool, Tools};

/// Of what one command prints. A large cluster's list of nodes is the most.
const MAX_OUTPUT: u64 = 512 << 20;

#[derive(Clone)]
pub(crate) struct Kubectl {
    program: PathBuf,
    pub(super) context: String,
}

impl Kubectl {
    pub(crate) fn new(context: &str) -> Result<Self> {
        Ok(Self {
            program: Tools::new([])?.find(Tool::Kubectl)?,
            context: context.to_owned(),
        })
    }

    /// In a process group of its own, so that Ctrl-C reaches only meshbench, which then cleans up.
    fn command(&self, arguments: &[&str]) -> Command {
        let mut command = Command::new(&self.program);
        command.arg(format!("--context={}", self.context));
        command.args(arguments).process_group(0);
        command
    }

    /// Starts a command with a pipe for its input.
    pub(super) fn start(&self, arguments: &[&str]) -> Result<Call> {
        self.spawn(arguments, Stdio::piped())
    }

    fn spawn(&self, arguments: &[&str], input: Stdio) -> Result<Call> {
        let (stdout, stderr) = (tempfile::tempfile()?, tempfile::tempfile()?);
        let mut command = self.command(arguments);
        command.stdin(input);
        command
            .stdout(stdout.try_clone()?)
            .stderr(stderr.try_clone()?);
        Ok(Call {
            child: command.spawn().context("cannot start kubectl")?,
            verb: format!("kubectl {}", arguments[0]),
            context: self.context.clone(),
            stdout,
            stderr,
        })
    }

    /// Returns what the command printed.
    pub(super) fn feed(&self, arguments: &[&str], input: &str, limit: Duration) -> Result<String> {
        let mut file = tempfile::tempfile()?;
        file.write_all(input.as_bytes())?;
        file.rewind()?;
        self.spawn(arguments, file.into())?.finish(limit)
    }

    pub(super) fn raw(&self, path: &str) -> Result<String> {
        self.feed(
            &["get", "--request-timeout=10s", "--raw", path],
            "",
            TIMEOUT,
        )
    }

    /// The objects that `kubectl get` lists.
    pub(super) fn list(&self, arguments: &[&str]) -> Result<Vec<Value>> {
        let arguments = [
            &["get", "--output=json", "--request-timeout=20s"],
            arguments,
        ]
        .concat();
        let mut list: Value = serde_json::from_str(&self.feed(&arguments, "", TIMEOUT)?)?;
        Ok(serde_json::from_value(list["items"].take())?)
    }

    /// Creates the objects in order, and returns them as the server has them.
    pub(super) fn create(&self, objects: &[Value]) -> Result<Vec<Value>> {
        let list = json!({"apiVersion": "v1", "kind": "List", "items": objects}).to_string();
        // The server validates; kubectl would first download every schema.
        let arguments = [
            "create",
            "--validate=false",
            "--output=json",
            "--filename=-",
        ];
        let limit = TIMEOUT + Duration::from_millis(250) * objects.len() as u32;
        let printed = self.feed(&arguments, &list, limit)?;
        let objects = serde_json::Deserializer::from_str(&printed).into_iter();
        Ok(objects.collect::<Result<_, _>>()?)
    }

    /// Deletes namespaces, and returns their names. No signal cuts it short.
    pub(super) fn delete_namespaces(&self, which: &[&str]) -> Result<Vec<String>> {
        let delete = [
            "delete",
            "namespaces",
            "--ignore-not-found",
            "--output=name",
        ];
        let limits = ["--timeout=3m", "--request-timeout=20s"];
        let mut command = self.command(&[&delete, &limits[..], which].concat());
        let output = command.stdin(Stdio::null()).output()?;
        if !output.status.success() {
            let printed = String::from_utf8_lossy(&output.stderr);
            bail!(error::of_kubectl("kubectl delete", &self.context, &printed));
        }
        let names = String::from_utf8_lossy(&output.stdout).replace("namespace/", "");
        Ok(names.lines().map(str::to_owned).collect())
    }
}

/// A running kubectl, which is killed when dropped.
pub(super) struct Call {
    child: Child,
    verb: String,
    context: String,
    stdout: File,
    stderr: File,
}

impl Call {
    pub(super) fn has_ended(&mut self) -> bool {
        !matches!(self.child.try_wait(), Ok(None))
    }

    /// Waits for the line that it prints at `index`, from 0.
    pub(super) fn line(&mut self, index: usize) -> Result<String> {
        poll_for("a pod to answer", TIMEOUT, || {
            let has_ended = self.has_ended();
            let printed = read(&self.stdout)?;
            let line = printed.split_inclusive('\n').nth(index);
            let line = line
                .and_then(|line| line.strip_suffix('\n'))
                .map(str::to_owned);
            if line.is_none() && has_ended {
                self.finish(TIMEOUT)?;
                bail!("`{}` ended with no answer", self.verb);
            }
            Ok(line)
        })
    }

    pub(super) fn send_line(&mut self, line: &str) -> Result<()> {
        let input = self.child.stdin.as_mut().context("the input is closed")?;
        Ok(writeln!(input, "{line}")?)
    }

    pub(super) fn close_input(&mut self) {
        self.child.stdin = None;
    }

    /// Returns all that it printed. A failure is a [`ClusterError`], unless it is that of a program in a pod.
    pub(super) fn finish(&mut self, limit: Duration) -> Result<String> {
        let what = format!("`{}` on the context {:?}", self.verb, self.context);
        let status = poll_for(&what, limit, || Ok(self.child.try_wait()?));
        if status
            .map_err(|error| ClusterError(error.to_string()))?
            .success()
        {
            return read(&self.stdout);
        }
        let printed = read(&self.stderr)?;
        match printed.rsplit_once("command terminated with exit code") {
            Some((own, code)) => match crate::process::log_tail(own) {
                words if words.is_empty() => bail!("exit code {}", code.trim()),
                words => bail!("{}", words.trim_start_matches("error: ")),
            },
            None => bail!(error::of_kubectl(&self.verb, &self.context, &printed)),
        }
    }
}

impl Drop for Call {
    fn drop(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}

/// Leaves the file's position alone, since kubectl writes at it.
fn read(file: &File) -> Result<String> {
    let mut bytes = vec![0; file.metadata()?.len().min(MAX_OUTPUT) as usize];
    file.read_exact_at(&mut bytes, 0)?;
    Ok(String::from_utf8_lossy(&bytes).into_owned())
}
