//! The flags, as given. All commands share one set, and `unused` deals with those that do not
//! apply.
//!
//! Every flag is declared `long`, single letters too, and a `bool` also takes `=false`.

use std::ffi::OsString;
use std::time::Duration;

use clap::{Args, ValueEnum};
use culvert_results::{go, redact};

use super::{Fatal, value};
use crate::load::{Arrivals, Bound, Rules};
use crate::log::LogFlags;
use crate::mix::{MixFlags, Placeholders};
use crate::server::{Port, ServerFlags};
use crate::tools::ToolFlags;

pub(crate) const DEFAULT_PERCENTILES: &str = "50,75,90,99,99.9";

#[derive(Clone, Debug, Args)]
pub(crate) struct Flags {
    #[command(flatten)]
    pub(crate) load: LoadFlags,
    #[command(flatten)]
    pub(crate) extra: ExtraFlags,
    #[command(flatten)]
    pub(crate) mix: MixFlags,
    #[command(flatten)]
    pub(crate) stream: StreamFlags,
    #[command(flatten)]
    pub(crate) watch: WatchFlags,
    #[command(flatten)]
    pub(crate) output: OutputFlags,
    #[command(flatten)]
    pub(crate) request: RequestFlags,
    #[command(flatten)]
    pub(crate) http: HttpFlags,
    #[command(flatten)]
    pub(crate) grpc: GrpcFlags,
    #[command(flatten)]
    pub(crate) connection: ConnectionFlags,
    #[command(flatten)]
    pub(crate) tls: TlsFlags,
    #[command(flatten)]
    pub(crate) hbone: HboneFlags,
    #[command(flatten)]
    pub(crate) server: ServerFlags,
    #[command(flatten)]
    pub(crate) tools: ToolFlags,
    #[command(flatten)]
    pub(crate) log: LogFlags,
    /// Fortio's container image passes it by default.
    #[arg(long, hide = true)]
    config_dir: Option<String>,
    /// Istio's benchmark passes it. Replies of any size are read through one buffer.
    #[arg(long, hide = true, value_parser = value::int::<i64>)]
    httpbufferkb: Option<i64>,
    /// Set for a run that was asked for over HTTP. Its labels have no default, and it must not
    /// read the server's environment.
    #[arg(skip)]
    pub(crate) is_remote: bool,
}

impl Flags {
    pub(crate) fn placeholders(&self) -> Placeholders {
        Placeholders {
            reads_environment: !self.is_remote,
            has_targets: !self.mix.targets.is_empty(),
            has_data: !self.mix.data.is_empty(),
            ..Placeholders::default()
        }
    }
}

#[derive(Clone, Debug, Args)]
#[command(next_help_heading = "Load")]
pub(crate) struct LoadFlags {
    /// Calls per second over all workers; 0 is as fast as possible
    #[arg(long, value_name = "rate", default_value = "8", value_parser = value::float)]
    pub(crate) qps: f64,
    /// Connections, each with one worker that has one call in flight
    #[arg(long = "c", value_name = "count", default_value = "4", value_parser = value::int::<i64>)]
    pub(crate) connections: i64,
    /// How long to run; 0 is until interrupted
    #[arg(long = "t", value_name = "duration", default_value = "5s", value_parser = value::long_duration)]
    pub(crate) duration: Duration,
    /// Make exactly this many calls, whatever -t says
    #[arg(long = "n", value_name = "count", default_value = "0", value_parser = value::int::<i64>)]
    pub(crate) exactly: i64,
    /// Take the rate from -n and -t
    #[arg(long)]
    pub(crate) calc_qps: bool,
    /// Spread the workers evenly in time; by default they all call at once
    #[arg(long)]
    pub(crate) uniform: bool,
    /// Change each pause by up to 10%, at random
    #[arg(long)]
    pub(crate) jitter: bool,
    /// Drop the calls that a slow reply has made overdue, and count them
    #[arg(long)]
    pub(crate) nocatchup: bool,
    /// Run even if a warm-up call fails
    #[arg(long)]
    pub(crate) allow_initial_errors: bool,
    /// Make the warm-up calls one after another
    #[arg(long)]
    pub(crate) sequential_warmup: bool,
    /// Stop at the first reply with this HTTP status; -1 is any transport failure
    #[arg(long, value_name = "code", default_value = "0", value_parser = value::int::<i32>)]
    pub(crate) abort_on: i32,
    /// The most threads to make calls on; 0 is one for each core
    #[arg(long, value_name = "count", default_value = "0", value_parser = value::int::<i64>)]
    pub(crate) gomaxprocs: i64,
    /// Act as the curl command
    #[arg(long)]
    pub(crate) curl: bool,
}

