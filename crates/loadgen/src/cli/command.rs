//! The commands, and the flags that each one uses.

use clap::{Arg, ValueEnum};

use super::fatal::Fatal;

/// The first word of a command line. Each comment is the command's line in the help.
#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum)]
pub(crate) enum Command {
    /// Send HTTP, gRPC, WebSocket, TCP, UDP or MongoDB load and report latency
    Load,
    /// Make one HTTP call and print the reply
    Curl,
    /// Ping a gRPC server, or check its health
    Grpcping,
    /// Serve HTTP, gRPC, TCP and UDP echo, the REST API and saved results
    Server,
    /// Serve TCP echo alone
    TcpEcho,
    /// Serve UDP echo alone
    UdpEcho,
    /// Redirect http:// requests to https://
    Redirect,
    /// Serve the proxies of -P and -M alone
    Proxies,
    /// Send standard input to a TCP or UDP port, and print the replies on standard error
    Nc,
    /// Write an HTML report of result files to -html; with neither, serve those in -data-dir
    Report,
    /// Join the results of several generators into one, at -json or on standard output
    Merge,
    /// Show results beside the first; a directory stands for the median of its runs
    Compare,
    /// Write result files as CSV or as an HdrHistogram interval log
    Export,
    /// Print the version
    Version,
    /// Print this text, or the flags of one command
    Help,
}

impl Command {
    /// Go stops reading flags at the first other word. Commands that Fortio lacks, which take
    /// lists of files, read on.
    pub(super) fn takes_flags_anywhere(self) -> bool {
        matches!(
            self,
            Self::Report | Self::Merge | Self::Compare | Self::Export
        )
    }

    pub(super) fn name(self) -> String {
        let value = self.to_possible_value().expect("no command is skipped");
        value.get_name().to_owned()
    }

    /// Whether the command's help has this flag.
    pub(super) fn lists(self, arg: &Arg) -> bool {
        let name = format!("-{}", arg.get_long().unwrap_or_default());
        let mut used = self.usage().1.iter().chain(&["Logging"]);
        used.any(|word| *word == name || Some(*word) == arg.get_help_heading())
    }

    /// An example, and the flags that the command uses, singly or by their heading.
    pub(super) fn usage(self) -> (&'static str, &'static [&'static str]) {
        match self {
            Self::Load => (
                "load -qps 1000 -c 16 -t 30s -json result.json http://localhost:8080/echo",
                &[
                    "Load",
                    "Beyond Fortio",
                    "Mix and checks",
                    "Streams",
                    "Watching",
                    "gRPC types",
                    "Output",
                    "Export",
                    "Request",
                    "HTTP",
                    "gRPC",
                    "Connection",
                    "TLS",
                    "HBONE",
                ],
            ),
            Self::Curl => (
                "curl -H 'X-Trace: 1' http://localhost:8080/debug",
                &["Request", "HTTP", "Connection", "TLS", "HBONE"],
            ),
            Self::Grpcping => (
                "grpcping -n 5 localhost:8079",
                &["-n", "Request", "gRPC", "Connection", "TLS", "HBONE"],
            ),
            Self::Server => (
                "server -http-port 127.0.0.1:8080 -grpc-port disabled",
                &[
                    "Servers",
                    "TLS",
                    "-data-dir",
                    "-gomaxprocs",
                    "-healthservice",
                    "-maxpayloadsizekb",
                ],
            ),
            Self::TcpEcho => ("tcp-echo -tcp-port 8078", &["-tcp-port"]),
            Self::UdpEcho => ("udp-echo -udp-port 8078", &["-udp-port"]),
            Self::Redirect => ("redirect -redirect-port 8081", &["-redirect-port"]),
            Self::Proxies => (
                "proxies -P '8888 localhost:8080'",
                &["-P", "-M", "-multi-mirror-origin", "-multi-serial-mode"],
            ),
            Self::Nc => ("nc udp://localhost:8078", &["nc"]),
            Self::Report => (
                "report -html report.html before.json after.json",
                &[
                    "-html",
                    "-data-dir",
                    "-http-port",
                    "-redirect-port",
                    "-base-url",
                    "Export",
                ],
            ),
            Self::Merge => (
                "merge -json all.json pod-1.json pod-2.json",
                &["-json", "-html", "-labels", "-p", "Export"],
            ),
            Self::Compare => (
                "compare -max-regression p99=10% before.json after.json",
                &["compare", "-html", "-csv"],
            ),
            Self::Export => ("export -csv runs.csv results/", &["-html", "Export"]),
            Self::Version => ("version", &[]),
            Self::Help => ("help load", &[]),
        }
    }
}

pub(super) fn find_command(name: &str) -> Result<Command, Fatal> {
    let problem = match (Command::from_str(name, false), name) {
        (Ok(command), _) => return Ok(command),
        (_, "script") => "Fortio's grol scripts are not supported; call `load` from a shell".into(),
        (_, "buildinfo") => "`buildinfo` is not supported; `version` prints the version".into(),
        (_, "envhelp") => "`envhelp` is not supported; all settings are flags".into(),
        (_, "") => "a command is missing".into(),
        _ if name.starts_with('-') => format!("the command must come before the flag {name}"),
        _ if name.contains(':') => format!("the command is missing; try `load {name}`"),
        _ => format!("unknown command {name:?}"),
    };
    Err(Fatal::usage(problem))
}
