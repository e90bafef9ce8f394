//! Flags that were given and would have no effect.
//!
//! They are refused, but for those of Fortio's that Fortio's commands can do without: scripts pass
//! one set of flags whatever the protocol, so those get a warning.

use clap::Arg;

use super::fatal::program;
use super::{Command, Fatal, Flags};
use crate::load::{Arrivals, Rules};
use crate::tools::Format;

/// The flags that only get a warning. Fortio's others choose the kind of call or name an output,
/// and to go on without one would measure the wrong thing or lose the result.
const HARMLESS: &str = "H L M P X abort-on access-log-format allow-initial-errors base-url c cacert \
    calc-qps cert compression connection-reuse content-type curl curl-stdout-headers data-dir \
    dns-method echo-debug-path echo-server-default-params gomaxprocs grpc-compression \
    grpc-max-streams grpc-ping-delay grpc-port h2 halfclose health healthservice http-port http1.0 \
    jitter k keepalive key labels log-errors max-echo-delay maxpayloadsizekb mtls \
    multi-mirror-origin multi-serial-mode n nc-dont-stop-on-eof no-reresolve nocatchup offset p \
    payload payload-file payload-size qps r redirect-port resolve resolve-ip-type runid s \
    sequential-warmup server-idle-timeout stdclient t tcp-port timeout udp-port udp-timeout \
    ui-path uniform unix-socket user";

/// Why a flag has no effect.
enum Unused {
    /// The flag decides whether that is an error.
    Because(String),
    Refused(&'static str),
    Harmless(&'static str),
}

/// Checks the flags that were `given` another value than their default.
pub(super) fn check(
    command: Command,
    flags: &Flags,
    args: &[String],
    given: &[Arg],
) -> Result<(), Fatal> {
    let command = match command {
        Command::Help => return Ok(()),
        Command::Load if flags.load.curl => Command::Curl,
        command => command,
    };
    let line = Line {
        command,
        flags,
        args,
    };
    for arg in given {
        let name = arg.get_long().unwrap_or_default();
        let is_harmless = line.is_fortios() && HARMLESS.split(' ').any(|other| other == name);
        let (why, is_harmless) = match line.unused(arg, name) {
            None => continue,
            Some(Unused::Because(why)) => (why, is_harmless),
            Some(Unused::Refused(why)) => (why.into(), false),
            Some(Unused::Harmless(why)) => (why.into(), true),
        };
        if !is_harmless {
            return Err(Fatal::flag(format!("-{name} {why}")));
        }
        log!(Warning, "-{name} {why}");
    }
    Ok(())
}

/// `why`, if the flag `is_unused`.
fn when(is_unused: bool, why: &str) -> Option<Unused> {
    is_unused.then(|| Unused::Because(format!("has no effect {why}")))
}

struct Line<'a> {
    command: Command,
    flags: &'a Flags,
    args: &'a [String],
}

impl Line<'_> {
    fn is_fortios(&self) -> bool {
        !self.command.takes_flags_anywhere() || self.serves()
    }

    fn serves(&self) -> bool {
        use Command::{Proxies, Redirect, Report, Server, TcpEcho, UdpEcho};
        match self.command {
            Server | TcpEcho | UdpEcho | Redirect | Proxies => true,
            Report => self.args.is_empty() && Format::requested(self.flags).next().is_none(),
            _ => false,
        }
    }

    fn unused(&self, arg: &Arg, name: &str) -> Option<Unused> {
        let is_listed = self.command.lists(arg);
        let unlisted = || {
            let command = self.command.name();
            let help = format!("`{} help {command}` lists its flags", program());
            when(!is_listed, &format!("on `{command}`; {help}"))
        };
        match (self.command, name) {
            (_, "config-dir" | "httpbufferkb") | (Command::Curl, "curl") => None,
            (_, "threshold") if !is_listed => Some(Unused::Refused(
                "is checked only in a run of `load`; give it there, \
                 or check saved results with `compare -max-regression`",
            )),
            (_, "max-regression") if !is_listed => Some(Unused::Refused(
                "is checked only by `compare`; give it there, or limit a run with `load -threshold`",
            )),
            (Command::Load | Command::Curl | Command::Grpcping, _) => unlisted()
                .or_else(|| self.in_run(name))
                .or_else(|| self.in_call(name)),
            _ if self.serves() => self.in_server(name, unlisted()),
            (Command::Report, "http-port" | "redirect-port" | "base-url") => {
                when(true, "when `report` writes files")
            }
            (Command::Report, "data-dir") => when(!self.args.is_empty(), "when files are named"),
            _ => unlisted(),
        }
    }

