//! Runs [`culvert_fuzz::route_files`].

#![no_main]

libfuzzer_sys::fuzz_target!(|input: &[u8]| culvert_fuzz::route_files(input));
