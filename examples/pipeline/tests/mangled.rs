//! Seeded damage to every kind of input: each is read or refused, and none panics.

use std::fs;

use quantloom::{CostTable, Head, Plan, Receipt, Runtime, Source, Statistics};
use serde_json::{Value, json};

use crate::harness::{DENSE, PROSE, Scratch};

/// Replaces one value, somewhere in the document, by one of another size or kind.
fn mangle(value: &mut Value, random: &mut fastrand::Rng) {
    let children: Vec<&mut Value> = match value {
        Value::Object(fields) => fields.values_mut().collect(),
        Value::Array(items) => items.iter_mut().collect(),
        _ => Vec::new(),
    };
    match random.choice(children).filter(|_| random.u8(..12) > 0) {
        Some(child) => mangle(child, random),
        None => {
            let others = [
                json!(0),
                json!(1),
                json!(3),
                json!(1 << 20),
                json!(u64::MAX),
                json!(-1e300),
                json!(""),
                json!([]),
                json!({}),
                Value::Null,
            ];
            *value = random.choice(others).unwrap();
        }
    }
}

#[test]
fn damaged_json_is_read_or_refused() {
    let (scratch, runtime, mut random) = (Scratch::new(), Runtime::default(), fastrand::Rng::with_seed(1));
    scratch.run(&format!("convert {DENSE} -o out --bpw 4 --tokens 64"));
    scratch.run(&format!("plan {DENSE} --bpw 4 --method fit -o plan.json --save-costs costs.json"));
    scratch.run(&format!("score {DENSE} out --text {PROSE} --windows 1 --length 8 --receipt receipt.json"));
    let (out, receipt) = (scratch.path("out"), scratch.path("receipt.json"));
    quantloom::update_card(&out, Some(&receipt)).unwrap();
    let verified = || quantloom::verify(&out, &runtime).unwrap().problems.is_empty();
    let readers: [(&str, &dyn Fn() -> bool); 6] = [
        ("out/config.json", &|| Source::open(&out, &Head::Keep, &runtime).is_ok()),
        ("out/model.safetensors.index.json", &verified),
        ("plan.json", &|| Plan::read(&scratch.path("plan.json")).is_ok()),
        ("costs.json", &|| CostTable::read(&scratch.path("costs.json")).is_ok()),
        ("receipt.json", &|| {
            Receipt::read(&receipt).and_then(|_| quantloom::update_card(&out, Some(&receipt))).is_ok()
        }),
        ("out/quantloom.json", &|| quantloom::update_card(&out, None).is_ok()),
    ];
    for (name, read) in readers {
        let (sound, mut refused) = (scratch.read(name), 0);
        assert!(read(), "{name}");
        for _ in 0..80 {
            let mut document = serde_json::from_str(&sound).unwrap();
            mangle(&mut document, &mut random);
            scratch.write(name, document.to_string());
            refused += usize::from(!read());
        }
        assert!(refused > 10, "{name}");
        scratch.write(name, sound);
    }
}

#[test]
fn damaged_binary_headers_are_read_or_refused() {
    let (scratch, runtime, mut random) = (Scratch::new(), Runtime::default(), fastrand::Rng::with_seed(2));
    let path = scratch.path("damaged.gguf");
    let model = || Source::open(&path, &Head::Keep, &runtime).and_then(|source| quantloom::Text::of(&source)).is_ok();
    let imatrix = || Statistics::open(&path).is_ok() && quantloom::inspect(&path).is_ok();
    let readers: [(&str, &dyn Fn() -> bool); 3] =
        [(DENSE, &model), ("@qwen35moe/imatrix.gguf", &imatrix), ("@qwen35moe/imatrix.dat", &imatrix)];
    for (name, read) in readers {
        let (sound, mut refused) = (fs::read(scratch.path(name)).unwrap(), 0);
        for _ in 0..120 {
            let (mut bytes, reach) = (sound.clone(), 1 << random.usize(5..15));
            bytes[random.usize(..reach)] = random.u8(..);
            fs::write(&path, bytes).unwrap();
            refused += usize::from(!read());
        }
        assert!((10..120).contains(&refused), "{name}: {refused}");
    }
}
