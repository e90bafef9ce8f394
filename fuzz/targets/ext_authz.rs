//! Runs [`culvert_fuzz::ext_authz`].

#![no_main]

libfuzzer_sys::fuzz_target!(|input: &[u8]| culvert_fuzz::ext_authz(input));
