//! Runs [`culvert_fuzz::event_streams`].

#![no_main]

libfuzzer_sys::fuzz_target!(|input: &[u8]| culvert_fuzz::event_streams(input));
