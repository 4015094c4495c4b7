//! safetensors files, and FP8 scales in them.
#![no_main]

use quantloom::checkpoint::{BlockScales, Reader};

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&file, bytes).unwrap();
    let Ok(reader) = Reader::open(&file) else { return };
    for (name, entry) in reader.entries().iter().filter(|(_, entry)| entry.bytes > 0) {
        let mut values = vec![0.0; entry.shape.iter().product()];
        if let (Ok(()), Ok(Some(scales))) =
            (reader.read_f32(name, 0, &mut values), BlockScales::find(&reader, name, Some([2, 2])))
        {
            _ = scales.apply(&reader, 0, &mut values);
        }
    }
});