    /// Every command that serves also starts the proxies of `-P` and `-M`.
    fn in_server(&self, name: &str, unlisted: Option<Unused>) -> Option<Unused> {
        let fans_out = self.flags.server.fans_out();
        match (self.command, name) {
            (_, "P" | "M" | "gomaxprocs") | (Command::Server, "p") => None,
            (_, "multi-mirror-origin" | "multi-serial-mode") => when(!fans_out, "without -M"),
            (_, "k" | "cacert" | "server-idle-timeout") if fans_out => None,
            (Command::Report | Command::Redirect, "server-idle-timeout") => None,
            (_, "grpc" | "ping" | "grpc-method" | "stream" | "a") => {
                Some(Unused::Harmless("has no effect on a server"))
            }
            _ => unlisted,
        }
    }

    /// The flags of pacing and output, which only `load` lists.
    fn in_run(&self, name: &str) -> Option<Unused> {
        let Flags {
            load,
            extra,
            output,
            ..
        } = self.flags;
        let has_rates = extra.qps_steps.is_some() || extra.qps_search.is_some();
        let is_unpaced = extra.bulk || !(has_rates || load.calc_qps || load.qps > 0.0);
        match name {
            "qps" | "calc-qps" if has_rates => Some(Unused::Refused(
                "has no effect with -qps-steps or -qps-search, which set the rate",
            )),
            "qps" if load.qps <= 0.0 && extra.bulk => None,
            "qps" | "calc-qps" if extra.bulk => Some(Unused::Refused(
                "has no effect with -bulk, which has no rate",
            )),
            "qps" => when(load.calc_qps, "with -calc-qps"),
            "uniform" | "jitter" | "nocatchup" if is_unpaced => when(true, "at maximum speed"),
            "uniform" if extra.arrivals == Arrivals::Even => None,
            "uniform" | "jitter" | "nocatchup" => {
                when(extra.arrivals != Arrivals::Closed, "in an open loop")
            }
            "sequential-warmup" => when(
                load.exactly > 0 || extra.bulk || extra.start_at.is_some(),
                "with -n, -bulk or -start-at, which make no warm-up calls",
            ),
            "a" if !output.json.is_empty() => Some(Unused::Harmless("has no effect with -json")),
            "abort-on-fail" if extra.qps_search.is_some() => {
                when(true, "with -qps-search, whose trials are meant to fail")
            }
            "abort-on-fail" => when(
                !extra.thresholds.iter().any(Rules::can_break_early),
                "without a -threshold that is an upper limit, or valid",
            ),
            "abort-delay" => when(!self.flags.watch.abort_on_fail, "without -abort-on-fail"),
            "endpoints-csv" => when(self.flags.mix.targets.is_empty(), "without -targets"),
            "data-dir" => when(!output.auto_save, "without -a"),
            "access-log-format" => when(
                output.access_log_file.is_empty(),
                "without -access-log-file",
            ),
            _ => None,
        }
    }

