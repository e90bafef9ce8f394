//! Runs [`culvert_fuzz::http2_relay`].

#![no_main]

libfuzzer_sys::fuzz_target!(|input: &[u8]| culvert_fuzz::http2_relay(input));