#[derive(Clone, Debug, Args)]
#[command(next_help_heading = "Beyond Fortio")]
pub(crate) struct ExtraFlags {
    /// closed, or an open loop that sends on time whatever the replies do: even or poisson
    #[arg(long, value_name = "pattern", default_value = "closed")]
    pub(crate) arrivals: Arrivals,
    /// The open loop's cap on calls in flight, beyond which calls are dropped (default 256)
    #[arg(long, value_name = "count", default_value = "0", value_parser = value::int::<usize>)]
    pub(crate) max_in_flight: usize,
    /// Send the load for this long before measuring it
    #[arg(long, value_name = "duration", default_value = "0", value_parser = value::duration)]
    pub(crate) warmup: Duration,
    /// Begin at this time, such as 2030-01-31T12:00:00Z, with no unrecorded call but those of -warmup
    #[arg(long, value_name = "time")]
    pub(crate) start_at: Option<jiff::Timestamp>,
    /// Run each of these rates for -t: a list such as 100,500,2000, or first:last:step
    #[arg(long, value_name = "rates", value_parser = value::rates)]
    pub(crate) qps_steps: Option<Box<[f64]>>,
    /// Find the highest rate in this range that meets every -threshold, in trials of -t, and confirm it in a longer one
    #[arg(long, value_name = "min:max", value_parser = value::rate_range)]
    pub(crate) qps_search: Option<[f64; 2]>,
    /// Exit with 3 unless this holds: 'p99<20ms', 'p99{name:search}<50ms', 'errors<0.1%', 'qps>990', valid; may be repeated
    #[arg(long = "threshold", value_name = "rule")]
    pub(crate) thresholds: Vec<Rules>,
    /// Send as many bytes as a tcp:// target takes, and report Gbit/s
    #[arg(long)]
    pub(crate) bulk: bool,
}

const DEFAULT_IDLE_TIMEOUT: Duration = Duration::from_secs(30);

#[derive(Clone, Debug, Args)]
#[command(next_help_heading = "Streams")]
pub(crate) struct StreamFlags {
    /// Read each reply as server-sent events, and time them
    #[arg(long)]
    pub(crate) sse: bool,
    /// Fail a stream unless its last event has this type, or this text in its data
    #[arg(long, value_name = "text", default_value = "")]
    pub(crate) sse_last: String,
    /// Fail a stream that is silent for this long; 0 is never
    #[arg(long, value_name = "duration", default_value = "30s", value_parser = value::duration)]
    pub(crate) stream_idle_timeout: Duration,
    /// End each stream after this many events, or where the client streams, messages sent
    #[arg(long, value_name = "count", default_value = "0", value_parser = value::int::<u64>)]
    pub(crate) stream_call_count: u64,
    /// End each stream after this long
    #[arg(long, value_name = "duration", default_value = "0", value_parser = value::duration)]
    pub(crate) stream_call_duration: Duration,
    /// The time between the messages that a gRPC client streams
    #[arg(long, value_name = "duration", default_value = "0", value_parser = value::duration)]
    pub(crate) stream_interval: Duration,
    /// Count only calls within these bounds as goodput, such as ttft:500ms,tpot:50ms,e2el:10s
    #[arg(long, value_name = "bounds", value_delimiter = ',')]
    pub(crate) goodput: Vec<Bound>,
}

impl StreamFlags {
    /// Those that change what a stream's figures mean, for the result.
    pub(crate) fn describe(&self) -> impl Iterator<Item = String> {
        let time = |time: Duration| {
            if time.is_zero() {
                String::new()
            } else {
                go::duration(time)
            }
        };
        let mut bounds = Vec::from_iter(self.goodput.iter().map(Bound::describe));
        bounds.sort_unstable();
        let is_secret = redact::holds_secret(self.sse_last.as_bytes());
        let count = Some(self.stream_call_count).filter(|&count| count > 0);
        let all = [
            ("goodput", bounds.join(",")),
            (
                "sse-last",
                if is_secret {
                    redact::REDACTED
                } else {
                    &self.sse_last
                }
                .to_owned(),
            ),
            (
                "stream-call-count",
                count.map_or(String::new(), |count| count.to_string()),
            ),
            ("stream-call-duration", time(self.stream_call_duration)),
            ("stream-interval", time(self.stream_interval)),
        ];
        (all.into_iter().filter(|it| !it.1.is_empty()))
            .map(|(name, value)| format!("-{name} {value}"))
    }

