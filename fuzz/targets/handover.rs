//! Runs [`culvert_fuzz::handover`].

#![no_main]

libfuzzer_sys::fuzz_target!(|input: &[u8]| culvert_fuzz::handover(input));
