//! Runs [`culvert_fuzz::target_files`].

#![no_main]

libfuzzer_sys::fuzz_target!(|input: &[u8]| culvert_fuzz::target_files(input));
