//! Hub ids and the names of shards.
#![no_main]

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let text = String::from_utf8_lossy(bytes);
    _ = (text.parse::<quantloom::Repository>(), quantloom::gguf::set_name(&text));
});
