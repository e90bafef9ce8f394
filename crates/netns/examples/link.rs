//! Runs a command beside two pods on an emulated link, for experiments by hand. Needs root.
//!
//! ```sh
//! link 10 50 1 sh -c 'nsenter --net=$CLIENT ping -c 3 192.0.2.2; echo 10 50 100 > $LINK'
//! ```
//!
//! The numbers are Mbit/s (0 is unlimited), the round trip in milliseconds, and the percentage of
//! packets lost in each direction. Three more on a line written to `$LINK` change the link.

use std::error::Error;
use std::io::{self, BufRead, BufReader};
use std::os::fd::{AsFd, AsRawFd, BorrowedFd};
use std::process::{self, Command, ExitCode};
use std::sync::Arc;
use std::time::Duration;
use std::{env, thread};

use culvert_netns::{Pods, Shape};

const USAGE: &str = "usage: link MBIT_PER_SECOND ROUND_TRIP_MS LOSS_PERCENT COMMAND...";

fn main() -> Result<ExitCode, Box<dyn Error>> {
    let arguments = Vec::from_iter(env::args().skip(1));
    let [rate, round_trip, loss, program, arguments @ ..] = &arguments[..] else {
        return Err(USAGE.into());
    };
    let (pods, link) = Pods::shaped(shape(&[rate, round_trip, loss]).ok_or(USAGE)?)?;
    let (link, (changes, control)) = (Arc::new(link), io::pipe()?);
    let changed = link.clone();
    thread::spawn(move || {
        for line in BufReader::new(changes).lines().map_while(Result::ok) {
            match shape(&Vec::from_iter(line.split_whitespace())) {
                Some(shape) => changed.set(shape),
                None => eprintln!("link: {line:?} is not three numbers"),
            }
        }
    });

    let path = |fd: BorrowedFd| format!("/proc/{}/fd/{}", process::id(), fd.as_raw_fd());
    let status = (Command::new(program).args(arguments))
        .env("CLIENT", path(pods.client.as_fd()))
        .env("SERVER", path(pods.server.as_fd()))
        .env("LINK", path(control.as_fd()))
        .status()?;
    let stats = link.stats()?;
    eprintln!("link: {stats:?}");
    if let Some(shortfall) = stats.shortfall() {
        eprintln!("link: the forwarder was the limit: {shortfall}");
    }
    Ok(ExitCode::from(status.code().unwrap_or(1) as u8))
}

fn shape(words: &[&str]) -> Option<Shape> {
    let numbers: Option<Vec<f64>> = words.iter().map(|word| word.parse().ok()).collect();
    let [rate, round_trip, loss] = numbers?.try_into().ok()?;
    Some(Shape {
        rate: (rate > 0.0).then_some((rate * 1e6) as u64),
        delay: Duration::try_from_secs_f64(round_trip / 2e3).ok()?,
        loss: loss / 100.0,
        ..Shape::default()
    })
}
