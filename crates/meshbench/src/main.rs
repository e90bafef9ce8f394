//! Runs studies that compare data planes, and writes the report.

fn main() {}
