//! Runs [`culvert_fuzz::http2_floods`].

#![no_main]

libfuzzer_sys::fuzz_target!(|input: &[u8]| culvert_fuzz::http2_floods(input));
