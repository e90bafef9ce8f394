//! Runs [`culvert_fuzz::observing`].

#![no_main]

libfuzzer_sys::fuzz_target!(|input: &[u8]| culvert_fuzz::observing(input));
