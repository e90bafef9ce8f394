//! The programs that studies run, and where they are.

use std::collections::BTreeMap;
use std::env;
use std::path::{self, Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, anyhow, ensure};
use rustix::fs::{Access, access};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Tool {
    Culvert,
    FirstCulvert,
    Loadgen,
    Ztunnel,
    Envoy,
    Fortio,
    Wrk,
    Iperf3,
    Nginx,
    WireguardGo,
    Wg,
    Mongod,
    Kubectl,
}

impl Tool {
    /// No study starts without these.
    pub(crate) const ESSENTIAL: [Self; 2] = [Self::Culvert, Self::Loadgen];
    pub(crate) const ALL: [Self; 13] = [
        Self::Culvert,
        Self::FirstCulvert,
        Self::Loadgen,
        Self::Ztunnel,
        Self::Envoy,
        Self::Fortio,
        Self::Wrk,
        Self::Iperf3,
        Self::Nginx,
        Self::WireguardGo,
        Self::Wg,
        Self::Mongod,
        Self::Kubectl,
    ];

    pub(crate) fn name(self) -> &'static str {
        match self {
            Self::Culvert => "culvert",
            Self::FirstCulvert => "first-culvert",
            Self::Loadgen => "loadgen",
            Self::Ztunnel => "ztunnel",
            Self::Envoy => "envoy",
            Self::Fortio => "fortio",
            Self::Wrk => "wrk",
            Self::Iperf3 => "iperf3",
            Self::Nginx => "nginx",
            Self::WireguardGo => "wireguard-go",
            Self::Wg => "wg",
            Self::Mongod => "mongod",
            Self::Kubectl => "kubectl",
        }
    }

    /// The argument that makes the program print its version first.
    pub(crate) fn version_argument(self) -> &'static str {
        match self {
            Self::Culvert
            | Self::FirstCulvert
            | Self::Envoy
            | Self::WireguardGo
            | Self::Wg
            | Self::Mongod => "--version",
            Self::Loadgen | Self::Ztunnel | Self::Fortio | Self::Kubectl => "version",
            Self::Wrk | Self::Iperf3 | Self::Nginx => "-v",
        }
    }

    fn missing(self) -> String {
        let name = self.name();
        match self {
            Self::Culvert | Self::Loadgen => format!(
                "{name} is neither beside meshbench nor on PATH; build it or give --{name} PATH"
            ),
            Self::FirstCulvert
            | Self::Ztunnel
            | Self::Envoy
            | Self::Fortio
            | Self::WireguardGo
            | Self::Mongod => {
                format!("{name} is not on PATH; give --{name} PATH")
            }
            Self::Wg => "wg is not on PATH; install wireguard-tools".to_owned(),
            Self::Wrk | Self::Iperf3 | Self::Nginx | Self::Kubectl => {
                format!("{name} is not on PATH; install it")
            }
        }
    }
}

/// A file that a study's figures depend on.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Input {
    Tool(Tool),
    /// One that a study file names, by an absolute path or as a name to look for.
    Program(&'static Path),
    /// Such as policies or requests. It may be a folder.
    Data(&'static Path),
}

impl From<Tool> for Input {
    fn from(tool: Tool) -> Self {
        Self::Tool(tool)
    }
}

impl Input {
    /// It has no folder in it.
    pub(crate) fn name(self) -> String {
        match self {
            Self::Tool(tool) => tool.name().to_owned(),
            Self::Program(path) | Self::Data(path) => Self::file_name(path),
        }
    }

    pub(crate) fn file_name(path: &Path) -> String {
        path.file_name().unwrap_or_default().display().to_string()
    }
}

/// Finds programs: where the user said, or else beside meshbench, or else on `PATH`.
pub(crate) struct Tools {
    given: BTreeMap<Tool, PathBuf>,
    beside: Option<PathBuf>,
    on_path: Vec<PathBuf>,
}

impl Tools {
    pub(crate) fn new(paths: impl IntoIterator<Item = (Tool, PathBuf)>) -> Result<Self> {
        let mut given = BTreeMap::new();
        for (tool, path) in paths {
            ensure!(
                is_program(&path),
                "--{} {}: not an executable file; give the program's path",
                tool.name(),
                path.display()
            );
            given.insert(tool, path::absolute(path)?);
        }
        let beside = env::current_exe()?.parent().map(Path::to_owned);
        let on_path = env::var_os("PATH").unwrap_or_default();
        let on_path = env::split_paths(&on_path).filter_map(|dir| path::absolute(dir).ok());
        Ok(Self {
            given,
            beside,
            on_path: on_path.collect(),
        })
    }

    /// Its path, or a sentence that says how to supply it.
    pub(crate) fn find(&self, input: impl Into<Input>) -> Result<PathBuf> {
        let search = |name: &Path| {
            let mut candidates = self.on_path.iter().map(|dir| dir.join(name));
            candidates.find(|path| is_program(path))
        };
        match input.into() {
            Input::Tool(tool) => (self.given.get(&tool).filter(|it| is_program(it)).cloned())
                .or_else(|| {
                    Some(self.beside.as_ref()?.join(tool.name())).filter(|it| is_program(it))
                })
                .or_else(|| search(Path::new(tool.name())))
                .ok_or_else(|| anyhow!(tool.missing())),
            // Not beside meshbench, where "the installed culvert" would find the new build.
            Input::Program(path) => (Some(path.to_owned())
                .filter(|it| it.is_absolute() && is_program(it)))
            .or_else(|| search(path))
            .with_context(|| match path.is_absolute() {
                true => format!("{} is not an executable file", path.display()),
                false => format!(
                    "{0} is not on PATH; for a program beside the study, write ./{0}",
                    path.display()
                ),
            }),
            Input::Data(path) => (access(path, Access::READ_OK).map(|()| path.to_owned()))
                .with_context(|| format!("cannot read {}", path.display())),
        }
    }

    pub(crate) fn find_all(&self, tools: &[Tool]) -> Result<()> {
        tools.iter().try_for_each(|tool| self.find(*tool).map(drop))
    }

    /// What nginx's configuration must begin with for it to proxy TCP by SNI.
    pub(crate) fn nginx_stream(&self) -> Result<String> {
        let output = self.command(Tool::Nginx)?.arg("-V").output()?;
        let output = String::from_utf8_lossy(&output.stderr);
        let option = |name| (output.split_whitespace()).find_map(|word| word.strip_prefix(name));
        let built_in = output
            .split_whitespace()
            .any(|word| word == "--with-stream");
        let module = option("--modules-path=").map(|dir| format!("{dir}/ngx_stream_module.so"));
        let module = module.filter(|module| Path::new(module).exists());
        let load = match built_in {
            true => Some(String::new()),
            false => module.map(|module| format!("load_module {module};\n")),
        };
        (option("--with-stream_ssl_preread_module").and(load)).context(
            "nginx has no stream module with ssl_preread; on Debian, install libnginx-mod-stream",
        )
    }

    /// A command that sees none of the user's environment, where a stray `RUST_LOG` or
    /// `XDS_ADDRESS` would change what is measured.
    pub(crate) fn command(&self, program: impl Into<Input>) -> Result<Command> {
        let mut command = Command::new(self.find(program)?);
        let kept = env::vars_os().filter(|(name, _)| name == "PATH" || name == "LD_LIBRARY_PATH");
        command.env_clear().envs(kept);
        Ok(command)
    }
}

fn is_program(path: &Path) -> bool {
    path.is_file() && access(path, Access::EXEC_OK).is_ok()
}