    /// One that was given, of those for any kind of stream.
    pub(crate) fn any_given(&self) -> Option<&'static str> {
        let all = [
            (
                "-stream-idle-timeout",
                self.stream_idle_timeout != DEFAULT_IDLE_TIMEOUT,
            ),
            ("-stream-call-count", self.stream_call_count > 0),
            (
                "-stream-call-duration",
                !self.stream_call_duration.is_zero(),
            ),
            ("-goodput", !self.goodput.is_empty()),
        ];
        all.into_iter().find(|it| it.1).map(|it| it.0)
    }
}

#[derive(Clone, Debug, Args)]
#[command(next_help_heading = "Watching")]
pub(crate) struct WatchFlags {
    /// Serve the run's metrics for Prometheus at this address
    #[arg(long, value_name = "host:port", default_value = "disabled")]
    pub(crate) prometheus_addr: Port,
    /// Print a line of figures this often
    #[arg(long, value_name = "duration", default_value = "0", value_parser = value::duration)]
    pub(crate) progress: Duration,
    /// Stop as soon as the calls so far break a -threshold
    #[arg(long)]
    pub(crate) abort_on_fail: bool,
    /// How long each rate runs before -abort-on-fail judges it
    #[arg(long, value_name = "duration", default_value = "5s", value_parser = value::duration)]
    pub(crate) abort_delay: Duration,
}

#[derive(Clone, Debug, Args)]
#[command(next_help_heading = "Output")]
pub(crate) struct OutputFlags {
    /// Write the result as JSON to this file; - is standard output
    #[arg(long, value_name = "path", default_value = "")]
    pub(crate) json: String,
    /// Save the result in -data-dir, named after its time and labels
    #[arg(long = "a")]
    pub(crate) auto_save: bool,
    /// Where results are saved and looked for
    #[arg(long, value_name = "directory", default_value = ".")]
    pub(crate) data_dir: String,
    /// Write a self-contained HTML report to this file
    #[arg(long, value_name = "path", default_value = "")]
    pub(crate) html: String,
    /// Text to keep in the result; by default the target and this host's name
    #[arg(long, value_name = "text", default_value = "")]
    pub(crate) labels: String,
    /// A number to keep in the result and its file name
    #[arg(long, value_name = "number", default_value = "0", value_parser = value::int::<i64>)]
    pub(crate) runid: i64,
    /// The percentiles to report
    #[arg(long = "p", value_name = "list", default_value = DEFAULT_PERCENTILES)]
    pub(crate) percentiles: String,
    /// The width of the narrowest printed buckets; percentiles do not depend on it
    #[arg(long = "r", value_name = "seconds", default_value = "0.001", value_parser = value::float)]
    pub(crate) resolution: f64,
    /// Where the printed buckets start
    #[arg(long, value_name = "duration", default_value = "0", value_parser = value::signed_duration)]
    pub(crate) offset: i64,
    /// Log failed calls as they happen
    #[arg(long, default_value = "true")]
    pub(crate) log_errors: bool,
    /// Append a line for every call to this file
    #[arg(long, value_name = "path", default_value = "")]
    pub(crate) access_log_file: String,
    /// The access log's format: json or influx
    #[arg(long, value_name = "format", default_value = "json")]
    pub(crate) access_log_format: String,
}

impl OutputFlags {
    /// `-p`, whose faults are Fortio's status 1 and not a flag's status 2.
    pub(crate) fn percentile_list(&self) -> Result<Vec<f64>, Fatal> {
        value::percentiles(&self.percentiles)
            .map_err(|why| Fatal::usage(format!("bad -p {:?}: {why}", self.percentiles)))
    }
}

