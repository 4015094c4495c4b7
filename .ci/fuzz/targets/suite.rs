//! Suites.
#![no_main]

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    _ = quantloom::metrics::Suite::parse(&String::from_utf8_lossy(bytes));
});
