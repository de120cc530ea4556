#![no_main]

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    frostline::fuzz::value(input);
});