#[derive(Clone, Debug, Args)]
#[command(next_help_heading = "Request")]
pub(crate) struct RequestFlags {
    /// An HTTP header or gRPC metadata, or @path for a file of them; {env:NAME} is that variable; may be repeated
    #[arg(long = "H", value_name = "key:value", value_parser = value::header)]
    pub(crate) headers: Vec<(String, String)>,
    /// The body to send; for HTTP, {uuid} in it or in the URL changes with every call
    #[arg(long, value_name = "text", default_value = "")]
    pub(crate) payload: OsString,
    /// Send this many random bytes, in place of -payload
    #[arg(long, value_name = "bytes", default_value = "0", value_parser = value::int::<i64>)]
    pub(crate) payload_size: i64,
    /// Send this file, in place of -payload and -payload-size
    #[arg(long, value_name = "path", default_value = "")]
    pub(crate) payload_file: String,
    /// The cap on -payload-size, and on the echo server's size parameter
    #[arg(long, value_name = "kib", default_value = "256", value_parser = value::int::<u32>)]
    pub(crate) maxpayloadsizekb: u32,
    /// Basic authentication
    #[arg(long, value_name = "user:password", default_value = "")]
    pub(crate) user: String,
    /// The time allowed for each call (default 3s; for gRPC, 10s plus -grpc-ping-delay; for a stream, any)
    #[arg(long, value_name = "duration", value_parser = value::long_duration)]
    pub(crate) timeout: Option<Duration>,
    /// The time allowed for each UDP call
    #[arg(long, value_name = "duration", default_value = "750ms", value_parser = value::long_duration)]
    pub(crate) udp_timeout: Duration,
}

#[derive(Clone, Debug, Args)]
#[command(next_help_heading = "HTTP")]
pub(crate) struct HttpFlags {
    /// The method; by default GET, or POST when there is a body or a content type
    #[arg(long = "X", value_name = "method", default_value = "")]
    pub(crate) method: String,
    /// The body's content type
    #[arg(long, value_name = "type", default_value = "")]
    pub(crate) content_type: String,
    /// Use HTTP/2: with prior knowledge for http://, by ALPN for https://
    #[arg(long)]
    pub(crate) h2: bool,
    /// Use HTTP/1.0
    #[arg(long = "http1.0")]
    pub(crate) http10: bool,
    /// Act as Fortio's standard client: obey HTTP_PROXY, count sizes without headers, and print no headers from curl
    #[arg(long)]
    pub(crate) stdclient: bool,
    /// Keep each connection for the next call
    #[arg(long, default_value = "true")]
    pub(crate) keepalive: bool,
    /// Without keep-alive, close the sending side after the request
    #[arg(long)]
    pub(crate) halfclose: bool,
    /// Reconnect after a random number of calls in this range
    #[arg(long, value_name = "min:max", default_value = "", value_parser = value::range)]
    pub(crate) connection_reuse: [u32; 2],
    /// Ask for gzip
    #[arg(long)]
    pub(crate) compression: bool,
    /// Follow redirects
    #[arg(long = "L")]
    pub(crate) follow_redirects: bool,
    /// For curl: stream the body from standard input, over HTTP/2
    #[arg(long)]
    pub(crate) stream: bool,
    /// For curl: print the reply's headers on standard output, not standard error
    #[arg(long)]
    pub(crate) curl_stdout_headers: bool,
}

#[derive(Clone, Debug, Args)]
#[command(next_help_heading = "gRPC")]
pub(crate) struct GrpcFlags {
    /// Send gRPC load: health checks, unless -ping or -grpc-method is given
    #[arg(long)]
    pub(crate) grpc: bool,
    /// For load: call Fortio's ping service
    #[arg(long)]
    pub(crate) ping: bool,
    /// For grpcping: check health
    #[arg(long)]
    pub(crate) health: bool,
    /// The service whose health is checked, or that the server reports as healthy
    #[arg(long, value_name = "name", default_value = "")]
    pub(crate) healthservice: String,
    /// For load: call this method, with -payload as JSON: a message, or an array of them
    #[arg(long, value_name = "service/method", default_value = "")]
    pub(crate) grpc_method: String,
    /// Workers on each gRPC or HTTP/2 connection, each with one stream
    #[arg(long = "s", value_name = "count", default_value = "1", value_parser = value::int::<i64>)]
    pub(crate) streams: i64,
    /// How long the server waits before it answers a ping
    #[arg(long, value_name = "duration", default_value = "0", value_parser = value::duration)]
    pub(crate) grpc_ping_delay: Duration,
    /// Compress every message with gzip
    #[arg(long)]
    pub(crate) grpc_compression: bool,
    /// Short for -grpc and -grpc-method, which also takes package.Service.Method
    #[arg(
        long,
        value_name = "method",
        default_value = "",
        help_heading = "gRPC types"
    )]
    pub(crate) call: String,
    /// Take the method's types from this .proto file, and not by reflection
    #[arg(
        long,
        value_name = "path",
        default_value = "",
        help_heading = "gRPC types"
    )]
    pub(crate) proto: String,
    /// Take them from this descriptor set
    #[arg(
        long,
        value_name = "path",
        default_value = "",
        help_heading = "gRPC types"
    )]
    pub(crate) protoset: String,
    /// Where else to look for the imports of -proto
    #[arg(
        long,
        value_name = "directories",
        value_delimiter = ',',
        help_heading = "gRPC types"
    )]
    pub(crate) import_paths: Vec<String>,
}

