//! llama.cpp's legacy imatrix.
#![no_main]

use quantloom::imatrix::{Error, Importance, entry_name, parse_legacy};

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let Ok(arrays) = parse_legacy(bytes) else { return };
    for name in arrays.keys().filter_map(|name| entry_name(name)) {
        if let Ok(Some(entry)) = Importance::read::<Error>(name, |array| Ok(arrays.get(array).cloned())) {
            _ = entry.shaped(name, 2, 2).map(|entry| (entry.mean_squares(1), entry.has_massive_inputs()));
        }
    }
});
