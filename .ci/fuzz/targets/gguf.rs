//! GGUF headers and rows, as an imatrix too, and the config and tokenizer that are rebuilt from them.
#![no_main]

use quantloom::arch;
use quantloom::gguf::{Gguf, Header};

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&file, bytes).unwrap();
    if let Ok(header) = Header::parse(bytes) {
        let metadata = serde_json::json!(header.metadata);
        _ = (arch::tokenizer_from_gguf(&metadata), arch::generation_config_from_gguf(&metadata));
    }
    if let Ok(gguf) = Gguf::open(&file) {
        gguf.tensors().iter().for_each(|t| gguf.read_rows(&t.name, 0..1, &mut vec![0.0; t.columns()]).unwrap());
        _ = quantloom::inspect(file.path());
    }
});