impl GrpcFlags {
    /// Turns ghz's `-call` into Fortio's flags.
    pub(super) fn expand_call(&mut self) -> Result<(), Fatal> {
        if self.call.is_empty() {
            return Ok(());
        }
        if !self.grpc_method.is_empty() || self.ping {
            return Err(Fatal::flag(
                "give only one of -call, -grpc-method and -ping",
            ));
        }
        self.grpc = true;
        self.grpc_method = match self.call.rsplit_once('.') {
            Some((service, method)) if !self.call.contains('/') => format!("{service}/{method}"),
            _ => self.call.clone(),
        };
        Ok(())
    }
}

#[derive(Clone, Debug, Args)]
#[command(next_help_heading = "Connection")]
pub(crate) struct ConnectionFlags {
    /// Connect to this address in place of the target's host, and with :port, in place of its port
    #[arg(long, value_name = "ip", default_value = "")]
    pub(crate) resolve: String,
    /// Which addresses of a name to use: ip4, ip6, or ip for both (default ip4 if there are any)
    #[arg(long, value_name = "type")]
    pub(crate) resolve_ip_type: Option<IpType>,
    /// How to pick among the addresses of a name: cached-rr, rr, rnd or first
    #[arg(long, value_name = "method", default_value = "cached-rr")]
    pub(crate) dns_method: DnsMethod,
    /// Keep each worker's first address when it reconnects
    #[arg(long)]
    pub(crate) no_reresolve: bool,
    /// Connect to this Unix socket in place of the target's host
    #[arg(long, value_name = "path", default_value = "")]
    pub(crate) unix_socket: String,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum)]
pub(crate) enum IpType {
    Ip4,
    Ip6,
    Ip,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum)]
pub(crate) enum DnsMethod {
    CachedRr,
    Rr,
    Rnd,
    First,
}

/// An empty path means that the flag is not set, as in Go.
#[derive(Clone, Debug, Args)]
#[command(next_help_heading = "TLS")]
pub(crate) struct TlsFlags {
    /// Do not verify the server's certificate
    #[arg(long = "k", alias = "https-insecure")]
    pub(crate) insecure: bool,
    /// Trust the authorities in this PEM file, in place of the system's
    #[arg(long, value_name = "path", default_value = "")]
    pub(crate) cacert: String,
    /// The certificate chain to present, in PEM
    #[arg(long, value_name = "path", default_value = "")]
    pub(crate) cert: String,
    /// The key of -cert, in PEM
    #[arg(long, value_name = "path", default_value = "")]
    pub(crate) key: String,
    /// For servers: require a client certificate signed by -cacert
    #[arg(long)]
    pub(crate) mtls: bool,
}

#[derive(Clone, Debug, Args)]
#[command(next_help_heading = "HBONE")]
pub(crate) struct HboneFlags {
    /// Reach the target through this proxy's HBONE port, 15008 unless given
    #[arg(long, value_name = "host:port", default_value = "")]
    pub(crate) hbone: String,
    /// The identity that the proxy must present
    #[arg(long, value_name = "spiffe-id", default_value = "")]
    pub(crate) hbone_identity: String,
    /// Our own identity: a directory with cert-chain.pem, key.pem and root-cert.pem
    #[arg(long, value_name = "directory", default_value = "")]
    pub(crate) cert_dir: String,
}
