//! `curl`: one HTTP call, printed.

use anyhow::Context;

use crate::cli::{self, Fatal, Flags};
use crate::client::http::{Client, Print};
use crate::client::{self, Protocol, Target};

pub(crate) fn command(mut flags: Flags, args: &[String]) -> Result<(), Fatal> {
    flags.grpc.grpc = false;
    let given = cli::one_target(args, "a URL")?;
    let target = Target::new(&flags, given)?;
    let Protocol::Http(setup) = &target.protocol else {
        return Err(Fatal::usage(
            "curl takes an HTTP URL; use `nc` for TCP and UDP",
        ));
    };
    let print = match (setup.standard, flags.http.curl_stdout_headers) {
        (true, _) => Print::NoHead,
        (false, true) => Print::HeadToStdout,
        (false, false) => Print::HeadToStderr,
    };
    let reply = client::block_on(async {
        let mut client = Client::new(setup.clone(), &[target.channel()]).printing(print);
        match (flags.http.stream, flags.request.timeout) {
            (false, _) => target.timed(client.call()).await,
            (true, Some(_)) => target.timed(client.call_with_stdin()).await,
            // Somebody may be typing the body.
            (true, None) => client.call_with_stdin().await,
        }
    });
    let code = match reply.context("cannot start the client")? {
        Ok(reply) => reply.outcome.http_code(),
        Err(failure) => {
            log!(Error, {"cause": failure.cause.name()}, "{failure}");
            -1
        }
    };
    if code != 200 {
        log!(Error, "Error status {code}");
        return Err(Fatal::new(1, ""));
    }
    Ok(())
}