    /// The flags that depend on the protocol.
    fn in_call(&self, name: &str) -> Option<Unused> {
        let Flags {
            request, tls, mix, ..
        } = self.flags;
        // Any other number of targets is an error of its own.
        let target = match self.args {
            [target] => target,
            [] if !mix.targets.is_empty() => "",
            _ => return None,
        };
        let target = target.trim_start().to_ascii_lowercase();
        let scheme = target.split_once("://").map_or("", |(scheme, _)| scheme);
        let is_grpc = self.flags.grpc.grpc || self.command == Command::Grpcping;
        let is_http = !is_grpc && !matches!(scheme, "tcp" | "udp" | "mongodb" | "ws" | "wss");
        let is_websocket = !is_grpc && matches!(scheme, "ws" | "wss");
        let has_method = is_grpc && !self.flags.grpc.grpc_method.is_empty();
        let (sse, proto) = (self.flags.stream.sse, &self.flags.grpc.proto);
        let may_use_tls = matches!(scheme, "https" | "wss")
            || !mix.targets.is_empty()
            || target.starts_with("{env:")
            || (is_grpc && !tls.cacert.is_empty())
            || (is_http && self.flags.http.follow_redirects)
            || (scheme == "mongodb" && target.ends_with("tls=true"));
        let has_file = !request.payload_file.is_empty();
        match name {
            "ping" | "health" | "healthservice" | "grpc-method" | "grpc-ping-delay"
            | "grpc-compression"
                if !is_grpc =>
            {
                Some(Unused::Refused("is for gRPC; add -grpc"))
            }
            "proto" | "protoset" if !has_method => when(true, "without -call or -grpc-method"),
            "protoset" => when(!proto.is_empty(), "with -proto"),
            "import-paths" => when(proto.is_empty(), "without -proto"),
            "sse-last" => when(!sse, "without -sse"),
            "stream-interval" => when(
                !has_method,
                "except on a gRPC method that the client streams to",
            ),
            "stream-idle-timeout" | "stream-call-count" | "stream-call-duration" | "goodput" => {
                when(
                    !sse && !has_method,
                    "except with -sse, or on a gRPC method that streams",
                )
            }
            "data" if has_method => None,
            "H" | "user" | "data" | "expect-body" | "expect-json" | "connection-reuse"
                if is_websocket =>
            {
                None
            }
            "X"
            | "sse"
            | "content-type"
            | "h2"
            | "http1.0"
            | "stdclient"
            | "keepalive"
            | "halfclose"
            | "connection-reuse"
            | "compression"
            | "L"
            | "stream"
            | "curl-stdout-headers"
            | "abort-on"
            | "targets"
            | "expect-status"
            | "expect-body"
            | "expect-json"
            | "data"
                if !is_http =>
            {
                when(true, "except on HTTP calls")
            }
            "H" | "user" => when(!is_http && !is_grpc, "except on HTTP and gRPC calls"),
            "har-hosts" => when(mix.targets.is_empty(), "without -targets"),
            "data-order" | "data-part" => when(mix.data.is_empty(), "without -data"),
            "data-seed" => when(!mix.is_random(), "without -data-order random"),
            "timeout" => when(scheme == "udp", "on UDP calls; use -udp-timeout"),
            "udp-timeout" => when(scheme != "udp", "except on UDP calls"),
            "k" | "cacert" | "cert" | "key" if !may_use_tls => {
                when(true, "on this target, which is called without TLS")
            }
            "cacert" => when(tls.insecure && scheme == "https", "with -k"),
            "mtls" => when(true, "on a client; -cert and -key give it an identity"),
            "resolve" | "resolve-ip-type" | "dns-method" | "no-reresolve" => when(
                !self.flags.connection.unix_socket.is_empty(),
                "with -unix-socket",
            ),
            "payload" | "payload-size" if has_file => when(true, "with -payload-file"),
            "payload" if request.payload_size > 0 => when(true, "with -payload-size"),
            _ if is_grpc => self.in_grpc(name),
            _ if is_http => self.in_http(name),
            _ => None,
        }
    }

    fn in_grpc(&self, name: &str) -> Option<Unused> {
        let grpc = &self.flags.grpc;
        let is_load = self.command == Command::Load;
        let pings = if is_load { grpc.ping } else { !grpc.health };
        let checks_health = !pings && grpc.grpc_method.is_empty();
        match name {
            "grpc-method" if !is_load => when(true, "on `grpcping`; use `load -grpc`"),
            "grpc-method" => when(pings, "with -ping; give only one of them"),
            "ping" if !pings => Some(Unused::Harmless("has no effect with -health")),
            "grpc-ping-delay" => when(!pings, "except on pings"),
            "health" | "healthservice" => when(!checks_health, "except on health checks"),
            "payload" | "payload-size" | "payload-file" => when(checks_health, "on health checks"),
            "s" => when(!is_load, "on `grpcping`"),
            _ => None,
        }
    }

    fn in_http(&self, name: &str) -> Option<Unused> {
        let http = &self.flags.http;
        let (is_load, is_h2) = (self.command == Command::Load, http.h2 || http.stream);
        let says_close = |(name, value): &(String, String)| {
            name.eq_ignore_ascii_case("connection") && value.trim().eq_ignore_ascii_case("close")
        };
        let closes = !http.keepalive
            || (http.http10 && !is_h2)
            || self.flags.request.headers.iter().any(says_close);
        match name {
            "stream" | "curl-stdout-headers" if is_load => when(true, "except on `curl`"),
            "curl-stdout-headers" => when(
                is_h2 || http.stdclient || http.follow_redirects,
                "with -stdclient, -h2, -stream or -L, which print no headers",
            ),
            "http1.0" => when(is_h2, "with HTTP/2"),
            "halfclose" => when(!closes, "without -keepalive=false"),
            "connection-reuse" => when(closes || !is_load, "where a connection makes one call"),
            "payload" | "payload-size" | "payload-file" => when(http.stream, "with -stream"),
            _ => None,
        }
    }
}
