//! The servers' flags.

use std::str::FromStr;
use std::time::Duration;

use anyhow::{anyhow, ensure};
use http::Uri;

use super::net::Port;
use super::sockets::TcpProxy;
use super::url;
use crate::cli::value;

#[derive(Clone, Debug, clap::Args)]
#[command(next_help_heading = "Servers")]
pub(crate) struct ServerFlags {
    /// For HTTP echo, the REST API and reports: a port, host:port, a socket's path, or disabled
    #[arg(long, value_name = "port", default_value = "8080")]
    pub(super) http_port: Port,
    /// For gRPC ping, health and reflection
    #[arg(long, value_name = "port", default_value = "8079")]
    pub(super) grpc_port: Port,
    /// For TCP echo
    #[arg(long, value_name = "port", default_value = "8078")]
    pub(super) tcp_port: Port,
    /// For UDP echo
    #[arg(long, value_name = "port", default_value = "8078")]
    pub(super) udp_port: Port,
    /// For -bulk: a TCP port that reads everything and sends nothing
    #[arg(long, value_name = "port", default_value = "disabled")]
    pub(super) discard_port: Port,
    /// For redirects from http:// to https://
    #[arg(long, value_name = "port", default_value = "8081")]
    pub(super) redirect_port: Port,
    /// Relay TCP from a port to a destination; may be repeated
    #[arg(long = "P", value_name = "\"port host:port\"")]
    pub(super) tcp_proxies: Vec<TcpProxy>,
    /// Send each HTTP request on a port to all the URLs, and join the replies; may be repeated
    #[arg(long = "M", value_name = "\"port url...\"")]
    pub(super) fanouts: Vec<Fanout>,
    /// For -M: pass on the method, path, headers and body; if false, GET each URL as it is
    #[arg(long, default_value = "true")]
    pub(super) multi_mirror_origin: bool,
    /// For -M: call the URLs one after another
    #[arg(long)]
    pub(super) multi_serial_mode: bool,
    /// Let anybody run load, fetch URLs and read the environment, without the token
    #[arg(long)]
    pub(super) allow_remote: bool,
    /// The echo's parameters for URLs that have no query, such as delay=5ms&status=503:1
    #[arg(long, value_name = "query", default_value = "")]
    pub(super) echo_server_default_params: String,
    /// The cap on the echo's delay parameter
    #[arg(long, value_name = "duration", default_value = "1.5s", value_parser = value::long_duration)]
    pub(super) max_echo_delay: Duration,
    /// Close HTTP connections that are idle for this long; 0 is never
    #[arg(long, value_name = "duration", default_value = "30s", value_parser = value::long_duration)]
    pub(super) server_idle_timeout: Duration,
    /// The most concurrent streams on a gRPC connection; 0 is 10,000
    #[arg(long, value_name = "count", default_value = "0", value_parser = value::int::<u32>)]
    pub(super) grpc_max_streams: u32,
    /// The path that shows a request as it arrived; empty turns it off
    #[arg(long, value_name = "path", default_value = "/debug")]
    pub(super) echo_debug_path: String,
    /// The path of the run form, the REST API and saved results; empty turns them off
    #[arg(long, value_name = "path", default_value = "/fortio/")]
    pub(super) ui_path: String,
    /// The URL under which users reach this server, if it is not the one that requests show
    #[arg(long, value_name = "url", default_value = "")]
    pub(super) base_url: String,
}

impl ServerFlags {
    /// Whether any `-M` was given.
    pub(crate) fn fans_out(&self) -> bool {
        !self.fanouts.is_empty()
    }
}

/// The value of `-M`.
#[derive(Clone, Debug)]
pub(super) struct Fanout {
    pub(super) port: Port,
    pub(super) urls: Vec<Uri>,
}

impl FromStr for Fanout {
    type Err = anyhow::Error;

    fn from_str(text: &str) -> anyhow::Result<Self> {
        let mut words = text.split_whitespace();
        let port = words
            .next()
            .unwrap_or_default()
            .parse()
            .map_err(|reason: &str| anyhow!(reason))?;
        let urls: Vec<_> = words.map(url::parse_url).collect::<Result<_, _>>()?;
        ensure!(
            !urls.is_empty(),
            "give a port and URLs in one argument, as in -M \"8888 http://a:8080 http://b:8080\""
        );
        Ok(Self { port, urls })
    }
}
