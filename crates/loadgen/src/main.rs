//! A Fortio-compatible load generator and echo server, on HdrHistogram.

fn main() {}
