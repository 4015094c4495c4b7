//! `gguf-cross-check FILE...` compares our GGUF parser with `gguf-rs` on each file.
//! `gguf-cross-check --decode FILE` writes every tensor as f32 to standard output, for `check_gguf.py`.

use std::error::Error;
use std::io::Write;

use quantloom_gguf::{Gguf, Header, Kind};
use serde_json::Value;

fn main() -> Result<(), Box<dyn Error>> {
    match &std::env::args().skip(1).collect::<Vec<_>>()[..] {
        [] => Err("name some GGUF files".into()),
        [flag, path] if flag == "--decode" => decode(path),
        paths => paths.iter().try_for_each(|path| compare(path)),
    }
}

fn same(ours: &Value, theirs: &Value) -> bool {
    match (ours, theirs) {
        (Value::Array(a), Value::Array(b)) => a.len() == b.len() && a.iter().zip(b).all(|(a, b)| same(a, b)),
        (Value::Number(a), Value::Number(b)) => a.as_f64().map(|a| a as f32) == b.as_f64().map(|b| b as f32),
        _ => ours == theirs,
    }
}

fn compare(path: &str) -> Result<(), Box<dyn Error>> {
    let ours = Header::parse(std::io::BufReader::new(std::fs::File::open(path)?))?;
    let theirs = gguf_rs::get_gguf_container_array_size(path, u64::MAX)?.decode()?;
    assert_eq!(Vec::from_iter(ours.metadata.keys()), Vec::from_iter(theirs.metadata().keys()), "{path}");
    for (key, value) in &ours.metadata {
        assert!(same(&serde_json::to_value(value)?, &theirs.metadata()[key]), "{path}: {key}");
    }
    assert_eq!(ours.tensors.len(), theirs.tensors().len(), "{path}");
    for (ours, theirs) in ours.tensors.iter().zip(theirs.tensors()) {
        let shape: Vec<usize> = theirs.shape[..ours.shape.len()].iter().rev().map(|&size| size as usize).collect();
        assert_eq!((&ours.name, &ours.shape, ours.kind as u32), (&theirs.name, &shape, theirs.kind), "{path}");
        // gguf-rs 0.1.8 has wrong sizes for these three.
        let sized_wrongly = [Kind::BF16, Kind::IQ4_NL, Kind::MXFP4].contains(&ours.kind);
        assert!(sized_wrongly || ours.bytes() == theirs.size, "{path}: {}", ours.name);
    }
    println!("{path}: {} keys and {} tensors agree", ours.metadata.len(), ours.tensors.len());
    Ok(())
}

fn decode(path: &str) -> Result<(), Box<dyn Error>> {
    let gguf = Gguf::open(path)?;
    for tensor in gguf.tensors() {
        let mut values = vec![0.0; tensor.values()];
        gguf.read_rows(&tensor.name, 0..tensor.values() / tensor.columns(), &mut values)?;
        std::io::stdout().write_all(&values.iter().flat_map(|value| value.to_le_bytes()).collect::<Vec<_>>())?;
    }
    Ok(())
}
