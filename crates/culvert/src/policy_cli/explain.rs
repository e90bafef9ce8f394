//! `culvert policy explain`: puts one request to the rules that a running proxy enforces.

use std::net::SocketAddr;
use std::process::ExitCode;
use std::time::Duration;

use anyhow::{Context, bail};
use bytes::Bytes;
use http::header::{CONTENT_TYPE, HOST};
use http::{Request, Response};
use http_body_util::{BodyExt, Full, Limited};
use hyper::client::conn::http1;
use hyper_util::rt::TokioIo;
use tokio::net::TcpStream;
use tokio::time::timeout;

use super::single;

const TIMEOUT: Duration = Duration::from_secs(30);
/// Room for the reasons of some hundred thousand rules.
const MAX_ANSWER_BYTES: usize = 256 << 20;

#[derive(clap::Args)]
#[command(after_help = EXAMPLE)]
#[command(mut_arg("port", |port| port.required(true)))]
pub(super) struct Args {
    /// The proxy's admin endpoint
    #[arg(long, value_name = "IP:PORT", default_value = "127.0.0.1:15000")]
    admin: SocketAddr,
    /// The pod that is called, if the proxy serves several
    #[arg(long, value_name = "NAMESPACE/NAME")]
    pod: Option<String>,
    /// Take it that the provider of a CUSTOM policy allows the request; none is ever asked
    #[arg(long)]
    provider_allows: bool,
    #[command(flatten)]
    single: single::Args,
}

const EXAMPLE: &str = "\
Exits with 1 if the decision is not the expected one, with 2 if the proxy cannot be asked, and otherwise with 0.

Example:
  culvert policy explain --pod foo/httpbin-0 --principal cluster.local/ns/shop/sa/web \\
      --port 8080 --method POST --path /orders";

pub(super) fn run(args: &Args) -> anyhow::Result<ExitCode> {
    let mut question = args.single.question()?;
    question.pod = args.pod.clone();
    question.provider_allows = args.provider_allows;
    let (admin, body) = (args.admin, serde_json::to_vec(&question)?);
    let runtime = tokio::runtime::Builder::new_current_thread()
        .enable_all()
        .build()?;
    let response = runtime
        .block_on(async { timeout(TIMEOUT, post(admin, body)).await? })
        .with_context(|| format!("cannot ask the proxy at {admin}; --admin gives its address"))?;
    if !response.status().is_success() {
        bail!("{}", String::from_utf8_lossy(response.body()).trim());
    }
    let report = serde_json::from_slice(response.body())
        .with_context(|| format!("{admin} is not a Culvert proxy's admin endpoint"))?;
    Ok(match single::conclude(&args.single, &question, report)? {
        true => ExitCode::SUCCESS,
        false => ExitCode::FAILURE,
    })
}

async fn post(admin: SocketAddr, body: Vec<u8>) -> anyhow::Result<Response<Bytes>> {
    let socket = TokioIo::new(TcpStream::connect(admin).await?);
    let (mut sender, connection) = http1::handshake(socket).await?;
    tokio::spawn(connection);
    let request = Request::post("/explain")
        .header(HOST, "localhost")
        .header(CONTENT_TYPE, "application/json")
        .body(Full::new(Bytes::from(body)))?;
    let (head, body) = sender.send_request(request).await?.into_parts();
    let body = Limited::new(body, MAX_ANSWER_BYTES).collect().await;
    let body = body.map_err(anyhow::Error::from_boxed)?.to_bytes();
    Ok(Response::from_parts(head, body))
}
