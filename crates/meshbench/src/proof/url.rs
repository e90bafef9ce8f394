//! What can be shown of a variant that meshbench has not started.

use std::net::{TcpStream, ToSocketAddrs};

use anyhow::{Context, Result};

use crate::http::host_and_port;
use crate::process::TIMEOUT;

pub(super) fn prove(url: &str) -> Result<Vec<String>> {
    let address = host_and_port(url).context("the URL has no host")?;
    let resolved = address.to_socket_addrs();
    let mut outcome = Err(std::io::ErrorKind::NotFound.into());
    for candidate in resolved.with_context(|| format!("cannot resolve {address}"))? {
        outcome = outcome.or_else(|_| TcpStream::connect_timeout(&candidate, TIMEOUT));
    }
    outcome.with_context(|| format!("cannot connect to {address}"))?;
    Ok(vec![
        "accepts connections; what is behind the URL is not checked".to_owned(),
    ])
}
